"""`kill -9`, and a disk that fills. `python -m benchmarks.kills` runs a hundred kills."""

import resource
from contextlib import ExitStack, contextmanager

import pytest

from tagloom.errors import StorageError
from tagloom.repository.transfer import create_backup
from tests.support.crashes import CrashTrial
from tests.support.uploads import get_ids, train_into, upload_image


@contextmanager
def limit_file_size(size):
    """The kernel refuses to write beyond this offset in any file, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_sigkill_of_each_command_loses_nothing(tmp_path):
    trial = CrashTrial(tmp_path)
    for kill in (trial.kill_serving, trial.kill_training, trial.kill_writing, trial.kill_sync):
        assert any(kill() for _ in range(8)), "the process always exited before SIGKILL"
    assert trial.uploads or trial.deleted_ids


def test_full_disk_refuses_an_upload_and_keeps_earlier_ones(local_repository):
    library, added = local_repository.library, set()

    def upload_until_full():
        for seed in range(100):
            added.add(upload_image(library, str(seed), seed).id)

    with limit_file_size(600_000), pytest.raises(StorageError):
        upload_until_full()
    assert get_ids(library) == added != set()
    upload_image(library, "after", 0)
    local_repository.close()
    assert get_ids(local_repository.library) == added | {"after"}


def test_full_disk_during_training_keeps_the_current_version(local_repository, photos, tmp_path):
    version = train_into(local_repository, photos).model.version

    with ExitStack() as stack, pytest.raises((StorageError, OSError)):
        train_into(
            local_repository,
            progress=lambda stage, *_: stage == "Reading the library" and stack.enter_context(limit_file_size(4_000)),
        )
    with limit_file_size(100_000), pytest.raises((StorageError, OSError)):
        create_backup(local_repository, tmp_path / "backups" / "copy")

    assert list((tmp_path / "backups").iterdir()) == []
    assert (
        [path.name for path in (local_repository.path / "versions").iterdir()]
        == [local_repository.load_model().version]
        == [version]
    )
    assert local_repository.get_training_status().state == "failed"
    assert train_into(local_repository).model.version != version
