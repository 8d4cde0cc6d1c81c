"""Immich as a target: `write`, `undo` and `sync --write`."""

import os
import re

import pytest

from tagloom.ingestion.sync_state import read_sync_state
from tagloom.repository import ModelRepository
from tagloom_training.demo import draw_picture
from tests.support.importing import import_source
from tests.support.uploads import make_photo, run_command


def get_all_tags(user, asset_ids):
    return {id: user.get_labels(id) for id in asset_ids}


def get_expected_tags(seed):
    _, tags, concepts = draw_picture(1_000_000 + seed)
    return {*tags, *concepts}


def get_changing_requests(server):
    return [request for request in server.requests if request.method in {"PUT", "DELETE"}]


def test_train_write_remove_sync_undo(server, user, tmp_path):
    ids = user.upload_photos({f"{seed}.jpg": make_photo(seed) for seed in range(60)})
    user.add_tags({id: sorted(get_expected_tags(seed)) for seed, id in enumerate(ids[:40])})
    user.update_asset(ids[-1], rating=4, description="Mine")
    before, model = get_all_tags(user, ids), tmp_path / "model"

    assert run_command("train", server.url, "--out", model, "--features", "color,edge") == 0
    assert run_command("write", server.url, "--model", model, "--min-precision", "0.5") == 0
    written = get_all_tags(user, ids)
    assert all(before[id] <= written[id] for id in ids)
    added = [(seed, tag) for seed, id in enumerate(ids) for tag in written[id] - before[id]]
    assert sum(tag in get_expected_tags(seed) for seed, tag in added) >= max(20, 0.8 * len(added))

    seed, removed_tag = added[-1]
    user.remove_tag(ids[seed], removed_tag)
    assert run_command("sync", "--model", model, "--write", "--min-precision", "0.5") == 0
    assert removed_tag not in user.get_tags(ids[seed])
    with ModelRepository.open(model) as repository:
        assert repository.library.get_entry(ids[seed]).rejected == [removed_tag]
        assert {id: set(repository.library.get_entry(id).tags) for id in ids} == before
        assert read_sync_state(repository).version is None

    server.requests.clear()
    assert run_command("sync", "--model", model, "--write", "--min-precision", "0.5") == 0
    assert not [request for request in server.requests if "thumbnail" in request.path] + get_changing_requests(server)

    assert run_command("undo", server.url, "--model", model) == 0
    assert get_all_tags(user, ids) == before
    exif = user.get_asset(ids[-1])["exifInfo"]
    assert (exif["rating"], exif["description"]) == (4, "Mine")
    key = os.environ["IMMICH_API_KEY"].encode()
    assert not [path for path in model.rglob("*") if path.is_file() and key in path.read_bytes()]


def test_dry_run_changes_nothing_and_existing_spelling_is_reused(server, user, asset_ids, run, capsys):
    sky = next(iter(get_expected_tags(0) & {"day", "sunset", "night"}))
    user.add_tags({asset_ids[9]: [sky.upper()]})
    assert run("write", "--dry-run") == 0
    assert f"+{sky.upper()}" in capsys.readouterr().out
    assert not get_changing_requests(server)

    assert run("write") == 0
    assert sky.upper() in user.get_tags(asset_ids[0])
    assert run("undo") == 0
    assert get_all_tags(user, asset_ids) == {id: set() for id in asset_ids} | {asset_ids[9]: {sky.upper()}}


def test_removed_tag_is_withheld_until_reset_and_is_the_users_if_added_again(
    server, user, asset_ids, repository, run, capsys
):
    run("write")
    (first_id, first_tag), (second_id, second_tag) = ((id, min(user.get_labels(id))) for id in asset_ids[:2])
    user.remove_tag(first_id, first_tag)
    user.remove_tag(second_id, second_tag)
    assert run("write") == 0
    assert re.search(rf"  {first_tag}: .*0\.jpg", capsys.readouterr().err)

    user.add_tags({second_id: [second_tag]})
    import_source(repository.library, server.url)
    assert repository.library.get_entry(first_id).rejected == [first_tag]
    assert repository.library.get_entry(second_id).tags == [second_tag]

    assert run("write", "--reset-removed") == 0
    assert first_tag in user.get_tags(first_id)
    run("undo")
    assert (user.get_tags(first_id), user.get_tags(second_id)) == (set(), {second_tag})


def test_feedback_removes_a_written_tag(server, user, asset_ids, repository, run):
    import_source(repository.library, server.url)
    run("write")
    (ground,) = user.get_tags(asset_ids[0]) & {"sea", "grass", "sand", "snow"}
    repository.library.add_feedback(asset_ids[0], ["Places|AC/DC"], [ground])
    assert run("write") == 0
    assert user.get_tags(asset_ids[0]) & {ground, "Places/AC|DC"} == {"Places/AC|DC"}

    repository.library.rename_label("Places|AC/DC", "band")
    assert run("write") == 0
    assert user.get_tags(asset_ids[0]) & {"band", "Places/AC|DC"} == {"band"}


def test_server_does_not_teach_the_labels_of_sidecars(server, user, asset_ids, repository, tmp_path):
    (tmp_path / "0.jpg").write_bytes(make_photo(0))
    assert run_command("write", tmp_path / "0.jpg", "--model", repository.path) == 0
    (ground,) = get_expected_tags(0) & {"sea", "grass", "sand", "snow"}
    user.add_tags({asset_ids[0]: [ground, "mine"], asset_ids[1]: [ground]})
    import_source(repository.library, server.url)
    assert [repository.library.get_entry(id).tags for id in asset_ids[:2]] == [["mine"], [ground]]


@pytest.mark.parametrize("command", ["write", "undo"])
def test_outage_after_a_change_is_never_taken_for_a_removal(server, user, asset_ids, repository, run, command):
    if command == "undo":
        run("write")
    server.requests.clear()

    def drop_connection(request):
        if sum(request.path.endswith("/assets") for request in get_changing_requests(server)) > 2:
            raise ConnectionError

    server.intercept = drop_connection
    assert run(command) == 1
    server.intercept = lambda request: None
    import_source(repository.library, server.url)
    assert not any(entry.labels or entry.rejected for entry in map(repository.library.get_entry, asset_ids))

    assert run(command) == 0
    assert all(bool(tags) == (command == "write") for tags in get_all_tags(user, asset_ids).values())
    assert run("undo") == 0
    assert not any(get_all_tags(user, asset_ids).values())


def test_missing_write_permission_is_named_first(server, user, run, monkeypatch, capsys):
    monkeypatch.setenv("IMMICH_API_KEY", user.create_key("asset.read", "asset.view", "tag.read", "user.read"))
    for command in (["write"], ["sync", "--write"]):
        assert run(*command) == 1
        assert "lacks these permissions: tag.asset, tag.create" in capsys.readouterr().err
    assert {request.path for request in server.requests} == {"api-keys/me"}


def test_lost_tags_are_written_again(stand_in, user, asset_ids, run):
    stand_in.changes_to_lose = 4
    assert run("write") == 0
    assert stand_in.changes_to_lose == 0
    assert all(get_all_tags(user, asset_ids).values())


def test_busy_job_queue_is_reported_and_confirmed_later(stand_in, user, asset_ids, run, monkeypatch, capsys):
    stand_in.is_queue_paused = True
    with monkeypatch.context() as patch:
        patch.setattr("tagloom.connectors.immich.target._JOB_TIMEOUT_SECONDS", 0.1)
        assert run("write") == 0
    assert "has not yet saved the change" in capsys.readouterr().err
    stand_in.is_queue_paused = False
    assert run("undo") == 0
    assert not any(get_all_tags(user, asset_ids).values())
