"""The layouts in which data sets and annotation tools put labels into a table."""

import csv
import io
import json
import struct
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tagloom.connectors.tables.cells import format_text_cell, parse_text_cell
from tagloom.connectors.tables.rows import Row, Table, read_tables
from tagloom.errors import SourceError
from tests.sources.test_tables import ROWS, get_names, make_workbook

EXPECTED = {"a.jpg": ["cat", "dog"], "c.jpg": ["dog"]}
BOXES = [{"x": 5, "rectanglelabels": ["cat"]}, {"x": 9, "rectanglelabels": ["dog"]}]


def format_csv(*rows):
    output = io.StringIO()
    csv.writer(output).writerows(rows)
    return output.getvalue()


def format_json_lines(*records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def make_parquet(records, features=None):
    table, output = pyarrow.Table.from_pylist(records), io.BytesIO()
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    pyarrow.parquet.write_table(table.replace_schema_metadata(metadata), output)
    return output.getvalue()


def make_task(name, *choices):
    result = [{"from_name": "animal", "value": {"choices": choices}}]
    cancelled = {"was_cancelled": True, "result": [{"value": {"choices": ["cow"]}}]}
    annotation = {"result": result, "prediction": {"result": [{"value": {"choices": ["cow"]}}]}}
    return {"data": {"image": f"/data/upload/1/0a1b2c3d-{name}"}, "annotations": [annotation, cancelled]}


CONCEPT_LAYOUTS = {
    "indicators": "filename,cat,dog\na.jpg,1,1\nc.jpg,0,1\n",
    "booleans": ",filename;cat;dog;is_valid\n0;a.jpg;TRUE;True;False\n1;c.jpg;FALSE;True;True\n".replace(",", ";"),
    "floats and blanks": "Photo\nfile, cat, dog\na.jpg, 1.00, 1e0\nc.jpg,, 1.0\n",
    "minus one": "image_id,cat,dog\na.jpg,1,1\nc.jpg,-1,1\n",
    "workbook": make_workbook(Sheet=[["image", "cat", "dog"], ["a.jpg", True, "x"], ["c.jpg", False, "x"]]),
    "boxes": "filename,width,class,xmin\na.jpg,9,cat,1\nc.jpg,9,dog,1\na.jpg,9,dog,2\na.jpg,9,dog,3\n",
    "boxes with ids": "id,image,label,x1\n1,a.jpg,cat,1\n2,a.jpg,dog,1\n3,c.jpg,dog,2\n",
    "class numbers and names": "image_id,class_id,class_name\na,0,cat\na,1,dog\nc,1,dog\n",
    "Label Studio choices": format_csv(
        ["annotation_id", "annotator", "id", "image", "lead_time", "species"],
        [1, 1, 1, "/data/upload/1/0a1b2c3d-a.jpg", 2.5, '{"choices": ["cat", "dog"]}'],
        [2, 1, 2, "/data/local-files/?d=img/c.jpg", 2.5, "dog"],
    ),
    "Label Studio boxes": format_csv(
        ["annotator", "image", "label"],
        [1, "s3://b/a.jpg", json.dumps(BOXES)],
        [1, "s3://b/c.jpg", json.dumps(BOXES[1:])],
    ),
    "Label Studio JSON": json.dumps([make_task("a.jpg", "cat", "dog"), make_task("c.jpg", "dog")], indent=1),
    "JSON lines objects": format_json_lines(
        {"file_name": "a.jpg", "objects": {"bbox": [[1, 2, 3, 4]] * 2, "categories": ["cat", "dog"]}},
        {"file_name": "c.jpg", "objects": [{"label": "dog", "score": 1}]},
    ),
    "Parquet classes": make_parquet(
        [{"file_name": "a.jpg", "animal": [0, 1]}, {"file_name": "c.jpg", "animal": [1, -1]}],
        {"animal": {"_type": "List", "feature": {"_type": "ClassLabel", "names": ["cat", "dog"]}}},
    ),
}
TAG_LAYOUTS = {
    "no suffix": 'image_name,tags\na,"cat,dog"\nc,dog\n',
    "id as the name": 'id,label\na,"cat,dog"\nc,dog\n',
    "JSON lines": '{"file_name": "a.jpg", "labels": ["cat", "dog"]}\r\n\r\n{"labels": "dog", "file_name": "c.jpg"}',
    "Parquet": make_parquet(
        [
            {"image": {"bytes": None, "path": "a.jpg"}, "tags": ["cat", "dog"], "hash": b"\xff"},
            {"image": {"bytes": None, "path": "c.jpg"}, "tags": ["dog"], "hash": b"\xff"},
        ]
    ),
}


@pytest.mark.parametrize("layout", [*CONCEPT_LAYOUTS, *TAG_LAYOUTS])
def test_each_layout_gives_the_same_labels(read_list, layout):
    listing = read_list((CONCEPT_LAYOUTS | TAG_LAYOUTS)[layout], "labels")
    assert {example.path.name: [label.name for label in example.labels] for example in listing.examples} == EXPECTED
    kinds = {label.kind for example in listing.examples for label in example.labels}
    assert (kinds, listing.problems) == ({"concept" if layout in CONCEPT_LAYOUTS else "tag"}, [])


def test_a_confidence_of_zero_rejects_the_label(read_list):
    (row,) = read_list("ImageID,LabelName,Confidence\na,cat,1\na,dog,0\n").examples
    assert ([label.name for label in row.labels], [label.name for label in row.rejected]) == (["cat"], ["dog"])


@pytest.mark.parametrize(
    ("cells", "expected", "message"),
    [
        (["cat dog", "cat", "dog"], ["cat", "dog"], "'cat dog' is split at spaces"),
        (["cat dog", "dog cat", ""], ["cat", "dog"], "'cat dog' is split at spaces"),
        (["16 0", "7", "3 5 8"], ["16", "0"], "is split at spaces"),
        (["cat|dog", "dog|cat", ""], ["cat", "dog"], "'cat|dog' also occurs in reverse order"),
        (["cat|dog", "cat", "dog"], ["cat|dog"], "'cat|dog' is read as a hierarchy"),
        (["Pets|cat", "cat", "Pets|dog"], ["Pets|cat"], None),
        (["hot dog", "dog", "blue sky"], ["hot dog"], None),
        (['["cat dog"]', "cat", "dog"], ["cat dog"], None),
        (["[0, 1]", "[1]", "[2]"], ["0", "1"], None),
    ],
)
def test_an_inferred_separator_is_named(read_list, cells, expected, message):
    listing = read_list(
        format_csv(["image", "labels"], *zip(["img/a.jpg", "img/c.jpg", "img/é.jpg"], cells, strict=True))
    )
    assert get_names(listing)[0] == expected
    assert [problem.startswith("row 2: ") and message in problem for problem in listing.problems] == (
        [True] if message else []
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *(
            (f'image,labels\nimg/a.jpg,"{vector}"\n', "row 2: .* vector of indicators")
            for vector in ("[1, 0, 1]", "[1. 0. 1.]", "1 0 1", "[True, False]")
        ),
        ('{"file_name": "a.jpg", "labels": [1, 0]}\n{"file_name": "c.jpg", "labels": [0, 1]}', "line 1: .* vector"),
        ('{"file_name": "a.jpg"}\n{"file_name": \n', "not valid JSON: .*line 3"),
        ('{"file_name": "a.jpg"}\n{"file_name": "c.jpg"}\n7', "line 3 is not a JSON object"),
        ("id,tags\n7,sea\n", "the column id names no file"),
        (make_parquet([{"image": {"bytes": b"\xff", "path": "a.jpg"}}]), "holds the images themselves"),
        (b"PAR1 damaged", "cannot be read as Parquet"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "binary",
)
def test_a_layout_that_cannot_be_read_is_refused_with_the_cause(read_list, content, message):
    with pytest.raises(SourceError, match=message):
        read_list(content)


def test_a_column_with_a_stray_value_is_named(read_list):
    listing = read_list("path,cat,dog\nimg/a.jpg,1,1\nimg/c.jpg,0,11\n")
    assert listing.problems == ["the column dog is not a label, because row 3 has '11'"]


def test_a_name_without_a_suffix_that_fits_two_files_is_not_guessed(read_list, tmp_path):
    (tmp_path / "img/a.png").touch()
    listing = read_list("image,tags\nimg/a,sea\nimg/c,sky\n")
    assert [example.path.name for example in listing.examples] == ["c.jpg"]
    assert listing.problems[0] == "row 2: img/a is ambiguous: it could be a.jpg or a.png"


def test_the_images_of_an_unmounted_disk_are_not_replaced_by_others_of_their_name(read_list):
    assert read_list("path,tags\n/mnt/absent/a.jpg,sea\n").examples == []


def test_ignore_leaves_out_rows(read_list):
    listing = read_list("id,path,tags\n1,img/a.jpg,sea\n2,img/c.jpg,sky\n", ignore=["/img/A.*"])
    assert ([example.id for example in listing.examples], listing.is_excluded("1")) == (["2"], True)
    assert listing.skipped.counts == {"matches --ignore": 1}


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text(st.sampled_from("aé '\"=-\\\t\r\n\0,"), min_size=1))
@example("NA")
@example(" =x")
def test_any_id_survives_a_table(id):
    cell = format_text_cell(id)
    (table,) = read_tables(format_csv(["id", "tags"], [cell, ""]).encode(), lambda cells: "id" in cells)
    assert parse_text_cell(table.rows[0].cells[0]) == id
    assert cell != "NA"
    assert not cell.lstrip().startswith(("=", "-"))


def test_a_table_of_another_kind_has_numbered_and_padded_rows():
    tables = read_tables(b"Title\nlabel;group\n\n sea \n", lambda cells: "label" in cells)
    assert tables == [Table("", Row("row 2", ["label", "group"]), [Row("row 4", ["sea", ""])])]


def make_archive(name, content):
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        archive.writestr(name, content)
    return output.getvalue()


STRAY_ODS = (
    '<table:table table:name="S"><table:table-row table:number-rows-repeated="1048575"/><table:table-row>'
    '<table:table-cell table:number-columns-repeated="93"/><table:table-cell office:value-type="float"/>'
    "</table:table-row></table:table>"
)


@pytest.mark.parametrize(
    "content",
    [
        make_workbook(lambda book: book["Sheet"].cell(1_048_576, 94, "x"), Sheet=ROWS),
        make_workbook(lambda book: book["Sheet"].cell(1_048_576, 5, "x"), Sheet=ROWS),
        make_archive("content.xml", STRAY_ODS),
        make_archive("xl/worksheets/sheet1.bin", struct.pack("<BBIBBI", 0, 4, 1_048_575, 2, 4, 93)),
    ],
    ids=["xlsx", "sparse xlsx", "ods", "xlsb"],
)
def test_a_stray_cell_is_refused_before_the_workbook_is_opened(read_list, monkeypatch, content):
    monkeypatch.setattr("python_calamine.CalamineWorkbook", None)
    with pytest.raises(SourceError, match="spans 1,048,576 rows"):
        read_list(content, "labels.xlsx")


def test_a_distant_cell_with_only_a_style_is_no_obstacle(read_list):
    content = make_workbook(lambda book: setattr(book["Sheet"].cell(99_999, 400), "number_format", "0"), Sheet=ROWS)
    assert len(read_list(content, "labels.xlsx").examples) == 3


def test_an_upload_beside_the_table_comes_before_others_of_its_name(read_list, tmp_path):
    (tmp_path / "a.jpg").touch()
    assert read_list("image,choice\n/data/upload/1/a.jpg,cat\n").examples[0].path == tmp_path / "a.jpg"


@pytest.mark.parametrize("name", ["\ud800.jpg", "a\0/b", "x" * 5000], ids=["surrogate", "NUL", "long"])
def test_an_impossible_file_name_is_a_missing_file(read_list, name):
    listing = read_list(format_json_lines(*({"file_name": path, "tags": "sea"} for path in (name, "img/a.jpg"))))
    assert (len(listing.examples), listing.skipped.counts) == (1, {"missing file": 1})
