"""`export`, `backup` and `move-library`."""

import os
import threading
from itertools import count

import numpy as np
import pytest

from tagloom.annotation.tagger import Tagger
from tagloom.errors import BusyError, UsageError
from tagloom.repository import ModelRepository
from tagloom.repository.transfer import create_backup, export_model, move_to_database
from tests.support.uploads import KEYS, get_ids, make_photo, run_command, train_into, upload_image


def populate_repository(repository, photos):
    train_into(repository, photos)
    upload_image(repository.library, "private-name", 30, "x")
    repository.library.add_feedback("0.jpg", [], ["private-remark"])
    repository.library.delete_image("1.jpg")
    repository.library.rename_label("x", "y")
    repository.library.provenance.save_records({"key": "record"}, "server")
    train_into(repository)


def assert_equivalent(copy, repository, photos):
    assert copy.version_store.read_history() == repository.version_store.read_history()
    assert Tagger(copy).annotate(make_photo(0)) == Tagger(repository).annotate(make_photo(0))
    assert copy.library.get_page() == repository.library.get_page()
    assert copy.library.get_thumbnails(range(30)) == repository.library.get_thumbnails(range(30))
    assert copy.library.provenance.read_records("server") == {"key": "record"}
    assert copy.library.get_history() == repository.library.get_history()
    assert copy.library.uuid != repository.library.uuid
    np.testing.assert_array_equal(*(each.library.read_collection(KEYS).features["edge"] for each in (copy, repository)))

    revision = copy.library.get_revision()
    entry = upload_image(copy.library, "next", 31, "x")
    assert (entry.row, entry.tags) == (copy.library.get_changes(revision).changed.item(), ["y"])
    tally = train_into(copy, photos).tally
    assert (tally.unchanged, tally.deleted) == (19, 1)


def test_export_annotates_and_holds_no_private_data(repository, photos, tmp_path):
    populate_repository(repository, photos)
    export_model(repository, tmp_path / "shared")
    files = [path for path in (tmp_path / "shared").rglob("*") if path.is_file()]
    assert sorted(path.name for path in files) == ["current.json", "manifest.json", "weights.safetensors"]
    exported_bytes = b"".join(path.read_bytes() for path in files)
    identity = repository.library.get_entry("0.jpg").identity
    for secret in (b"private-", b".jpg", b"JFIF", identity.encode(), bytes.fromhex(identity), os.fsencode(photos)):
        assert secret not in exported_bytes
    with ModelRepository.open(tmp_path / "shared") as shared:
        assert shared.load_model().labels == repository.load_model().labels
        assert Tagger(shared).annotate(make_photo(40)).tags
    with pytest.raises(UsageError, match="already exists"):
        export_model(repository, tmp_path / "shared")


def test_export_refuses_a_version_that_holds_a_deleted_label(local_repository, photos, tmp_path):
    upload_image(local_repository.library, "upload", 30, "private-label")
    train_into(local_repository, photos)
    local_repository.library.delete_label("private-label")
    with pytest.raises(UsageError, match="private-label"):
        export_model(local_repository, tmp_path / "shared")
    train_into(local_repository)
    export_model(local_repository, tmp_path / "shared")
    assert not any(b"private-label" in path.read_bytes() for path in (tmp_path / "shared").glob("versions/*/*"))


def test_backup_is_an_equivalent_model_directory(repository, photos, tmp_path):
    populate_repository(repository, photos)
    create_backup(repository, tmp_path / "copy")
    assert [path for path in (tmp_path / "copy").rglob("*") if path.stat().st_mode & 0o077] == []
    with ModelRepository.open(tmp_path / "copy") as copy:
        assert_equivalent(copy, repository, photos)


def test_backup_during_writes_is_a_consistent_snapshot(repository, tmp_path):
    stop, started = threading.Event(), threading.Event()

    def add_until_stopped():
        for number in count():
            upload_image(repository.library, str(number), number % 9, f"tag {number}")
            started.set()
            if stop.is_set():
                return

    (writer := threading.Thread(target=add_until_stopped)).start()
    try:
        started.wait()
        create_backup(repository, tmp_path / "copy")
    finally:
        stop.set()
        writer.join()
    with ModelRepository.open(tmp_path / "copy") as copy:
        tags = {entry.id: entry.tags for entry in copy.library.get_page(limit=10_000).entries}
        assert tags == {str(number): [f"tag {number}"] for number in range(max(1, len(tags)))}
        assert len(copy.library.get_thumbnails(copy.library.get_rows())) == len(tags)


def test_library_moves_to_an_empty_postgres_database_only(local_repository, photos, postgres, tmp_path):
    populate_repository(local_repository, photos)
    url = postgres.reset_database()
    with (
        local_repository.lease_version(local_repository.get_current_version()),
        pytest.raises(BusyError, match="Stop the service"),
    ):
        move_to_database(local_repository, url)

    assert run_command("move-library", "--model", local_repository.path, "--to", url) == 0
    with ModelRepository.open(tmp_path / "replica", database_url=url) as replica:
        assert_equivalent(replica, local_repository, photos)
        assert run_command("move-library", "--model", local_repository.path, "--to", url) == 2
        assert "next" in get_ids(replica.library)
