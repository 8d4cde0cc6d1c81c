"""`tagloom sync` on local sources."""

import os
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from tagloom.errors import UsageError
from tagloom.ingestion.sync_state import read_sync_state
from tagloom.repository import ModelRepository
from tagloom.writing.policy import WriteOptions
from tagloom_training.commands.sync import parse_interval
from tagloom_training.pipeline.sync import SyncOptions, SyncPass
from tests.support.importing import import_source
from tests.support.uploads import get_ids, make_photo, run_command, save_photo

NO_REFIT = 1_000
WRITE = WriteOptions()


@pytest.fixture(autouse=True)
def _skip_settling(monkeypatch):
    monkeypatch.setattr("tagloom.connectors.files.source._SETTLE_SECONDS", 0)


@pytest.fixture
def repository(drawn_model, photos, tmp_path):
    """A trained model with two sources: its table of 120 images, and `photos`, which has no keywords."""
    with ModelRepository.open(shutil.copytree(drawn_model, tmp_path / "model")) as opened:
        import_source(opened.library, photos)
        yield opened


def run_pass(repository, **options):
    return SyncPass(repository, SyncOptions(**{"min_changes": NO_REFIT} | options)).run()


def read_sidecars(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.xmp")}


def test_one_new_photo_costs_one_encoding_and_an_idle_pass_none(repository, photos, decoded_images, monkeypatch):
    assert run_pass(repository).written_count == len(read_sidecars(photos)) == 0
    assert run_pass(repository, write=WRITE).written_count == len(read_sidecars(photos)) == 20
    monkeypatch.setattr("tagloom.annotation.tagger.Tagger.decode_image", None)
    save_photo(photos / "new.jpg", 30)
    state = run_pass(repository, write=WRITE)
    assert (state.encoded_count, state.written_count, decoded_images) == (1, 1, [photos / "new.jpg"])
    assert not any(repository.library.get_entry(path.name).labels for path in photos.glob("*.jpg"))

    run_pass(repository, write=WRITE)
    monkeypatch.setattr("tagloom_training.pipeline.sync.Tagger", None)
    state = run_pass(repository, write=WRITE)
    assert (state.state, state.version, state.written_count, len(decoded_images)) == ("ok", None, 0, 1)
    assert read_sync_state(repository) == state
    assert [source.image_count for source in state.sources] == [120, 21]


def test_feedback_is_written_without_a_refit(repository, photos):
    run_pass(repository, write=WRITE)
    run_pass(repository, write=WRITE)
    repository.library.add_feedback("3.jpg", ["favourite"], [])
    assert run_pass(repository, write=WRITE).written_count == 1
    assert [name for name, text in read_sidecars(photos).items() if b"favourite" in text] in (["3.jpg.xmp"], ["3.xmp"])


def test_refit_waits_for_enough_changes_and_respects_a_rollback(repository, photos, monkeypatch):
    first = repository.get_current_version()
    assert run_pass(repository, min_changes=None).version == repository.get_current_version() != first
    repository.rollback()
    repository.library.add_feedback("0.jpg", ["mine"], [])
    state = run_pass(repository, min_changes=None)
    assert (state.version, state.unfitted_count, repository.get_current_version()) == (None, 1, first)

    monkeypatch.setattr("tagloom_training.pipeline.sync._DAY_SECONDS", 0)
    assert run_pass(repository).version
    assert run_pass(repository).version is None


def test_file_that_is_being_copied_waits(repository, photos, monkeypatch):
    content = make_photo(30)
    (photos / "stalled.jpg").write_bytes(content[:900])
    (photos / "growing.jpg").write_bytes(make_photo(31))
    with monkeypatch.context() as patch:
        patch.setattr("time.sleep", lambda seconds: (photos / "growing.jpg").write_bytes(make_photo(32)))
        state = run_pass(repository, sources=[str(photos)], write=WRITE)
    assert (state.state, state.waiting_count, state.encoded_count, len(read_sidecars(photos))) == ("ok", 2, 0, 20)

    (photos / "stalled.jpg").write_bytes(content)
    state = run_pass(repository, write=WRITE)
    assert (state.waiting_count, state.encoded_count, len(read_sidecars(photos))) == (0, 2, 22)


@pytest.mark.parametrize("leave_mount_point", [False, True])
def test_missing_disk_is_reported_and_loses_nothing(repository, photos, tmp_path, leave_mount_point):
    ids = get_ids(repository.library)
    unmounted = photos.rename(tmp_path / "unmounted")
    if leave_mount_point:
        photos.mkdir()
    save_photo(tmp_path / "other" / "other.jpg", 30)
    import_source(repository.library, tmp_path / "other")
    save_photo(tmp_path / "other" / "new.jpg", 31)

    assert run_command("sync", "--model", repository.path, "--min-changes", NO_REFIT) == 1
    state = read_sync_state(repository)
    assert (state.state, state.failure_count, [source.ok for source in state.sources]) == (
        "failed",
        1,
        [True, False, True],
    )
    assert str(photos) in state.message
    assert get_ids(repository.library) == ids | {"other.jpg", "new.jpg"}

    unmounted.rename(photos)
    state = run_pass(repository)
    assert (state.state, state.encoded_count, state.last_success_at) == ("ok", 0, state.finished_at)


def test_overlapping_sources_reach_a_fixed_point(repository, photos, tmp_path):
    (table := tmp_path / "labels.csv").write_text("path,tags\nphotos/0.jpg,a\nphotos/1.jpg,b\n")
    import_source(repository.library, table)
    save_photo(photos / "new.jpg", 30)
    table.write_text(table.read_text() + "photos/new.jpg,c\n")
    assert [source.image_count for source in run_pass(repository).sources] == [120, 19, 2]
    revision = repository.library.get_revision()
    run_pass(repository)
    assert repository.library.get_changes(revision).changed.size == 0


def test_source_whose_path_is_not_utf_8(repository, tmp_path):
    save_photo((directory := tmp_path / os.fsdecode(b"caf\xe9")) / "a.jpg", 30)
    assert run_pass(repository, sources=[str(directory)]).encoded_count == 1
    save_photo(directory / "b.jpg", 31)
    state = run_pass(repository)
    assert (state.state, state.encoded_count) == ("ok", 1)


KILLING_SYNC = """
import os, signal, sys
from tagloom.cli import main
from tagloom.library.sources import SourceStore
from tagloom.library.provenance import ProvenanceStore
from tagloom.repository.version_store import LocalVersionStore
from tagloom.connectors.files import source

source._SETTLE_SECONDS = 0
owner, name = eval(sys.argv[1]), sys.argv[2]
method = getattr(owner, name)

def call_and_kill(self, *arguments, **options):
    method(self, *arguments, **options)
    if any(arguments[0].values()) if name == "save_records" else True:
        os.kill(os.getpid(), signal.SIGKILL)

setattr(owner, name, call_and_kill)
main(sys.argv[3:])
"""


def test_next_pass_finishes_the_work_of_killed_ones(repository, photos):
    first = repository.get_current_version()
    for seed in range(30, 40):
        save_photo(photos / f"{seed}.jpg", seed)
    (photos / "0.jpg").rename(photos / "renamed.jpg")
    repository.library.add_feedback("0.jpg", ["mine"], [])
    for method in ["SourceStore store_images", "LocalVersionStore publish", "ProvenanceStore save_records"]:
        arguments = [*method.split(), "sync", "--model", repository.path, "--write"]
        assert (
            subprocess.run([sys.executable, "-c", KILLING_SYNC, *arguments], check=False).returncode == -signal.SIGKILL
        )
        assert "interrupted" in read_sync_state(repository).message

    assert run_pass(repository, write=WRITE, min_changes=None).state == "ok"
    assert repository.version_store.read_history().versions[:-1] == (first,)
    assert len(read_sidecars(photos)) == 30
    run_pass(repository)
    tags = {path.name: repository.library.get_entry(path.name).tags for path in photos.glob("*.jpg")}
    assert {name: names for name, names in tags.items() if names} == {"renamed.jpg": ["mine"]}
    assert repository.library.count_images() == 150
    assert run_command("undo", photos, "--model", repository.path) == 0
    assert not read_sidecars(photos)


def test_every_retries_until_terminated(repository, photos, tmp_path):
    unmounted = photos.rename(tmp_path / "unmounted")
    command = [sys.executable, "-m", "tagloom", "sync", f"--model={repository.path}", "--every=1s", "--min-changes=999"]

    def wait_until(expected):
        while (state := read_sync_state(repository)).state != expected:
            assert process.poll() is None
            time.sleep(0.05)
        return state

    with subprocess.Popen(command) as process:
        try:
            assert wait_until("failed").next_pass_at
            unmounted.rename(photos)
            wait_until("ok")
        finally:
            process.terminate()
        process.wait(30)


@pytest.mark.parametrize("text", ["15", "0s", "-1m", "1w", "400d", ""])
def test_invalid_interval_is_refused(text):
    assert parse_interval("15m").total_seconds() == 900
    with pytest.raises(UsageError, match="--every"):
        parse_interval(text)


def test_write_options_need_write(repository):
    assert run_command("sync", "--model", repository.path, "--min-precision", "0.9") == 2


def test_deleted_label_is_taken_back_and_returns_when_the_edit_is_undone(repository, photos):
    for _ in range(2):
        run_pass(repository, write=WRITE)
    ground = (photos / "0.txt").read_text().split(",")[0]

    def count_sidecars():
        return sum(f">{ground}<".encode() in text for text in read_sidecars(photos).values())

    written_count = count_sidecars()
    edit = repository.library.delete_label(ground)
    run_pass(repository, write=WRITE)
    assert count_sidecars() == 0 < written_count
    repository.library.undo_edit(edit.id)
    run_pass(repository, write=WRITE)
    assert count_sidecars() == written_count


@pytest.mark.parametrize("names", [["other/inner", "other"], ["other", "other/inner"]])
def test_nested_sources_become_one(repository, tmp_path, names):
    save_photo(tmp_path / "other" / "b.jpg", 31)
    save_photo(tmp_path / "other" / "inner" / "a.jpg", 30)
    for _ in range(2):
        assert run_pass(repository, sources=[str(tmp_path / name) for name in names], write=WRITE).state == "ok"
    assert [source.image_count for source in repository.library.sources.get_sources().values()] == [120, 20, 2]
    assert len(list((tmp_path / "other").rglob("*.xmp"))) == 2


def test_failed_pass_is_retried_soon(repository, photos, tmp_path, monkeypatch):
    unmounted, delays = photos.rename(tmp_path / "unmounted"), []

    def record_delay(seconds):
        delays.append(seconds)
        if len(delays) == 3:
            unmounted.rename(photos)
        if len(delays) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr("tagloom_training.commands.sync.time", SimpleNamespace(sleep=record_delay, strftime=str))
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    run_command("sync", photos, "--model", repository.path, "--every=15m", "--min-changes", NO_REFIT)
    assert delays == [5, 10, 20, 900]
