"""Migrating format-1 libraries, which identified a photo by its file's SHA-256."""

import io
import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import psycopg
import pytest
from PIL import Image
from sqlalchemy import inspect

from tagloom.images import compute_content_hash, compute_fingerprint, decode_image, make_thumbnail
from tagloom.images.files import get_file_stamp
from tagloom.labels import Label
from tagloom.library import EncodedImage, ImageRecord
from tagloom.library.schema import metadata
from tagloom.repository import ModelRepository
from tests.support.uploads import get_ids, get_tags, make_photo

SAMPLE = Path(__file__).parents[1] / "formats" / "1-sidecars" / "model"
KEYS = {"block": "extractor-1"}
VECTOR = [0.25, -1.5, 3.0]
RED = Label("tag", "red")


def edit_metadata(jpeg, orientation=1):
    """Return the same picture data with a new EXIF segment."""
    (exif := Image.Exif()).update({0x0112: orientation, 0x010E: "caption"})
    segment = exif.tobytes()
    return jpeg[:2] + b"\xff\xe1" + (len(segment) + 2).to_bytes(2) + segment + jpeg[2:]


class Format1Library:
    """Writes rows into the tables that the frozen sample defines."""

    def __init__(self, directory, database_url):
        self.directory, self.database_url = directory / "model", database_url
        self.photos = directory / "photos"
        self.photos.mkdir()
        self.directory.mkdir()
        with closing(sqlite3.connect(f"{(SAMPLE / 'library.sqlite').as_uri()}?immutable=1", uri=True)) as sample:
            statements = [sql for (sql,) in sample.execute("SELECT sql FROM sqlite_master") if sql]
        if database_url:
            self.connection = psycopg.connect(database_url, autocommit=True)
            replacements = {"vector BLOB": "vector vector", "BLOB": "BYTEA", "DOUBLE": "FLOAT8", "WITHOUT ROWID": ""}
            for old, new in replacements.items():
                statements = [sql.replace(old, new) for sql in statements]
            statements.insert(0, "CREATE EXTENSION vector")
        else:
            self.connection = sqlite3.connect(self.directory / "library.sqlite", isolation_level=None)
            statements.insert(0, "PRAGMA synchronous = OFF")
        for statement in statements:
            self.connection.execute(statement)
        self.insert("alembic_version", "0001")
        self.insert("state", "uuid", 1)
        self.insert("extractors", 1, KEYS["block"])
        self.insert("sources", 1, str(self.photos), json.dumps({"prefix": "p/"}))
        self.insert("spellings", 1, "tag", '["red"]', "red", 9)
        self.insert("spellings", 2, "tag", '["Tiere|Fuchs"]', "fuchs", 9)
        self.row_count = 0

    def insert(self, table, *values):
        placeholders = ", ".join(["%s" if self.database_url else "?"] * len(values))
        self.connection.execute(f"INSERT INTO {table} VALUES ({placeholders})", values)

    def add_image(self, name, jpeg, *, is_upload=False, rejects_red=True):
        """Add an image whose source gives it `red`."""
        row = self.row_count = self.row_count + 1
        location = None, None, None
        if not is_upload:
            (path := self.photos / name).write_bytes(jpeg)
            location = 1, os.fsencode(path), get_file_stamp(path)
        self.insert("contents", row, compute_content_hash(jpeg))
        self.insert("thumbnails", row, make_thumbnail(decode_image(jpeg)))
        self.insert("features", row, 1, str(VECTOR) if self.database_url else np.array(VECTOR, "<f4").tobytes())
        self.insert("images", row, name if is_upload else f"p/{name}", row, *location, None, "digest")
        self.insert("changes", row, 1)
        self.insert("given", row, 1)
        if rejects_red:
            self.insert("feedback", compute_content_hash(jpeg), 1, False)

    def add_tombstone(self, name, jpeg, *, has_hash=True):
        (self.photos / name).write_bytes(jpeg)
        self.insert("tombstones", f"p/{name}", 1, compute_content_hash(jpeg) if has_hash else None)

    def migrate(self):
        self.connection.close()
        self.repository = ModelRepository.open(self.directory, database_url=self.database_url)
        return self.repository.library


@pytest.fixture
def old(tmp_path, database_url):
    builder = Format1Library(tmp_path, database_url)
    yield builder
    builder.repository.close()


def is_excluded(library, id, jpeg):
    return bool(library.sources.find_deleted_ids([ImageRecord(id, library.identify(jpeg), source=1)]))


def test_all_stored_data_survives_and_pgvector_becomes_unnecessary(old):
    old.add_image("a.jpg", make_photo(1), rejects_red=False)
    old.insert("feedback", compute_content_hash(make_photo(1)), 2, True)
    old.insert("written", b"/photos/a.jpg", note := json.dumps({"fingerprint": "abc"}))
    library = old.migrate()

    assert library.get_entry("p/a.jpg").labels == (Label("tag", "Fuchs", ("Tiere", "Fuchs")), RED)
    assert library.provenance.read_records() == {"abc:/photos/a.jpg": note}
    assert [source.labeled_count for source in library.sources.get_sources().values()] == [1]
    with library.database.connect() as connection:
        if old.database_url:
            connection.exec_driver_sql("DROP EXTENSION vector")
        inspector = inspect(connection)
        assert set(inspector.get_table_names()) == {*metadata.tables, "alembic_version"}
        for name, table in metadata.tables.items():
            assert [column["name"] for column in inspector.get_columns(name)] == table.c.keys()
            assert {index["name"] for index in inspector.get_indexes(name)} >= {index.name for index in table.indexes}
    assert library.find_features(compute_fingerprint(make_photo(1)), KEYS)["block"].tolist() == [VECTOR]


def test_feedback_holds_for_files_edited_before_or_after_the_migration(old):
    for seed, name in enumerate(["after", "before", "rotated", "replaced"]):
        old.add_image(name, make_photo(seed))
    (old.photos / "before").write_bytes(edit_metadata(make_photo(1)))
    (old.photos / "rotated").write_bytes(rotated := edit_metadata(make_photo(2), orientation=6))
    (old.photos / "replaced").write_bytes(make_photo(9))
    library = old.migrate()

    fingerprints = [library.identify(edit_metadata(make_photo(seed))) for seed in (0, 1, 2, 9)]
    assert [library.get_feedback(item.identity) for item in fingerprints] == [{RED: False}] * 3 + [{}]
    assert library.get_stored_fingerprints([*fingerprints, library.identify(rotated)], KEYS) == set(fingerprints[:2])


def test_upload_is_linked_by_its_file_or_by_its_thumbnail(old):
    old.add_image("same file", make_photo(1), is_upload=True)
    old.add_image("edited", make_photo(2), is_upload=True)
    library = old.migrate()

    fingerprint = library.identify(io.BytesIO(make_photo(1)))
    assert library.get_feedback(fingerprint.identity) == {RED: False}
    assert library.get_entry("same file").identity == compute_fingerprint(edit_metadata(make_photo(1))).identity
    file_hash = compute_content_hash(make_photo(1))
    assert library.resolve_identities([file_hash, "other"]) == [fingerprint.identity, "other"]
    assert library.get_rows_by_identity([file_hash]) == {file_hash: [1]}

    fingerprint = library.identify(edited := edit_metadata(make_photo(2)))
    encoding = EncodedImage(fingerprint, {}, make_thumbnail(decode_image(edited)))
    library.add_images([ImageRecord("again", fingerprint, (RED,))], [encoding])
    assert library.get_entry("again").rejected == ["red"]


def test_files_that_differ_only_in_metadata_become_one_photo(old):
    old.add_image("plain", make_photo(1), rejects_red=False)
    old.add_image("captioned", edit_metadata(make_photo(1)))
    old.add_image("other", make_photo(2), rejects_red=False)
    old.add_tombstone("deleted copy", edit_metadata(make_photo(2)))
    library = old.migrate()
    library.resolve_legacy_photos()

    assert get_tags(library) == {"p/plain": [], "p/captioned": [], "p/other": ["red"]}
    assert library.read_collection(KEYS).features["block"].shape == (2, 3)
    assert [is_excluded(library, id, make_photo(2)) for id in ("p/deleted copy", "p/other")] == [True, False]


def test_deletions_hold_and_follow_the_identity_where_it_can_be_known(old):
    for seed, name in enumerate(["unchanged", "renamed", "edited"]):
        old.add_tombstone(name, make_photo(seed))
    old.add_tombstone("copy", make_photo(3), has_hash=False)
    (old.photos / "renamed").rename(old.photos / "new name")
    (old.photos / "edited").write_bytes(edit_metadata(make_photo(2)))
    library = old.migrate()

    assert is_excluded(library, "p/elsewhere", edit_metadata(make_photo(0)))
    assert is_excluded(library, "p/new name", make_photo(1))
    assert is_excluded(library, "p/edited", edit_metadata(make_photo(2)))
    assert is_excluded(library, "p/copy", edit_metadata(make_photo(3)))
    assert not any(is_excluded(library, f"p/{name}", make_photo(9)) for name in ("unchanged", "renamed", "copy"))


def test_migrated_library_has_a_revision_that_format_1_refuses(tmp_path):
    with ModelRepository.open(shutil.copytree(SAMPLE, tmp_path / "model")) as repository:
        assert "0000.jpg" in get_ids(repository.library)
        with repository.library.database.connect() as connection:
            assert connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar() > "0001"
