"""Which tags are tagloom's, after the user has renamed, deleted, merged or locked things in Immich."""

import shutil
import uuid

import pytest

from tagloom.repository import ModelRepository
from tests.support.importing import import_source
from tests.support.uploads import get_tags, make_photo, run_command

SKIES = {"day", "sunset", "night"}


def get_learned_tags(repository, server, asset_ids):
    import_source(repository.library, server.url)
    return {id: tags for id, tags in get_tags(repository.library).items() if id in asset_ids and tags}


def get_tag_values(user):
    return {tag["value"] for tag in user.request("GET", "tags")}


def merge_duplicates(backend, user, kept_id, trashed_id):
    group = {
        "duplicateId": user.get_asset(kept_id)["duplicateId"],
        "keepAssetIds": [kept_id],
        "trashAssetIds": [trashed_id],
    }
    user.request("POST", "duplicates/resolve", {"groups": [group]})
    backend.finish_jobs()


@pytest.mark.parametrize("command", [["write"], ["sync", "--write", "--min-changes", 999]])
def test_renamed_tag_is_followed(backend, server, user, asset_ids, repository, run, command):
    run("write")
    (sky,) = user.get_labels(asset_ids[0]) & SKIES
    tagged_ids = [id for id in asset_ids if sky in user.get_tags(id)]
    user.request("PUT", f"tags/{user.get_tag_id(sky)}", {"name": "Himmel"})
    backend.finish_jobs()
    (new_id,) = user.upload_photos({"new.jpg": make_photo(0) + b"\0"})
    assert run(*command) == 0
    assert sky not in get_tag_values(user)
    assert all("Himmel" in user.get_tags(id) for id in [*tagged_ids, new_id])
    assert get_learned_tags(repository, server, [*asset_ids, new_id]) == {}

    user.remove_tag(new_id, "Himmel")
    assert run(*command) == 0
    assert "Himmel" not in user.get_tags(new_id)
    assert run("undo") == 0
    assert not any(map(user.get_tags, [*asset_ids, new_id]))


def test_deleted_tag_stays_deleted_and_a_dry_run_predicts_the_reset(backend, server, user, asset_ids, run, capsys):
    run("write")
    (sky,) = user.get_labels(asset_ids[0]) & SKIES
    user.request("DELETE", f"tags/{user.get_tag_id(sky)}")
    backend.finish_jobs()
    user.upload_photos({"new.jpg": make_photo(0) + b"\0"})
    assert run("sync", "--write", "--min-changes", 999) == run("write") == 0
    assert sky not in get_tag_values(user)
    user.upload_photos({"newer.jpg": make_photo(0) + b"\0\0"})
    assert run("write") == 0
    assert f"you deleted these tags (--reset-removed creates them again): {sky}" in capsys.readouterr().err

    capsys.readouterr()
    assert run("write", "--reset-removed", "--dry-run") == 0
    planned = capsys.readouterr().out
    assert run("write", "--reset-removed") == 0
    assert capsys.readouterr().out == planned
    assert f"+{sky}" in planned
    assert sky in user.get_tags(asset_ids[0])


def test_deleted_companions_do_not_make_the_labels_the_users(backend, server, user, asset_ids, repository, run):
    run("write")
    user.request("DELETE", f"tags/{user.get_tag_id('tagloom')}")
    backend.finish_jobs()
    assert get_learned_tags(repository, server, asset_ids) == {}
    assert run("undo") == 0
    assert not any(map(user.get_tags, asset_ids))


def test_companions_prove_the_labels_to_another_model_directory(server, user, asset_ids, run, drawn_model, tmp_path):
    run("write")
    with ModelRepository.open(shutil.copytree(drawn_model, tmp_path / "other")) as other:
        assert run_command("undo", server.url, "--model", other.path, "--dry-run") == 0
        assert get_learned_tags(other, server, asset_ids) == {}
    assert run_command("undo", server.url, "--model", tmp_path / "other") == 0
    assert not any(map(user.get_tags, asset_ids))


@pytest.mark.parametrize("kept", [0, 1])
def test_merged_duplicates_keep_both_parties_tags_apart(backend, server, user, asset_ids, repository, run, kept):
    """Each copy has labels that the other lacks, and the user gave the first a label that tagloom gives the second."""
    pair = asset_ids[:2]
    import_source(repository.library, server.url)
    repository.library.add_feedback(pair[1], ["shared"], [])
    user.add_tags({pair[0]: ["shared"]})
    user.request("PUT", "assets", {"ids": pair, "duplicateId": str(uuid.uuid4())})
    run("write")
    assert all(user.get_labels(id) - user.get_labels(other) for id, other in (pair, pair[::-1]))
    merge_duplicates(backend, user, pair[kept], pair[1 - kept])

    assert get_learned_tags(repository, server, asset_ids) == {pair[kept]: ["shared"]}
    assert run("undo") == 0
    assert user.get_tags(pair[kept]) == {"shared"}


def test_undo_reports_a_locked_asset_and_retries_it(stand_in, user, asset_ids, run, capsys):
    run("write")
    stand_in.assets[asset_ids[0]].is_locked = True
    assert run("undo") == 1
    assert f"0.jpg ({asset_ids[0]}): it is locked" in capsys.readouterr().err
    stand_in.assets[asset_ids[0]].is_locked = False
    assert run("undo") == 0
    assert not any(map(user.get_tags, asset_ids))


def test_undo_does_not_report_an_asset_that_was_purged_from_the_trash(
    stand_in, server, user, asset_ids, repository, run
):
    import_source(repository.library, server.url)
    run("write")
    user.request("DELETE", "assets", {"ids": asset_ids[:1]})
    import_source(repository.library, server.url)
    del stand_in.assets[asset_ids[0]]
    assert run("undo") == 0


def test_server_before_version_4_loses_one_tag_at_a_time(stand_in, user, asset_ids, run, capsys):
    stand_in.version = {"major": 3, "minor": 2}
    assert run("write") == run("undo") == 0
    assert not any(map(user.get_tags, asset_ids))
    stand_in.version = {"major": 3, "minor": 1}
    assert run("write") == 1
    assert "needs 3.2 or later" in capsys.readouterr().err
