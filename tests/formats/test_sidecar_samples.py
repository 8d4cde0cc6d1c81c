"""Sidecars and write records of earlier formats still train and undo correctly.

Commit 27e300f wrote `2-sidecars` in `/tmp/sample`. Each photo's name says how it was written or edited afterwards.
"""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tagloom.atomic_io import compute_checksum
from tagloom.connectors.files.format_1 import compute_sample_checksum
from tagloom.connectors.files.keywords import PhotoKeywords
from tagloom.connectors.files.provenance import ProvenanceIndex
from tagloom.images import find_photos
from tagloom.repository import ModelRepository
from tests.sidecars.album import read_tree, run_command, undo_directory
from tests.sidecars.photo_tools import Metadata, read_view

SAMPLE = Path(__file__).parent / "1-sidecars"
KEYWORDS = json.loads((SAMPLE / "keywords.json").read_text(encoding="utf-8"))


def read_keywords(root):
    with ModelRepository.open(root / "model") as repository:
        index = ProvenanceIndex(repository.library.provenance.read_records())
        photos = {photo.path.name: PhotoKeywords.read(photo, index) for photo in find_photos(root / "photos")}
        index.save(repository.library.provenance)
    return {
        "user": {name: sorted(item[-1] for item in photo.get_user_keywords()) for name, photo in photos.items()},
        "removed": {
            name: [item[-1] for item in photo.get_removed_keywords()]
            for name, photo in photos.items()
            if photo.get_removed_keywords()
        },
    }


@pytest.mark.parametrize("state", ["moved", "in place", "in place without markers"])
def test_training_learns_only_the_users_keywords_and_undo_removes_the_rest(tmp_path, state):
    root = shutil.copytree(SAMPLE, tmp_path / "sample")
    with closing(sqlite3.connect(root / "model/library.sqlite")) as connection, connection:
        for path, note in connection.execute("SELECT path, note FROM written").fetchall():
            image = root / "photos" / Path(path.decode()).name
            assert compute_sample_checksum(image) == json.loads(note)["fingerprint"]
            new_path = tmp_path / "old" / image.name if state == "moved" else image
            connection.execute("UPDATE written SET path = ? WHERE path = ?", [bytes(new_path), path])
    for sidecar in (root / "photos").glob("*.xmp"):
        pattern = rb"(?s)<tagloom:(\w+)>.*?</tagloom:\1>" if "markers" in state else rb"/tmp/sample/model"
        sidecar.write_bytes(re.sub(pattern, b"", sidecar.read_bytes()))
    expected = KEYWORDS | {"user": {name: sorted(names) for name, names in KEYWORDS["user"].items()}}

    assert read_keywords(root) == expected
    results = undo_directory(root / "photos", root / "model")
    assert [(result.error, result.notes) for result in results] == [(None, [])] * 24
    assert [path.name for path in (root / "photos").glob("*.xmp")] == ["0020.jpg.xmp"]
    assert re.findall("<rdf:li>(.*?)<", (root / "photos/0020.jpg.xmp").read_text(encoding="utf-8")) == ["Anna"]
    assert read_keywords(root) == expected


@pytest.mark.parametrize("is_moved", [False, True])
def test_a_collection_of_format_2_trains_and_is_undone(tmp_path, is_moved, require):
    require(shutil.which("exiftool"), "ExifTool is not installed")
    root = shutil.copytree(SAMPLE.with_name("2-sidecars"), tmp_path / "sample", copy_function=shutil.copyfile)
    photos, model = root / "photos", root / "model"
    expected = json.loads((root / "keywords.json").read_text(encoding="utf-8"))
    with closing(sqlite3.connect(model / "library.sqlite")) as connection, connection:
        for key, text in connection.execute("SELECT key, record FROM provenance WHERE target = 'files'").fetchall():
            path = (tmp_path / "old" if is_moved else photos) / Path(json.loads(text)["path"]).name
            new_key = key[:65] + compute_checksum(bytes(path))[:32].encode()
            new_text = json.dumps(json.loads(text) | {"path": str(path), "written_at": 0})
            connection.execute("UPDATE provenance SET key = ?, record = ? WHERE key = ?", [new_key, new_text, key])
    for sidecar in photos.glob("*.xmp"):
        sidecar.write_bytes(sidecar.read_bytes().replace(b"/tmp/sample/model", bytes(model)))

    def check_training():
        assert run_command("train", photos, "--out", model, "--force") == 0
        with ModelRepository.open(model) as repository:
            entries = {Path(entry.id).name: entry for entry in repository.library.get_page(limit=100).entries}
        assert {name: sorted(entry.tags) for name, entry in entries.items()} == {
            name: sorted(tags) for name, tags in expected["user"].items()
        }
        assert {name: list(entry.rejected) for name, entry in entries.items() if entry.rejected} == expected["removed"]

    check_training()
    assert run_command("undo", photos, "--model", model) == 0
    # After a move, nothing ties the sidecar without a marker to its record, so its labels stay as uncertain ones.
    for name in expected["user"].keys() - ({"unmarked.jpg"} if is_moved else set()):
        for tool in ("darktable", "digikam", "immich"):
            shown = {keyword.rpartition("|")[2] for keyword in read_view(photos / name, tool)[0]}
            assert shown == set(expected["user"][name]), (name, tool)
    assert not any(Metadata(photos / name).has_marker() for name in read_tree(photos))
    assert read_view(photos / "own.jpg", "darktable")[1] == {"xmp:Rating": "4"}
    check_training()
