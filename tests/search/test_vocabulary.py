import csv
import json

import numpy as np
import pytest

from tagloom.arrays import normalize_rows
from tagloom.atomic_io import compute_checksum
from tagloom.images import Fingerprint
from tagloom.labels import Label, parse_label
from tagloom.library import EncodedImage, ImageRecord
from tagloom.model import load_starter_model
from tagloom.repository import ModelRepository
from tagloom.search import Finder, SearchFilter, SearchQuery
from tagloom_training.demo import draw_picture
from tagloom_training.pipeline import train
from tests.support.uploads import run_command


@pytest.fixture
def empty_repository(tmp_path):
    with ModelRepository.open(tmp_path / "empty", database_url="", create=True) as repository:
        yield repository


def store_embeddings(library, model, embeddings, tag_lists):
    records = [
        ImageRecord(str(index), Fingerprint(compute_checksum(bytes(index)), ""), tuple(map(parse_label, tags)))
        for index, tags in enumerate(tag_lists)
    ]
    key, vectors = model.manifest.extractors[model.encoder.name], normalize_rows(embeddings).astype(np.float32)
    pairs = zip(records, vectors, strict=True)
    library.add_images(records, [EncodedImage(record.fingerprint, {key: vector}, b"-") for record, vector in pairs])


def read_labels(library):
    entries = library.get_entries(library.get_rows()).values()
    return {
        entry.id: ({(label.kind, label.levels) for label in entry.labels}, sorted(entry.rejected)) for entry in entries
    }


def test_merges_need_both_similar_names_and_similar_images(empty_repository):
    model, generator = load_starter_model(), np.random.default_rng(0)
    # Each group of names shares one subject. Within a group, the first name is the more frequent.
    groups = [["tree", "trees"], ["mountain", "mountian"], ["sea", "ocean"], ["2023", "2024"], ["tiger", "Anna"]]
    groups += [["horse"], ["house"], ["car"], ["automobile"]]
    subjects = generator.standard_normal((len(groups), model.encoder.embedding_size))
    images = [(index, name) for index, group in enumerate(groups) for name in [group[0], *group] * 5]
    noise = 0.5 * generator.standard_normal((len(images), subjects.shape[1]))
    embeddings = subjects[[index for index, _ in images]] + noise
    store_embeddings(empty_repository.library, model, embeddings, [[name] for _, name in images])
    suggestions = [
        (item.old_name, item.new_name, item.reason) for item in Finder(empty_repository, model).suggest_merges()
    ]
    assert suggestions == [("trees", "tree", "plural"), ("mountian", "mountain", "typo"), ("ocean", "sea", "synonym")]


def test_text_search_favors_named_labels_and_reports_weak_matches(empty_repository):
    model = load_starter_model()
    contents = model.encoder.text.encode_texts(["beach", "beach", "forest"])
    noise = normalize_rows(np.random.default_rng(0).standard_normal(contents.shape[1]))
    store_embeddings(empty_repository.library, model, 0.4 * contents + noise, [[], ["Anna"], ["Anna"]])
    finder = Finder(empty_repository, model)
    assert finder.by_text("Anna on the beach")[0].id == "1"
    assert sorted(finder.search_ids(SearchQuery(text="beach")).ids) == ["0", "1"]
    page = finder.search_images(SearchQuery(text="asdfghjkl"))
    assert (page.weak, page.total, finder.search_ids(SearchQuery(text="asdfghjkl")).ids) == (True, 3, [])


def test_text_search_pages_from_the_named_label_into_the_other_images(empty_repository):
    model = load_starter_model()
    embeddings = np.random.default_rng(0).standard_normal((12, model.encoder.embedding_size))
    store_embeddings(empty_repository.library, model, embeddings, [["Anna"]] * 7 + [[]] * 5)
    finder, query = Finder(empty_repository, model), SearchQuery(text="Anna")
    pages = [finder.search_images(query, 3)]
    while pages[-1].next:
        pages.append(finder.search_images(query, 3, pages[-1].next))
    matches = [match for page in pages for match in page.results]
    assert matches == finder.search_images(query, 12).results
    assert [match.matched_by for match in matches] == ["label"] * 7 + ["text"] * 5
    assert [page.total for page in pages] == [12] * 4


def test_starter_tags_stay_searchable_in_a_well_tagged_library(empty_repository):
    starter, generator = load_starter_model(), np.random.default_rng(0)
    subjects = starter.encoder.text.encode_texts(["tiger", "bicycle", "pizza"])
    subject_indexes = np.arange(300) % 3
    noise = normalize_rows(generator.standard_normal((300, subjects.shape[1])))
    tag_lists = [[f"mine {index}", f"also {index}"] for index in subject_indexes]
    store_embeddings(empty_repository.library, starter, 0.4 * subjects[subject_indexes] + noise, tag_lists)
    model = train(None, empty_repository.path, features=starter.encoder.name, database_url="").model
    assert "tag" in model.starter_fallback_kinds

    finder, expected = Finder(empty_repository, model), {str(index) for index in range(0, 300, 3)}
    assert set(finder.search_ids(SearchQuery(tag="tiger")).ids) == expected
    assert set(finder.search_ids(SearchQuery(text="tiger")).ids) == expected
    assert finder.list_ids(SearchFilter(with_tags=["tiger"], predicted=True)).ids == []


def test_the_labels_command_edits_lists_and_undoes(repository, capsys):
    def run_json(*arguments):
        assert run_command("labels", "--model", repository.path, "--json", *arguments) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    def get_counts():
        return {label["name"]: label["library_count"] for label in run_json()}

    counts = get_counts()
    (merge,) = run_json("rename", "sand", "sea")
    run_json("delete", "night", "--kind=concept")
    expected = {name: count for name, count in counts.items() if name not in {"sand", "night"}}
    assert get_counts() == expected | {"sea": counts["sea"] + counts["sand"]}
    assert [edit["action"] for edit in run_json("history")] == ["delete", "merge"]
    assert run_json("undo", merge["id"])[0]["undone"]
    assert get_counts() == expected | {"sand": counts["sand"]}
    assert run_json("suggest") == []

    assert run_command("labels", "rename", "unicorn", "horse", "--model", repository.path) == 1
    assert "unicorn" in capsys.readouterr().err


@pytest.mark.parametrize("filename", ["labels.csv", "labels.tsv"])
def test_exported_labels_stay_text_and_train_back_unchanged(repository, add_image, tmp_path, filename):
    library, table = repository.library, tmp_path / filename
    names = ["=1+1", "-5", "007", "Paris, France", 'a "b"; c', "Tiere|Füchse", "[1]", "写真"]
    for number, id in enumerate(["=cmd()", "'quoted", 'a,b"c', "unlabeled", "k", "k ", " a", "NA", " =x"]):
        add_image(id, draw_picture(2_000_000 + number)[0], [] if id == "unlabeled" else names)
    library.apply_feedback(["images/0001.jpg"], accept=[Label("tag", "flat|bar")], reject=["tree"])
    library.apply_feedback(["images/0002.jpg"], reject=["night"], kind="concept")
    library.rename_label("sand", "Ground|desert")

    assert run_command("export-labels", table, "--model", repository.path) == 0
    assert run_command("export-labels", table, "--model", repository.path) == 2
    with table.open(encoding="utf-8-sig", newline="") as file:
        cells = [cell for row in csv.reader(file, delimiter="\t" if "tsv" in filename else ",") for cell in row]
    assert not any(cell.startswith(("=", "+", "-", "@")) for cell in cells)

    train(table, tmp_path / "copy", features="color,edge", database_url="")
    with ModelRepository.open(tmp_path / "copy", database_url="") as copy:
        assert read_labels(copy.library) == read_labels(library)
        assert Finder(copy, copy.load_model()).list_ids(SearchFilter(with_tags=["Ground"])).total > 10
