import os
import shutil
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tagloom.annotation.options import AnnotationOptions
from tagloom.annotation.tagger import Tagger
from tagloom.arrays import get_top_columns, normalize_rows
from tagloom.errors import BusyError
from tagloom.indexes.approximate import ApproximateIndex
from tagloom.indexes.cache import CacheFile
from tagloom.labels import parse_label
from tagloom.library import Term
from tagloom.repository import ModelRepository
from tagloom.search import Finder
from tagloom_training.demo import draw_picture

FIRST_ID = "images/0000.jpg"


def list_caches(repository):
    return sorted((repository.cache_directory / "search").glob("*.cache"))


def run_queries(repository, model, progress=lambda *step: None):
    finder = Finder(repository, model, progress=progress)
    return finder.by_id(FIRST_ID), finder.by_id(FIRST_ID, "latent"), finder.by_tag("snow"), finder.audit()


def test_a_restart_reads_the_private_caches_and_only_the_images_changed_since(
    repository, model, on_disk_indexes, add_image
):
    before = run_queries(repository, model)
    assert [stat.S_IMODE(path.stat().st_mode) for path in list_caches(repository)] == [0o600] * 3
    progress_reports = []
    assert run_queries(repository, model, lambda *step: progress_reports.append(step)) == before
    assert progress_reports == []

    features = add_image("new", draw_picture(123_456)[0])
    finder = Finder(repository, model, progress=lambda *step: progress_reports.append(step))
    assert finder.by_features(features)[0].id == "new"
    assert {total for _, _, total in progress_reports} == {1}


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:300] + bytes([data[300] ^ 1]) + data[301:],
    ],
    ids=["empty", "cut short", "one bit"],
)
def test_a_damaged_cache_is_rebuilt(repository, model, on_disk_indexes, damage):
    before = run_queries(repository, model)
    intact = {path: path.read_bytes() for path in list_caches(repository)}
    for path, data in intact.items():
        path.write_bytes(damage(data))
    assert run_queries(repository, model) == before
    assert {path: path.read_bytes() for path in list_caches(repository)} == intact


def test_search_works_where_no_cache_can_be_written(repository, model, on_disk_indexes):
    (repository.cache_directory / "search").write_text("a file in the way")
    assert all(run_queries(repository, model))


def test_a_cache_from_after_a_restored_backup_is_ignored(
    repository, model, on_disk_indexes, add_image, drawn_model, tmp_path
):
    features = add_image("later", draw_picture(123_456)[0])
    run_queries(repository, model)
    restored = shutil.copytree(drawn_model, tmp_path / "restored")
    shutil.copytree(repository.cache_directory, restored / "cache", dirs_exist_ok=True)
    with ModelRepository.open(restored, database_url="") as old:
        assert len(Finder(old, model).by_features(features, top_k=3)) == 3


def test_only_the_three_newest_caches_of_a_kind_are_kept(tmp_path):
    files = [CacheFile(tmp_path, "visual", version) for version in "abcd"]
    for revision, file in enumerate(files):
        file.save_payload(revision, lambda path: path.write_bytes(b"payload"))
        time.sleep(0.02)
    assert [file.read_revision() for file in files] == [None, 1, 2, 3]


def test_many_changes_are_compacted_into_the_cache_during_searches(repository, model, on_disk_indexes, add_image):
    finder = Finder(repository, model)
    finder.by_id(FIRST_ID)
    (path,) = list_caches(repository)
    size = path.stat().st_size

    def add_and_find(number):
        features = add_image(f"new/{number}", draw_picture(9_000_000 + number)[0])
        return f"new/{number}" in [match.id for match in finder.by_features(features, top_k=3)]

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(add_and_find, range(36)))
    deadline = time.monotonic() + 60
    while path.stat().st_size == size and time.monotonic() < deadline:
        time.sleep(0.02)
    assert path.stat().st_size > size
    matches = [match.id for match in finder.by_id(FIRST_ID, top_k=10_000)]
    assert len(matches) == len(set(matches)) == repository.library.count_images() - 1


def test_a_search_times_out_while_the_index_continues_to_build(repository, model):
    released = threading.Event()
    finder = Finder(repository, model, timeout=0.05, progress=lambda *step: released.wait())
    with pytest.raises(BusyError, match="being built"):
        finder.by_id(FIRST_ID)
    released.set()
    finder.build_indexes()
    assert finder.by_id(FIRST_ID)


def test_a_closed_finder_still_answers(repository, model):
    finder = Finder(repository, model)
    finder.close()
    assert finder.by_id(FIRST_ID)


@pytest.mark.parametrize("spread", [0.3, 3.0], ids=["clustered", "diffuse"])
def test_the_approximate_index_searches_as_widely_as_its_data_needs(tmp_path, spread):
    generator, path = np.random.default_rng(0), tmp_path / os.fsdecode("Größe-写真-".encode() + b"\xff")
    centres = generator.standard_normal((100, 37))
    vectors = centres[generator.integers(100, size=12_000)] + spread * generator.standard_normal((12_000, 37))
    vectors = normalize_rows(vectors).astype(np.float32)
    blocks = ((np.arange(start, start + 500) * 2, vectors[start : start + 500]) for start in range(0, 12_000, 500))
    ApproximateIndex.build_index(vectors[:8_000], blocks, list_count=200).write_file(path)
    index = ApproximateIndex.read_file(path)

    queries = np.arange(11_800, 12_000)
    exact = get_top_columns(vectors[queries] @ vectors.T, 11)[:, 1:] * 2
    matches = [index.find_nearest(vectors[query], 10, excluded_rows=np.array([query * 2]))[0] for query in queries]
    assert np.mean([np.isin(true, ours).mean() for true, ours in zip(exact, matches, strict=True)]) >= 0.95
    assert len(index.find_nearest(vectors[0], 20_000, excluded_rows=np.array([4, 6]))[0]) == 11_998

    for step in 400, 3:
        allowed = np.arange(0, 12_000, step)
        exact = allowed[get_top_columns(vectors[queries] @ vectors[allowed].T, 10)] * 2
        matches = [index.find_nearest(vectors[query], 10, allowed[:0], allowed * 2)[0] for query in queries]
        assert all(len(rows) == 10 and np.isin(rows, allowed * 2).all() for rows in matches)
        assert np.mean([np.isin(true, ours).mean() for true, ours in zip(exact, matches, strict=True)]) >= 0.95


def test_stored_predictions_equal_the_annotations_or_are_withheld(finder, repository, model, add_image):
    rows = finder.get_rows().tolist()
    stored = finder.get_stored_predictions(rows)
    assert sorted(stored) == rows
    for entry, annotation in Tagger(repository, model).annotate_rows(rows, AnnotationOptions(accepted_only=True)):
        expected = {label.label: label.score for label in annotation.concepts + annotation.tags}
        assert {item.label: item.score for item in stored[entry.row]} == pytest.approx(expected, abs=1e-4)

    add_image("new", draw_picture(77)[0])
    assert sorted(finder.get_stored_predictions(finder.get_rows().tolist())) == rows
    assert Finder(repository, model).get_stored_predictions(rows) == {}
    repository.library.rename_label("snow", "sea")
    assert finder.get_stored_predictions(rows) == {}


def test_a_term_without_examples_gets_a_column(finder, repository):
    finder.review()
    repository.library.import_terms([Term(parse_label("Weather")), Term(parse_label("Weather|snow"))])
    assert {match.id for match in finder.by_tag("snow", top_k=999) if match.confident} == {
        match.id for match in finder.by_tag("Weather", top_k=999) if match.confident
    }
    stored = finder.get_stored_predictions(finder.get_rows().tolist())
    assert {"Weather", "snow"} <= {item.label for items in stored.values() for item in items}
