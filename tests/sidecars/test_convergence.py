"""What is written is what would be written now: taking labels back, its margin and its limit, and the preview."""

import shutil
from collections import Counter

import numpy as np
import pytest

from tagloom.annotation.tagger import Tagger
from tagloom.annotation.vocabulary import ServedVocabulary
from tagloom.connectors.files.keywords import PhotoKeywords
from tagloom.connectors.files.target import FilesTarget
from tagloom.connectors.target import TagState, TargetOptions
from tagloom.metadata.fields import KeywordSet, split_levels
from tagloom.repository import ModelRepository
from tagloom.writing.diff import compute_change
from tagloom.writing.policy import WriteOptions, WritePolicy
from tagloom.writing.preview import build_preview
from tagloom.writing.report import RunReport
from tagloom.writing.runner import LossyWriteError, write_labels
from tagloom_training.pipeline import train
from tests.sidecars.album import join_levels, read_tree
from tests.sidecars.photo_tools import SUBJECT, Metadata, make_jpeg

COLORS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}
NEW_COUNT = 24


class Collection:
    """A table of 45 photos tagged by colour, and a directory of untagged red ones."""

    def __init__(self, root, repository):
        self.root, self.directory, self.repository, self.library = root, root / "new", repository, repository.library

    def write_labels(self, directory=None, *, prune=False, dry_run=False, **options):
        policy = WritePolicy(Tagger(self.repository), WriteOptions(min_precision=0, **options))
        with FilesTarget([directory or self.directory], self.repository, TargetOptions(dry_run=dry_run)) as target:
            return list(write_labels(target, policy, prune=prune))

    def count_written(self, **options):
        self.write_labels(**options)
        return Counter(name for path in self.directory.glob("*.xmp") for name in Metadata(path).get_values(SUBJECT))

    def build_preview(self, label=None, kind=None, **options):
        options = WriteOptions(min_precision=0, **options)
        return build_preview(Tagger(self.repository), self.library.get_rows(), options, label=label, kind=kind)


@pytest.fixture(scope="module")
def trained_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("convergence")
    names = [*COLORS] * 15
    for directory, colors in (("base", names), ("new", ["red"] * NEW_COUNT)):
        (root / directory).mkdir()
        for number, name in enumerate(colors):
            (root / f"{directory}/{number}.jpg").write_bytes(
                make_jpeg(COLORS[name], *((100 + number, 0) if directory == "new" else (number, 25)))
            )
    rows = [f"base/{number}.jpg,{name}" for number, name in enumerate(names)]
    (root / "table.csv").write_text("\n".join(["path,tags", *rows, *(f"new/{n}.jpg," for n in range(NEW_COUNT))]))
    train(root / "table.csv", root / "model", features="color")
    return root


@pytest.fixture
def collection(trained_root, tmp_path):
    """The library keeps the paths of `trained_root`, so the photos are shared and their sidecars are deleted."""
    with ModelRepository.open(shutil.copytree(trained_root / "model", tmp_path / "model")) as repository:
        yield Collection(trained_root, repository)
    for path in trained_root.rglob("*.xmp"):
        path.unlink()


def set_scores(monkeypatch, **scores):
    def predict_scores(vocabulary, features, **_):
        row = [scores.get(card.name, 0) for card in vocabulary.model_labels]
        return np.array([row] * len(features["color"]), dtype=np.float32)

    monkeypatch.setattr(ServedVocabulary, "predict_scores", predict_scores)


def parse_keywords(text):
    return KeywordSet(map(split_levels, text.split()))


@pytest.mark.parametrize(
    ("state", "selected", "added", "removed"),
    [
        ({"written": "a b"}, "b c", "c", "a"),
        ({"user": "a", "uncertain": "b", "removed": "c"}, "a b c d", "d", ""),
        ({"written": "a", "user": "b", "uncertain": "c"}, "", "", "a"),
        ({"written": "grass"}, "Plants|grass", "Plants|grass", "grass"),
        ({"written": "Sea"}, "sea", "", ""),
        ({"written": "a", "removed": "a"}, "a", "", "a"),
    ],
)
def test_the_change_touches_only_written_labels(state, selected, added, removed):
    state = TagState(**{name: parse_keywords(text) for name, text in state.items()})
    change = compute_change(state, parse_keywords(selected))
    assert (join_levels(change.added), join_levels(change.removed)) == (set(added.split()), set(removed.split()))


@pytest.mark.parametrize("edit", ["merge", "rename", "delete", "bulk acceptance"])
def test_an_edit_and_its_undo_reach_every_sidecar(collection, edit):
    library, ids = collection.library, [f"new/{number}.jpg" for number in range(NEW_COUNT)]
    assert collection.count_written() == {"red": NEW_COUNT}
    apply_edit, expected = {
        "merge": (lambda: library.rename_label("red", "blue"), ["blue"]),
        "rename": (lambda: library.rename_label("red", "Colors|red"), ["red"]),
        "delete": (lambda: library.delete_label("red"), []),
        "bulk acceptance": (lambda: library.apply_feedback(ids, accept=["oops", "oh"]), ["red", "oops", "oh"]),
    }[edit]
    edit_id = apply_edit().id
    assert collection.count_written() == dict.fromkeys(expected, NEW_COUNT)
    assert (b"Colors|red" in b"".join(read_tree(collection.directory).values())) == (edit == "rename")
    library.undo_edit(edit_id)
    assert collection.count_written() == {"red": NEW_COUNT}
    assert b"Colors" not in b"".join(read_tree(collection.directory).values())


def test_a_label_is_taken_back_only_well_below_its_threshold(collection, monkeypatch):
    policy = WritePolicy(Tagger(collection.repository), WriteOptions(min_precision=0))
    threshold = policy.min_scores[policy.find_columns(("red",))[0]]
    for step, (factor, count) in enumerate([(0.9, 0), (1.1, NEW_COUNT), (0.9, NEW_COUNT), (0.4, 0), (0.9, 0)]):
        set_scores(monkeypatch, red=factor * threshold)
        # A new `top_k` stands in for a new version, which the skip cache would notice.
        assert collection.count_written(top_k=5 + step, prune=True)["red"] == count
    assert not list(collection.directory.glob("*.xmp"))


def test_a_written_label_keeps_its_rank_against_a_slightly_better_one(collection, monkeypatch):
    for step, (green, expected) in enumerate([(0.85, "red"), (0.92, "red"), (0.99, "green")]):
        set_scores(monkeypatch, red=0.9, green=green)
        assert collection.count_written(top_k=1, min_score=step / 10, prune=True) == {expected: NEW_COUNT}


def test_include_leaves_other_labels_and_exclude_takes_them_back(collection):
    collection.write_labels()
    assert collection.count_written(include=["green"]) == {"red": NEW_COUNT}
    assert collection.count_written(exclude=["red"]) == {}


def test_a_run_that_would_take_back_most_labels_stops_until_prune(collection, monkeypatch):
    collection.write_labels()
    tree = read_tree(collection.directory)
    set_scores(monkeypatch, green=0.99)
    for dry_run in (True, False, False):
        with pytest.raises(LossyWriteError, match=f"{NEW_COUNT} of the {NEW_COUNT} labels.*--prune"):
            collection.write_labels(top_k=3, dry_run=dry_run)
    assert read_tree(collection.directory) == tree
    assert "--prune" in collection.build_preview(top_k=3).warning
    assert collection.count_written(top_k=3, prune=True) == {"green": NEW_COUNT}


def test_a_run_that_takes_back_a_minority_goes_on(collection, monkeypatch):
    set_scores(monkeypatch, red=0.99, green=0.99, blue=0.99)
    collection.write_labels()
    set_scores(monkeypatch, red=0.99, green=0.99)
    assert collection.count_written(top_k=3) == {"red": NEW_COUNT, "green": NEW_COUNT}


def test_the_preview_counts_what_write_adds_and_takes_back(collection):
    edit = collection.library.apply_feedback(["new/0.jpg", "new/1.jpg"], accept=["Rex"])
    preview = collection.build_preview()
    outcomes = collection.write_labels(collection.root)
    added = Counter(keyword[-1] for outcome in outcomes for keyword in outcome.added)
    assert added == {"red": 15 + NEW_COUNT, "green": 15, "blue": 15, "Rex": 2}
    assert {item.label: item.count for item in preview.labels if item.writable and item.count} == added
    assert (preview.added_count, preview.image_count, preview.estimated_count) == (added.total(), 45 + NEW_COUNT, 0)
    assert collection.build_preview().added_count == 0

    collection.library.undo_edit(edit.id)
    (item,) = collection.build_preview(label="rex").labels
    assert (item.count, item.removed_ids) == (0, ["new/0.jpg", "new/1.jpg"])


def test_the_preview_lists_every_picture_of_one_label_and_those_that_are_withheld(collection):
    (item,) = collection.build_preview(label="red", kind="tag").labels
    assert len(item.ids) == item.count == 15 + NEW_COUNT
    assert item.scores == sorted(item.scores, reverse=True)
    (item,) = collection.build_preview(label="red", exclude=["red"]).labels
    assert (item.writable, item.count, item.withheld_count, len(item.withheld_ids)) == (False, 0, NEW_COUNT, NEW_COUNT)


def test_the_preview_judges_unreachable_files_by_their_last_import_and_write(collection):
    collection.library.apply_feedback(["new/0.jpg"], accept=["Rex"])
    collection.write_labels(collection.directory / "0.jpg")
    moved = collection.directory.rename(collection.root / "unmounted")
    try:
        preview = collection.build_preview()
    finally:
        moved.rename(collection.directory)
    assert preview.estimated_count == NEW_COUNT
    assert {item.label: item.count for item in preview.labels}["red"] == 15 + NEW_COUNT - 1


def test_up_to_date_photos_are_not_read_and_a_rename_leaves_no_stale_rows(collection, tmp_path, monkeypatch):
    directory = shutil.copytree(collection.directory, tmp_path / "first")
    for name in ("second", "third"):
        collection.write_labels(directory := directory.rename(tmp_path / name))
    store = collection.library.provenance
    assert len(store.read_records("completed")) == len(store.read_records()) == NEW_COUNT
    revision = collection.library.get_revision()
    monkeypatch.setattr(PhotoKeywords, "read", lambda *_, **__: pytest.fail("an unchanged photo was read"))
    assert len(collection.write_labels(directory)) == NEW_COUNT
    assert collection.library.get_revision() <= revision + 1


def test_an_error_of_many_photos_is_printed_for_a_few_and_counted(collection):
    for number in range(10):
        (collection.directory / f"{number}.jpg.xmp").write_bytes(b"<cut")
    report = RunReport(lambda _: None, (lines := []).append)
    for outcome in collection.write_labels():
        outcome.error = outcome.error and "damaged"
        report.add(outcome)
    assert len(lines) == 3
    assert report.format_summary() == [
        "7 more photos: damaged",
        "Sidecars changed: 14. Labels added: 14, removed: 0. Failed: 10.",
    ]
