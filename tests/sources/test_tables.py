"""Tables as spreadsheets and scripts save them."""

import csv
import io
import json
import zipfile

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tagloom.connectors.label_lists import parse_labels
from tagloom.errors import SourceError, UsageError
from tagloom.labels import Label
from tagloom.metadata.fields import make_flat_keyword

CLEAN = 'path,tags,concepts,split\nimg/a.jpg,"sea,blue sky",beach,train\nimg/é.jpg,2006,,\nimg/c.jpg,Café,,test\n'
EXPECTED = [
    ("img/a.jpg", [("concept", "beach"), ("tag", "sea"), ("tag", "blue sky")], "train"),
    ("img/é.jpg", [("tag", "2006")], "train"),
    ("img/c.jpg", [("tag", "Café")], "test"),
]
ROWS = [[int(cell) if cell.isdigit() else cell or None for cell in row] for row in csv.reader(io.StringIO(CLEAN))]


def summarize(listing):
    return [(row.id, [(label.kind, label.name) for label in row.labels], row.split) for row in listing.examples]


def get_names(listing):
    return [[label.full_name for label in example.labels] for example in listing.examples]


def make_workbook(edit=lambda workbook: None, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    edit(workbook)
    output = io.BytesIO()
    workbook.save(output)
    return output.getvalue()


def make_ods(rows):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    cells = ("".join(cell.format(value or "") for value in row) for row in rows)
    content = "".join(f"<table:table-row>{row}</table:table-row>" for row in cells)
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="Sheet">{content}</table:table>')
    return output.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";").replace('"sea;blue sky"', "sea,blue sky"),
        CLEAN.replace(",", "\t").replace('"sea\tblue sky"', '["sea", "blue sky"]').replace("2006", "[2006]"),
        CLEAN.replace(",", ", ").replace("test", " TEST "),
        CLEAN.replace("path,tags", "Path ,TAGS").replace("\n", ",\n,,,,\n\n"),
        'The path of my "holiday, 2024\nPhoto\n\n' + CLEAN,
        CLEAN.replace("/", "\\"),
        CLEAN.replace("sea,blue", "sea\nblue").replace("2006", "2006\0"),
        CLEAN + CLEAN.splitlines()[0],
        CLEAN.replace(",,", ",NA,"),
        CLEAN.replace(",,\n", ",#N/A,NaN\n"),
        CLEAN.replace("train", "val"),
        CLEAN.replace("train", "Validation").replace("split", "subset"),
        CLEAN.replace("path", "file_name"),
        CLEAN.replace("path", "Image Path"),
        "".join(f"{index or ''},{line}\n" for index, line in enumerate(CLEAN.splitlines())),
    ],
)
def test_the_way_a_table_is_saved_changes_nothing(read_list, text):
    listing = read_list(text)
    assert (summarize(listing), listing.problems) == (EXPECTED, [])
    assert all(example.path.is_file() for example in listing.examples)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("['sea', \"it's\"]", ["sea", "it's"]),
        ("['sea' 'blue sky'\n 'sun']", ["sea", "blue sky", "sun"]),
        ("[np.str_('sea'), np.str_('sky')]", ["sea", "sky"]),
        ("('sea',)", ["sea"]),
        ("{'Paris, France', 'A|B'}", ["Paris, France", "A|B"]),
        ('c("sea", "sky")', ["sea", "sky"]),
        ("{sea,sky}", ["sea", "sky"]),
        ("[sea, sky]", ["sea", "sky"]),
        ("[]", []),
        ("[draft]", ["[draft]"]),
        ("[draft], [old]", ["[draft]", "[old]"]),
        ("(old), (new)", ["(old)", "(new)"]),
        ("sea; blue sky;", ["sea", "blue sky"]),
        ("海\N{FULLWIDTH COMMA}空、山", ["海", "空", "山"]),
        ("海\N{FULLWIDTH SEMICOLON}空", ["海", "空"]),
        ("smile, :|, ;d, |_|", ["smile", ":|", ";d", "|_|"]),
        ('["NA", "a; b"]', ["NA", "a; b"]),
    ],
)
def test_label_lists_in_each_notation(text, expected):
    assert [label.full_name for label in parse_labels(text, "tag")] == expected


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.text(st.sampled_from("ab|,;=' \"[]\\é:"), min_size=1).filter(str.strip), min_size=1, max_size=3))
def test_an_array_of_levels_spells_any_label(levels):
    expected = Label.from_levels("tag", [make_flat_keyword(level)[0] for level in levels])
    assert parse_labels(json.dumps([levels]), "tag") == (expected,)


def test_an_exported_table_keeps_its_ids_and_rejections(read_list):
    output = io.StringIO()
    csv.writer(output).writerows(
        [
            ["path", "id", "tags", "concepts", "rejected_tags", "rejected_concepts"],
            ["img/a.jpg", "'=a", json.dumps(["=1+1", "Paris, France", ["a|b"]]), "", '[["Pets", "dog"]]', '["day"]'],
        ]
    )
    (example,) = read_list(output.getvalue()).examples
    assert (example.id, [label.name for label in example.labels]) == ("=a", ["=1+1", "Paris, France", "a|b"])
    assert example.rejected == (Label("tag", "dog", ("Pets", "dog")), Label("concept", "day"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('SourceFile,FileName,Subject,Label\nimg/a.jpg,a.jpg,"sea, sky",Red', [["sea", "sky"]]),
        ("SourceFile,XMP-dc:Subject,XMP-lr:HierarchicalSubject\nimg/a.jpg,sea,People|Ann", [["sea", "People|Ann"]]),
        ("filename,labels\nimg/a.jpg,sea", [["sea"]]),
        (
            "image,tags\nimg/a.jpg,haze primary\nimg/c.jpg,partly_cloudy road",
            [["haze", "primary"], ["partly_cloudy", "road"]],
        ),
        ("image,tags\nimg/a.jpg,blue sky\nimg/c.jpg,partly_cloudy", [["blue sky"], ["partly_cloudy"]]),
    ],
)
def test_the_tables_of_other_programs(read_list, text, expected):
    listing = read_list(text)
    assert (get_names(listing), listing.problems) == (expected, [])


def test_bare_file_names_are_found_in_the_directory_named_like_the_table(read_list, tmp_path):
    assert read_list("file_name,tags\na.jpg,sea", "img.csv").examples[0].path == tmp_path / "img/a.jpg"


def test_a_file_url_is_a_path(read_list, tmp_path):
    path = tmp_path / "img/é.jpg"
    assert read_list(f"path,tags\n{path.as_uri()},sea").examples[0].path == path


def test_a_cell_can_hold_20_000_labels(read_list):
    limit = csv.field_size_limit()
    listing = read_list(f'path,tags\nimg/a.jpg,"{",".join(f"keyword {index}" for index in range(20_000))}"')
    assert (len(listing.examples[0].labels), csv.field_size_limit()) == (20_000, limit)


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_legacy_encoding_must_be_named(read_list, encoding):
    with pytest.raises(SourceError, match=r"labels\.csv: .*--encoding"):
        read_list(CLEAN.encode(encoding))
    assert summarize(read_list(CLEAN.encode(encoding), encoding=encoding)) == EXPECTED


@pytest.mark.parametrize("encoding", ["klingon", "base64", ""])
def test_an_unknown_encoding_is_refused(read_list, encoding):
    with pytest.raises(UsageError, match="--encoding"):
        read_list(CLEAN, encoding=encoding)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("test", "tset"), "row 4: the split 'tset' is unknown"),
        ("path,tags\nimg/a.jpg,sea,sky\n", "row 2: 'sky' is past the last column"),
        ('path,tags\nimg/a.jpg,"sea\nimg/c.jpg,sky\n', "row 2: .*quote"),
        ("path,tags,Tags\nimg/a.jpg,a,b\n", "row 1 has two columns named tags"),
        ("name,tags\nimg/a.jpg,sea\n", "no row names a column path"),
        ("path,tags\n", "lists no images"),
        ("", "empty"),
        (b"PK\x03\x04 damaged", "cannot be read as a workbook"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_row(read_list, content, message):
    with pytest.raises(SourceError, match=message):
        read_list(content)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("Paris, France; Rome", "commas and semicolons"),
        ("['sea', sky]", "not a JSON array"),
        ("#REF!", "formula error"),
    ],
)
def test_an_ambiguous_cell_is_named_and_not_learned(read_list, cell, message):
    listing = read_list(f"path\ttags\nimg/a.jpg\t{cell}\nimg/c.jpg\tsea")
    assert (get_names(listing), listing.unreadable) == ([[], ["sea"]], ["img/a.jpg"])
    assert listing.problems[0].startswith("row 2")
    assert message in listing.problems[0]


def test_bad_rows_are_named_and_counted_and_the_rest_are_read(read_list):
    rows = ["a,img/a.jpg,sea", "b,img/gone.jpg,x", "c,./img/a.jpg,sky", "a,img/c.jpg,y", ",,z"]
    listing = read_list("\n".join(["Title", "id,path,tags", *rows, f"e,img/é.jpg,{'x' * 300}"]))
    assert summarize(listing) == [("a", [("tag", "sea"), ("tag", "sky")], "train"), ("e", [], "train")]
    assert sorted(problem.partition(":")[0] for problem in listing.problems) == [f"row {n}" for n in range(4, 9)]
    assert listing.skipped.counts == {"missing file": 1, "repeated id": 1, "row without a path": 1}


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("path,tags,keywords\nimg/a.jpg,sea,sky", "keywords is ignored"),
        ("path,breed\nimg/a.jpg,pug", "have no labels"),
        ("path,tags\nimg/a.jpg,sea sky sun", "is read as one label"),
    ],
)
def test_a_likely_mistake_gets_a_warning(read_list, text, warning):
    assert warning in read_list(text).problems[0]


def test_test_rows_never_change_the_training_rows(read_list):
    listing = read_list("path,tags,split\nimg/a.jpg,leak,test\nimg/a.jpg,sea,train\nimg/gone.jpg,x,test\n")
    assert [example.labels for example in listing.training] == [(Label("tag", "sea"),)]
    assert [example.id for example in listing.test] == ["img/gone.jpg"]


def test_a_table_has_its_own_labels(read_list):
    with pytest.raises(UsageError, match="--tags-from"):
        read_list(CLEAN, tags_from="folders")


@pytest.mark.parametrize(
    "content",
    [
        make_workbook(Sheet=ROWS),
        make_workbook(Notes=[["About"]], Empty=[], Labels=[["Title"], [], *([None, *row] for row in ROWS)]),
        make_workbook(lambda book: setattr(book["Old"], "sheet_state", "hidden"), New=ROWS, Old=ROWS[:2]),
        make_workbook(train=[row[:3] for row in ROWS[:3]], Test=[ROWS[0][:3], ROWS[3][:3]]),
        make_workbook(Sheet=[[cell or "#N/A" for cell in row] for row in ROWS]),
        make_ods(ROWS),
    ],
    ids=["plain", "title and other sheets", "hidden sheet", "sheet per split", "error cells", "ods"],
)
def test_a_workbook_gives_the_same_as_the_clean_table(read_list, content):
    listing = read_list(content, "labels.xlsx")
    assert (summarize(listing), listing.problems) == (EXPECTED, [])


def test_a_merged_cell_labels_all_its_rows(read_list):
    rows = [["path", "tags"], ["img/a.jpg", "sea"], ["img/c.jpg"]]
    content = make_workbook(lambda book: book["Sheet"].merge_cells("B2:B3"), Sheet=rows)
    assert get_names(read_list(content, "labels.xlsx")) == [["sea"], ["sea"]]


def test_a_workbook_with_two_lists_is_ambiguous(read_list):
    with pytest.raises(SourceError, match="the sheets Old, New all list images"):
        read_list(make_workbook(Old=ROWS, New=ROWS), "labels.xlsx")
