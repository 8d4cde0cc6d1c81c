"""Storing and reading images, on SQLite and on PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from tagloom.errors import NotFoundError, UsageError
from tagloom.images import Fingerprint
from tagloom.labels import Label
from tagloom.library import EncodedImage, ImageFilter
from tagloom.metadata.capture import CaptureMetadata
from tagloom.repository import ModelRepository
from tests.support.uploads import (
    KEYS,
    SYNTHETIC_KEYS,
    encode_sample,
    get_tags,
    make_record,
    make_tags,
    store_records,
    upload_image,
)


def test_image_round_trips_through_another_connection(repository, database_url):
    upload_image(repository.library, "2024/a b.jpg", 1, "sand", "2006", concepts=["beach"])
    with ModelRepository.open(repository.path, database_url=database_url) as other:
        entry = other.library.get_entry("2024/a b.jpg")
        assert (entry.tags, entry.concepts) == (["2006", "sand"], ["beach"])
        assert other.library.get_thumbnail(entry.id) == encode_sample(1)[1]
        assert other.library.get_thumbnails([entry.row, 99]) == {entry.row: encode_sample(1)[1]}
        for block, vectors in other.library.get_features(entry.id, KEYS).items():
            np.testing.assert_array_equal(vectors, encode_sample(1)[0][block], strict=True)
        with pytest.raises(NotFoundError, match="not been encoded"):
            other.library.get_features(entry.id, {"color": "another-extractor"})


def test_any_text_is_a_valid_id_or_label(library):
    texts = ["../../x", "'; DROP TABLE images; --", "100%_", '<b>"\\', "é" * 250, "\U0001f600" * 256]
    for text in texts:
        upload_image(library, text, 1, text)
    assert get_tags(library) == {text: [text] for text in texts}
    for text in texts:
        for image_filter in ImageFilter(with_tags=[text]), ImageFilter(id_prefix=text), ImageFilter(id_contains=text):
            assert [entry.id for entry in library.get_page(image_filter).entries] == [text]

    entry = upload_image(library, "caf\udce9\0.jpg", 1, "caf\udce9")
    assert (entry.id, entry.tags) == ("caf\\xe9\\x00.jpg", ["caf\\xe9"])
    assert library.get_entry(entry.id) == library.get_page(ImageFilter(with_tags=["caf\udce9"])).entries[0] == entry


def test_invalid_ids_and_labels_change_nothing(library):
    upload_image(library, "a", 1, "sand")
    for id, tag in [("", "x"), ("é" * 600, "x"), ("a", " "), ("a", "x" * 257)]:
        with pytest.raises(UsageError):
            upload_image(library, id, 2, tag)
    with pytest.raises(UsageError, match="both accepted and rejected"):
        library.add_feedback("a", ["sea", "Boat"], ["boat"])
    for call in library.get_entry, library.delete_image, library.get_thumbnail:
        with pytest.raises(NotFoundError, match="unknown"):
            call("unknown")
    with pytest.raises(NotFoundError, match="no thumbnail or features"):
        library.add_images([make_record("a")], [])
    assert get_tags(library) == {"a": ["sand"]}


def test_labels_are_displayed_in_the_most_frequent_spelling(library):
    store_records(
        library, make_record("a", "cafe\N{COMBINING ACUTE ACCENT} "), *(make_record(id, "Café") for id in "bc")
    )
    assert library.get_entry("a").tags == ["Café"]
    assert library.count_images(ImageFilter(with_tags=["CAFÉ"])) == 3
    library.delete_image("b")
    store_records(library, make_record("c"))
    assert library.get_entry("a").tags == ["café"]


def test_leaf_in_two_hierarchies_is_two_labels(library):
    store_records(library, make_record("a", "Men|Shoes"), make_record("b", "Men|Shoes"), make_record("flat", "shoes"))
    first = library.get_entry("a")
    assert first.labels == library.get_entry("flat").labels == (Label("tag", "Shoes", ("Men", "Shoes")),)
    library.add_feedback("b", [], ["shoes"])
    store_records(library, make_record("c", "Women|Shoes"))
    assert get_tags(library) == {"a": ["Men|Shoes"], "b": [], "flat": ["shoes"], "c": ["Women|Shoes"]}
    assert library.get_rows_rejecting_label(Label("tag", "men|shoes")).tolist() == [library.get_entry("b").row]
    table = library.read_label_table([first.row])
    assert [table.labels[column].name for column in table.present.indices] == ["Men|Shoes"]


def test_feedback_follows_the_identity_and_names_only_its_labels(library):
    original = upload_image(library, "a", 1, "sand", "boat", concepts=["boat"])
    copy = upload_image(library, "copy", 1, "boat")
    library.add_feedback("a", ["sea", "sky"], ["BOAT"], "tag")
    entry = library.add_feedback("a", [], ["Sky"])
    assert (entry.tags, entry.concepts, library.get_entry("copy").tags) == (["sand", "sea"], ["boat"], ["sea"])
    assert library.get_rows_rejecting_label(Label("tag", "boat")).tolist() == [original.row, copy.row]
    assert library.get_rows_by_identity([original.identity, "unknown"]) == {original.identity: [original.row, copy.row]}

    library.delete_images(["a", "copy"])
    verdicts = {label.key[1]: is_accepted for label, is_accepted in library.get_feedback(original.identity).items()}
    assert verdicts == {"sea": True, "sky": False, "boat": False}
    assert upload_image(library, "again", 1, "boat").tags == ["sea"]
    assert upload_image(library, "other picture", 2, "boat").tags == ["boat"]


def test_other_rendering_keeps_feedback_but_not_features(library):
    store_records(library, record := make_record("a"))
    library.add_feedback("a", ["sea"], [])
    rotated = Fingerprint("a", "rotated")
    assert library.find_features(record.fingerprint, SYNTHETIC_KEYS)["synthetic"].shape == (1, 2)
    assert library.find_features(rotated, SYNTHETIC_KEYS) is None

    store_records(library, replace(record, fingerprint=rotated))
    assert library.get_entry("a").tags == ["sea"]
    assert library.get_stored_fingerprints([record.fingerprint, rotated], SYNTHETIC_KEYS) == {rotated}


def test_vectors_from_the_original_replace_those_from_the_thumbnail(library):
    store_records(library, record := make_record("a"))
    row, keys, revision = library.get_entry("a").row, {"new": "new-1", **SYNTHETIC_KEYS}, library.get_revision()
    assert library.find_missing_features(keys) == {("new",): [row]}
    assert library.read_collection(keys).identities == []
    assert [(item.fingerprint, item.thumbnail) for item in library.get_originals([row])] == [
        (record.fingerprint, b"thumbnail")
    ]

    def store_vector(value, from_thumbnail):
        library.store_features([EncodedImage(record.fingerprint, {"new-1": [value]}, from_thumbnail=from_thumbnail)])
        return library.get_features("a", keys)["new"].item()

    assert store_vector(1, from_thumbnail=True) == 1
    assert library.find_missing_features(keys) == {}
    assert library.get_changes(revision).encoded.tolist() == [row]
    assert library.find_features(record.fingerprint, keys) is None
    assert library.get_stored_fingerprints([record.fingerprint], keys) == set()
    assert [store_vector(2, from_thumbnail=False), store_vector(3, from_thumbnail=True)] == [2, 2]
    assert library.find_features(record.fingerprint, keys)["new"].item() == 2


def test_change_log_lists_exactly_the_modified_rows(library):
    store_records(library, *(make_record(str(number), "x") for number in range(6)))
    unchanged, answered, relabelled, replaced, deleted, dated = library.get_rows().tolist()
    revision = library.get_revision()
    store_records(library, make_record("0", "x", stamp="touched"), make_record("2", "z"))
    store_records(library, make_record("5", "x", capture=CaptureMetadata(taken_at=1.0)))
    library.add_feedback("1", ["y"], [])
    library.delete_image("4")
    store_records(library, make_record("3", identity="other"))
    new = library.get_entry("3").row

    changes = library.get_changes(revision)
    assert changes.changed.tolist() == [answered, relabelled, dated, new]
    assert (changes.encoded.tolist(), changes.removed.tolist()) == ([dated, new], [replaced, deleted])
    assert library.get_changes(changes.revision).changed.size == 0
    assert library.get_rows().tolist() == library.get_changes(0).changed.tolist()
    batches = library.iter_features(SYNTHETIC_KEYS, [new, deleted, unchanged])
    assert [rows.tolist() for rows, _ in batches] == [[unchanged, new]]
    assert list(library.get_entries([deleted, new])) == [new]


def test_changes_since_training_count_only_training_input(library):
    store_records(library, make_record("a", "x"), make_record("b", "x"))
    assert library.count_changes_since_training("v1") is None
    library.record_training("v1", library.read_collection(SYNTHETIC_KEYS))
    store_records(library, make_record("a", "x", stamp="touched"))
    library.write_setting("sync", {"state": "idle"})
    library.provenance.save_records({"key": "record"})
    assert library.count_changes_since_training("v1") == 0
    library.add_feedback("a", ["y"], [])
    assert library.count_changes_since_training("v1") == 1
    library.delete_label("starter word", known=make_tags(["starter word"]))
    assert library.count_changes_since_training("v1") == 2


def test_collection_merges_copies_and_separates_label_origins(library):
    store_records(
        library,
        make_record("a", "sand", "boat", capture=CaptureMetadata(taken_at=1.7e9 + 1)),
        make_record("b", rejected=make_tags(["written"])),
        make_record("copy", "Sand", "sky", identity="a", capture=CaptureMetadata(5.0, 48.1, -11.5, "/photos")),
    )
    library.add_feedback("a", ["sky"], ["boat"])
    library.add_feedback("b", ["sea"], ["sand"])

    collection = library.read_collection(SYNTHETIC_KEYS)
    assert collection.identities == ["a", "b"]
    assert [label.key[1] for label in collection.labels] == ["boat", "sand", "sea", "sky", "written"]
    assert collection.present.toarray().tolist() == [[0, 1, 0, 1, 0], [0, 0, 1, 0, 0]]
    assert collection.listed.toarray().tolist() == [[1, 1, 0, 1, 0], [0, 0, 0, 0, 0]]
    assert collection.accepted.toarray().tolist() == [[0, 0, 0, 1, 0], [0, 0, 1, 0, 0]]
    assert collection.rejected.toarray().tolist() == [[1, 0, 0, 0, 0], [0, 1, 0, 0, 1]]
    assert collection.annotated_rows["tag"].tolist() == [True, False]
    np.testing.assert_array_equal(
        [collection.taken_at, collection.latitude, collection.longitude],
        [[1.7e9 + 1, np.nan], [48.1, np.nan], [-11.5, np.nan]],
    )
    assert collection.directories == ["/photos", None]


def test_empty_library_reads_as_empty(library):
    assert library.read_collection(KEYS).identities == library.read_label_table().labels == []
    assert (library.get_page().total, library.get_history().total, library.get_rows_by_label()) == (0, 0, {})


def test_provenance_records_are_replaced_removed_and_scoped(library):
    store_records(library, make_record("a", source=1, source_stamp="read"))
    library.provenance.save_records({"a:\udce9": "first", "a:b": "kept", "a:c": "removed", "b:a": "other prefix"})
    library.provenance.save_records({"a:b": "other target"}, "immich")
    assert library.sources.get_images()["a"].source_stamp == "read"
    library.provenance.save_records({"a:\udce9": "second", "a:c": None}, identities=["a"])
    assert library.provenance.read_records(prefix="a:") == {"a:\udce9": "second", "a:b": "kept"}
    assert library.provenance.read_records("immich") == {"a:b": "other target"}
    assert library.sources.get_images()["a"].source_stamp is None


def test_concurrent_writers_on_a_new_library_lose_nothing(tmp_path, database_url):
    def write_images(writer):
        with ModelRepository.open(tmp_path / "new", database_url=database_url, create=True) as repository:
            for number in range(8):
                store_records(
                    repository.library, make_record(f"{writer}/{number}", f"tag {number}", identity=str(number))
                )
                repository.library.add_feedback(f"{writer}/{number}", [f"writer {writer}"], [])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_images, range(4)))
    with ModelRepository.open(tmp_path / "new", database_url=database_url) as repository:
        assert [len(tags) for tags in get_tags(repository.library).values()] == [5] * 32
