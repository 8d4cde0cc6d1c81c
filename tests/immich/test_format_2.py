"""A library that format 2 wrote through Immich, with the server's state at that time. It is never regenerated.

The user tagged 14 of 20 uploads, `write` tagged the others, and the user removed one of those tags.
"""

import json
import shutil
from datetime import datetime
from pathlib import Path

import pytest

from tagloom.repository import ModelRepository
from tests.support.uploads import run_command

SAMPLE = Path(__file__).parents[1] / "formats" / "2-immich"
SERVER_STATE = json.loads((SAMPLE / "server.json").read_text())


@pytest.fixture
def model(stand_in, user, tmp_path):
    stand_in.user_id, stand_in.tags = SERVER_STATE["user_id"], dict(SERVER_STATE["tags"])
    for stored in SERVER_STATE["assets"]:
        (id,) = user.upload_photos({stored["name"]: (SAMPLE / "photos" / stored["name"]).read_bytes()})
        asset = stand_in.assets[stored["id"]] = stand_in.assets.pop(id)
        asset.id, asset.updated_at = stored["id"], datetime.fromisoformat(stored["updated_at"])
        asset.tag_ids = asset.sidecar_tag_ids = list(map(user.get_tag_id, stored["tags"]))
    return shutil.copytree(SAMPLE / "model", tmp_path / "model")


def test_training_learns_only_the_users_tags_and_downloads_nothing(server, model):
    assert run_command("train", server.url, "--out", model, "--force", "--prune") == 0
    assert not [request for request in server.requests if "thumbnail" in request.path]
    with ModelRepository.open(model) as repository:
        entries = [repository.library.get_entry(stored["id"]) for stored in SERVER_STATE["assets"]]
    assert entries.pop().tags == ["coast"], "accepted by feedback"
    assert [(sorted(entry.tags), entry.rejected) for entry in entries] == [
        (stored["user_tags"], stored["rejected"]) for stored in SERVER_STATE["assets"][:-1]
    ]


@pytest.mark.parametrize("write_first", [False, True])
def test_undo_leaves_exactly_the_users_tags(server, user, model, write_first):
    if write_first:
        assert run_command("write", server.url, "--model", model, "--min-precision", "0") == 0
        assert not [stored for stored in SERVER_STATE["assets"] if user.get_tags(stored["id"]) & {*stored["rejected"]}]
    assert run_command("undo", server.url, "--model", model) == 0
    assert [sorted(user.get_tags(stored["id"])) for stored in SERVER_STATE["assets"]] == [
        stored["user_tags"] for stored in SERVER_STATE["assets"]
    ]
