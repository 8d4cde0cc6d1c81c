import hashlib
import io
import os
import stat
from pathlib import Path

import pytest

from tagloom import atomic_io
from tagloom.atomic_io import compute_checksum, read_replaceable, stage_file, write_atomically

NOBODY = 65534


def test_replacement_keeps_mode_and_updates_modification_time(tmp_path):
    (path := tmp_path / "file.xmp").write_text("old")
    path.chmod(0o664)
    os.utime(path, (0, 0))
    write_atomically(path, "new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", 0o664)
    assert path.stat().st_mtime > 0
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can change a file's owner.")
def test_root_keeps_file_owner_and_inherits_directory_owner(tmp_path):
    (existing := tmp_path / "existing").write_text("old")
    os.chown(existing, 1234, 1235)
    os.chown(tmp_path, NOBODY, NOBODY)
    write_atomically(existing, b"new")
    write_atomically(created := tmp_path / "created", b"new")
    assert (existing.stat().st_uid, existing.stat().st_gid) == (1234, 1235)
    assert (created.stat().st_uid, stat.S_IMODE(created.stat().st_mode)) == (NOBODY, 0o600)


def test_exception_leaves_destination_unchanged(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(ZeroDivisionError), stage_file(path) as staging_path:
        staging_path.write_text("partial") / 0
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(("follow_symlinks", "expected"), [(True, "new"), (False, "old")])
def test_symbolic_link_is_followed_on_request(tmp_path, follow_symlinks, expected):
    (target := tmp_path / "target").write_text("old")
    (link := tmp_path / "link").symlink_to(target)
    write_atomically(link, "new", follow_symlinks=follow_symlinks)
    assert (link.read_text(), target.read_text()) == ("new", expected)


def test_windows_sharing_violations_are_retried(tmp_path, monkeypatch):
    def fail_twice(method):
        errors = [PermissionError(13, "sharing violation")] * 2

        def call_method(*arguments):
            if errors:
                raise errors.pop()
            return method(*arguments)

        return call_method

    monkeypatch.setattr(atomic_io, "_IS_WINDOWS", True)
    monkeypatch.setattr(Path, "replace", fail_twice(Path.replace))
    monkeypatch.setattr(Path, "read_bytes", fail_twice(Path.read_bytes))
    write_atomically(tmp_path / "current.json", "{}")
    assert read_replaceable(tmp_path / "current.json") == b"{}"


def test_checksum_is_equal_for_bytes_stream_and_path(tmp_path):
    (path := tmp_path / "file").write_bytes(data := bytes(range(256)) * 5_000)
    (stream := io.BytesIO(data)).seek(7)
    assert {compute_checksum(source) for source in (data, stream, path)} == {hashlib.sha256(data).hexdigest()}
    assert stream.tell() == 0
