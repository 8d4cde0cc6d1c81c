"""Behaviour that is specific to a library in a SQLite file."""

import random
import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tagloom.atomic_io import create_file_lock, is_locked
from tagloom.errors import ModelError, StorageError
from tagloom.library import EncodedImage
from tagloom.library.backends import sqlite
from tagloom.library.migrations import migrate
from tagloom.library.schema import REVISION
from tagloom.repository import ModelRepository
from tests.support.uploads import encode_sample, make_record, upload_image


def read_all_files(repository):
    # In a child process, because closing the database file here would release SQLite's POSIX locks.
    return subprocess.check_output(["find", repository.path, "-type", "f", "-exec", "cat", "{}", "+"])


def test_no_fragment_of_a_deleted_thumbnail_remains_in_any_file(local_repository):
    library, rng = local_repository.library, random.Random(0)
    # Each thumbnail repeats its id, so that any fragment is recognizable wherever SQLite has moved it.
    records = [make_record(f"{number:06}") for number in range(2_000)]
    encodings = [
        EncodedImage(item.fingerprint, {}, f"<{item.id}>".encode() * rng.randrange(20, 600)) for item in records
    ]
    library.add_images(records, encodings)
    ids = rng.sample([record.id for record in records], len(records))
    for start in range(500, 2_000, 100):
        library.delete_images(ids[start : start + 100])
    assert set(re.findall(r"<(\d{6})>", read_all_files(local_repository).decode("latin-1"))) == set(ids[:500])


def test_replacing_an_image_erases_its_thumbnail_unless_a_copy_remains(local_repository):
    upload_image(local_repository.library, "a", 1)
    upload_image(local_repository.library, "copy", 1)
    fragment = encode_sample(1)[1][-200:-100]
    upload_image(local_repository.library, "a", 2)
    assert fragment in read_all_files(local_repository)
    upload_image(local_repository.library, "copy", 2)
    assert fragment not in read_all_files(local_repository)


def test_commits_and_checkpoints_exclude_each_other(local_repository, monkeypatch):
    """SQLite's WAL-reset bug needs a checkpoint that overlaps a commit or a checkpoint on another connection."""
    monkeypatch.setattr(sqlite, "_PURGE_TIMEOUT_SECONDS", 0.01)
    library, lock_path = local_repository.library, local_repository.path / "library.lock"
    log_path = local_repository.path / "library.sqlite-wal"
    with library.database.write():
        assert is_locked(lock_path)
    with create_file_lock(lock_path):
        library.database.purge_deleted_data()
        local_repository.close()
        assert local_repository.library.count_images() == 0
        assert log_path.stat().st_size > 0
    local_repository.close()
    assert log_path.stat().st_size == 0


def test_opening_a_current_library_imports_neither_alembic_nor_scipy(local_repository):
    upload_image(local_repository.library, "a", 1)
    script = (
        "import sys; from tagloom.repository import ModelRepository;"
        "count = ModelRepository.open(sys.argv[1]).library.count_images();"
        "print(count, [name for name in ('alembic', 'scipy', 'psycopg') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script, local_repository.path], text=True) == "1 []\n"


def test_newer_library_is_refused_unmodified(local_repository):
    upload_image(local_repository.library, "a", 1)
    local_repository.close()
    path = local_repository.path / "library.sqlite"
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9000'")
    before = path.read_bytes()
    with pytest.raises(ModelError, match="newer format 9000"):
        ModelRepository.open(local_repository.path).library.count_images()
    assert path.read_bytes() == before


def test_damaged_library_is_reported_and_not_replaced(local_repository):
    (local_repository.path / "library.sqlite").write_bytes(b"not a database" * 100)
    with pytest.raises(StorageError, match="not a database"):
        local_repository.library.count_images()
    assert (local_repository.path / "library.sqlite").read_bytes() == b"not a database" * 100


def test_latest_migration_is_the_schema_revision(local_repository):
    with local_repository.library.database.write() as connection:
        migrate(connection)
        assert connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar() == REVISION
