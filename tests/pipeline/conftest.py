import os

import pytest

from tagloom.repository import ModelRepository
from tests.support import object_store
from tests.support.postgres import INSTALL_COMMAND, find_programs, run_postgres
from tests.support.uploads import save_photo


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch, tmp_path):
    monkeypatch.delenv("TAGLOOM_DATABASE_URL", raising=False)
    monkeypatch.delenv("TAGLOOM_MODEL", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data-home"))


@pytest.fixture(scope="session")
def postgres(require):
    require(programs := find_programs(), f"PostgreSQL is absent: {INSTALL_COMMAND}")
    with run_postgres(programs) as server:
        yield server


@pytest.fixture
def repository(request, tmp_path):
    """Uses SQLite, unless a test parametrizes it indirectly with `postgres`."""
    use_postgres = getattr(request, "param", "sqlite") == "postgres"
    database_url = request.getfixturevalue("postgres").reset_database() if use_postgres else ""
    with ModelRepository.open(tmp_path / "model", database_url=database_url, create=True) as opened:
        yield opened


@pytest.fixture
def library(repository):
    return repository.library


@pytest.fixture
def photos(tmp_path):
    """A directory of the drawn photos 0.jpg to 19.jpg, each with its tags in a text file."""
    (directory := tmp_path / "photos").mkdir()
    for seed in range(20):
        save_photo(directory / f"{seed}.jpg", seed)
    return directory


@pytest.fixture
def decoded_images(monkeypatch):
    """The list of the images that ingestion has decoded."""
    from tagloom.ingestion import encoding

    images, decode_image = [], encoding.decode_image
    monkeypatch.setattr(
        encoding, "decode_image", lambda image, **options: images.append(image) or decode_image(image, **options)
    )
    return images


@pytest.fixture
def bucket(require, tmp_path, monkeypatch):
    """The directory that a real S3 server serves as `s3://album`."""
    require(object_store.PROGRAM.exists(), f"rclone is absent: {object_store.INSTALL_COMMAND}")
    (directory := tmp_path / "buckets" / "album").mkdir(parents=True)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    with object_store.run_object_store(directory.parent) as environment:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        yield directory
