"""Sidecars and write records of format 1 still train and undo correctly."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tagloom.images import find_photos
from tagloom.metadata.photo_keywords import PhotoKeywords
from tagloom.metadata.provenance import ProvenanceIndex, compute_legacy_checksum
from tagloom.repository import ModelRepository
from tagloom.sidecars.runs import undo_photos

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
            assert compute_legacy_checksum(image) == json.loads(note)["fingerprint"]
            new_path = tmp_path / "old" / image.name if state == "moved" else image
            connection.execute("UPDATE written SET path = ? WHERE path = ?", [bytes(new_path), path])
    for sidecar in (root / "photos").glob("*.xmp"):
        pattern = rb"(?s)<tagloom:(\w+)>.*?</tagloom:\1>" if "markers" in state else rb"/tmp/sample/model"
        sidecar.write_bytes(re.sub(pattern, b"", sidecar.read_bytes()))
    expected = KEYWORDS | {"user": {name: sorted(names) for name, names in KEYWORDS["user"].items()}}

    assert read_keywords(root) == expected
    results = list(undo_photos(find_photos(root / "photos"), root / "model"))
    assert [(result.error, result.notes) for result in results] == [(None, [])] * 24
    assert [path.name for path in (root / "photos").glob("*.xmp")] == ["0020.jpg.xmp"]
    assert re.findall("<rdf:li>(.*?)<", (root / "photos/0020.jpg.xmp").read_text(encoding="utf-8")) == ["Anna"]
    assert read_keywords(root) == expected
