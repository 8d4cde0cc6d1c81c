import pytest

from tagloom.repository import ModelRepository
from tests.support.postgres import INSTALL_COMMAND, find_programs, run_postgres
from tests.support.uploads import save_photo


@pytest.fixture(scope="session")
def postgres(require):
    require(programs := find_programs(), f"PostgreSQL is absent: {INSTALL_COMMAND}")
    with run_postgres(programs) as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request):
    """A test that uses this fixture is a contract test for both databases."""
    return request.getfixturevalue("postgres").reset_database() if request.param == "postgres" else ""


@pytest.fixture
def repository(tmp_path, database_url):
    with ModelRepository.open(tmp_path / "model", database_url=database_url, create=True) as opened:
        yield opened


@pytest.fixture
def library(repository):
    return repository.library


@pytest.fixture
def local_repository(tmp_path):
    with ModelRepository.open(tmp_path / "model", create=True) as opened:
        yield opened


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch, tmp_path):
    monkeypatch.delenv("TAGLOOM_DATABASE_URL", raising=False)
    monkeypatch.delenv("TAGLOOM_MODEL", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data-home"))


@pytest.fixture
def photos(tmp_path):
    """A directory of 20 drawn photos, each with its tags in a text file."""
    directory = tmp_path / "photos"
    for seed in range(20):
        save_photo(directory / f"{seed}.jpg", seed)
    return directory
