"""Model directories that are read-only, on a full disk, at a mount point, or owned by another user."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tagloom.repository import ModelRepository
from tagloom.repository.transfer import create_backup
from tests.support.uploads import get_ids, make_record, run_command, store_records, train_into

FORMAT_1_MODEL = Path(__file__).parents[1] / "formats" / "1" / "model"
OTHER_USER = 65534
# Evaluates each input line, and prints its value or its error as JSON.
EVALUATOR = """
import json, os, subprocess, sys
from pathlib import Path
from tagloom.errors import TagloomError
from tagloom.repository import ModelRepository
from tagloom.repository.transfer import create_backup
for line in sys.stdin:
    try:
        value = eval(line)
    except TagloomError as error:
        value = f"{type(error).__name__}: {error}"
    print(json.dumps(value, default=str), flush=True)
"""


@pytest.fixture
def start_mounted_process():
    """Start a Python process in a mount namespace of its own, and return a function that evaluates code in it."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("This system does not allow unprivileged mount namespaces.")

    @contextmanager
    def start_process(mount_command):
        command = ["unshare", "-rm", "sh", "-c", f'{mount_command} && exec "$0" -c "$1"', sys.executable, EVALUATOR]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

            def evaluate(expression):
                print(expression, file=process.stdin, flush=True)
                return json.loads(process.stdout.readline())

            yield evaluate

    return start_process


def prepare_directory(kind, drawn_model, path):
    if kind == "export":
        assert run_command("export", path, "--model", drawn_model) == 0
    elif kind == "format 1":
        shutil.copytree(FORMAT_1_MODEL, path)
    else:
        assert run_command("backup", path, "--model", drawn_model) == 0
    if kind == "without log files":
        for log_path in list(path.glob("library.sqlite-*")):
            log_path.unlink()
    return path


@pytest.mark.parametrize("kind", ["backup", "without log files", "format 1", "export"])
def test_read_only_mount_follows_a_writer(start_mounted_process, drawn_model, tmp_path, kind):
    directory = prepare_directory(kind, drawn_model, tmp_path / "model")
    (mount := tmp_path / "mount").mkdir()
    with start_mounted_process(f"mount --bind {directory} {mount} && mount -o remount,bind,ro {mount}") as evaluate:
        image_count = evaluate(f"(repository := ModelRepository.open('{mount}')).library.count_images()")
        assert (image_count > 0) == (kind != "export")
        assert evaluate("len(repository.load_model().labels)") > 0
        assert evaluate("repository.lease_version(repository.get_current_version()).__enter__()") is None
        assert evaluate("(repository.cache_directory / 'index').touch()") is None
        assert "is read-only" in evaluate("repository.library.write_setting('name', 1)")

        for batch in range(3):
            with ModelRepository.open(directory) as writer:
                store_records(writer.library, *(make_record(f"{batch}/{number}", "new") for number in range(300)))
                image_count += 300
                assert evaluate("len(repository.library.read_label_table().rows)") == image_count
            assert evaluate("repository.library.count_images()") == image_count


@pytest.mark.parametrize("kind", ["backup", "without log files", "format 1", "export"])
def test_full_disk_allows_reads_and_recovers(start_mounted_process, drawn_model, tmp_path, kind):
    source = prepare_directory(kind, drawn_model, tmp_path / "source")
    (disk := tmp_path / "disk").mkdir()
    fill_disk = f"(cat /dev/zero > {disk}/filler 2> /dev/null; true)"
    with start_mounted_process(
        f"mount -t tmpfs -o size=32m x {disk} && cp -r {source} {disk}/m && {fill_disk}"
    ) as evaluate:
        image_count = evaluate(f"(repository := ModelRepository.open('{disk}/m')).library.count_images()")
        assert (image_count > 0) == (kind != "export")
        assert evaluate("len(repository.load_model().labels)") > 0
        assert evaluate("(repository.cache_directory / 'index').write_text('data')") == 4
        assert evaluate(f"create_backup(repository, Path('{tmp_path}/copy'))") is None
        assert "full" in evaluate("repository.library.write_setting('name', 1)")

        evaluate(f"os.unlink('{disk}/filler')")
        assert evaluate("repository.library.write_setting('name', 1)") is None
        assert evaluate(f"ModelRepository.open('{disk}/m').library.read_setting('name')") == 1
    with ModelRepository.open(tmp_path / "copy") as copy:
        assert copy.library.count_images() == image_count


def test_backup_into_an_empty_mount_point(start_mounted_process, drawn_model, tmp_path):
    (mount := tmp_path / "mount").mkdir()
    with start_mounted_process(f"mount -t tmpfs x {mount} && mkdir {mount}/lost+found") as evaluate:
        backup = f"create_backup(ModelRepository.open('{drawn_model}'), Path('{mount}'))"
        assert evaluate(backup) is None
        assert evaluate(f"(copy := ModelRepository.open('{mount}')).library.count_images()") == 120
        assert evaluate("len(copy.load_model().labels)") > 0
        assert "not an empty directory" in evaluate(backup)


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can create files for another user.")
def test_root_leaves_every_file_with_the_directory_owner(local_repository, photos, tmp_path):
    os.chown(local_repository.path, OTHER_USER, OTHER_USER)
    for _ in range(2):
        train_into(local_repository, photos)
    assert run_command("rollback", "--model", local_repository.path) == 0
    create_backup(local_repository, tmp_path / "copy")
    assert local_repository.cache_directory.exists()
    assert len(get_ids(local_repository.library)) == 20
    paths = [tmp_path / "copy", *(tmp_path / "copy").rglob("*"), *local_repository.path.rglob("*")]
    assert [path for path in paths if (path.stat().st_uid, path.stat().st_gid) != (OTHER_USER, OTHER_USER)] == []
