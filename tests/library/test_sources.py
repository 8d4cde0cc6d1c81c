"""Sources, and deletions that hold against them."""

from dataclasses import replace

import pytest

from tagloom.errors import NotFoundError
from tagloom.images import compute_fingerprint
from tagloom.images.files import get_file_stamp
from tagloom.labels import Label
from tests.support.uploads import get_ids, get_tags, make_photo, make_record, make_tags, store_records


def import_files(library, directory):
    """Import a directory whose files contain their own identities, and return the ids in the library."""
    records = [make_record(path.name, identity=path.read_text(), source=1, path=path) for path in directory.iterdir()]
    store_records(library, *records)
    library.sources.prune_images(get_ids(library) - {record.id for record in records})
    return get_ids(library)


@pytest.fixture
def directory(tmp_path):
    (path := tmp_path / "source").mkdir()
    return path


def test_deletion_follows_the_photo_and_not_its_name(library, directory):
    (directory / "a.jpg").write_text("deleted")
    import_files(library, directory)
    library.delete_image("a.jpg")
    (directory / "a.jpg").rename(directory / "renamed.jpg")
    (directory / "a.jpg").write_text("different")
    assert import_files(library, directory) == {"a.jpg"}
    assert library.get_entry("a.jpg").identity == "different"

    store_records(library, make_record("upload", identity="deleted"))
    assert import_files(library, directory) >= {"a.jpg", "renamed.jpg"}


@pytest.mark.parametrize(
    ("renames", "expected"),
    [
        ({}, {"kept"}),
        ({"deleted": "moved"}, {"kept"}),
        ({"kept": "moved"}, {"moved"}),
    ],
)
def test_deleting_one_copy_keeps_exactly_the_other(library, directory, renames, expected):
    for name in "kept", "deleted":
        (directory / name).write_text("same photo")
    import_files(library, directory)
    library.delete_image("deleted")
    for old, new in renames.items():
        (directory / old).rename(directory / new)
    assert import_files(library, directory) == import_files(library, directory) == expected


def test_upload_takes_precedence_over_a_source_even_after_its_deletion(library):
    from_source = make_record("a", "source", source=1)
    store_records(library, from_source)
    store_records(library, make_record("a", "upload", identity="other"))
    store_records(library, from_source)
    library.sources.prune_images(["a"])
    assert get_tags(library) == {"a": ["upload"]}
    library.delete_image("a")
    assert library.sources.find_deleted_ids([from_source]) == {"a"}


def test_sources_are_listed_moved_and_removed(library):
    sources = library.sources
    first, second = (sources.save_source(name, {"prefix": name}, None) for name in ("/first", "/second"))
    store_records(library, *(make_record(id, *id[1:], source=first) for id in ("a", "bx", "c")))
    store_records(library, make_record("d", "y", source=second))
    library.add_feedback("a", ["mine"], [])
    library.delete_image("c")
    sources.update_state(first, {"error": "unmounted"})
    assert sources.save_source("/moved", {"prefix": "/first"}, first) == first
    assert list(sources.get_sources().values()) == [
        (first, "/moved", {"prefix": "/first"}, {"error": "unmounted"}, 2, 1),
        (second, "/second", {"prefix": "/second"}, {}, 1, 1),
    ]

    assert sources.remove_source(first) == 2
    assert (list(sources.get_sources()), get_ids(library)) == (["/second"], {"d"})
    assert library.get_stored_fingerprints([make_record("a").fingerprint]) == set()
    store_records(library, make_record("a", source=second), make_record("c", source=second))
    assert get_tags(library) == {"d": ["y"], "a": ["mine"]}
    with pytest.raises(NotFoundError):
        sources.remove_source(first)


def test_idle_import_writes_nothing(library):
    number = library.sources.save_source("/photos", {"include": []}, None)
    store_records(library, make_record("a", source=number))
    library.sources.update_state(number, {"error": None})
    revision = library.get_revision()
    library.sources.save_source("/photos", {"include": []}, number)
    library.sources.update_state(number, {"error": None})
    library.sources.store_images([], [])
    library.sources.prune_images([])
    library.resolve_legacy_photos()
    assert library.get_revision() == revision


def test_photo_tool_rejection_yields_to_feedback_and_can_be_withdrawn(library):
    record = make_record("a", source=1, rejected=make_tags(["dog", "cat"]))
    store_records(library, record)
    assert library.get_entry("a").rejected == ["cat", "dog"]
    library.add_feedback("a", ["dog"], [])
    assert library.get_feedback("a") == {Label("tag", "cat"): False, Label("tag", "dog"): True}
    library.withdraw_source_rejections(["a"])
    assert library.get_feedback("a") == {Label("tag", "dog"): True}
    assert library.sources.get_images()["a"].digest != record.digest


def test_identify_trusts_the_stored_fingerprint_only_while_the_file_is_unchanged(library, directory):
    (path := directory / "a.jpg").write_bytes(make_photo(1))
    store_records(library, record := replace(make_record("a", source=1), path=path, stamp=get_file_stamp(path)))
    assert library.identify(path).identity == record.fingerprint.identity
    path.write_bytes(make_photo(2))
    assert library.identify(path) == compute_fingerprint(make_photo(2))
