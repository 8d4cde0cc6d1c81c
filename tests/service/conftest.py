import shutil

import pytest

from tests.support.http import API_KEY, READ_ONLY_KEY, make_jpeg
from tests.support.server import run_tagloom


@pytest.fixture(scope="session")
def copy_model(drawn_model, tmp_path_factory):
    return lambda: shutil.copytree(drawn_model, tmp_path_factory.mktemp("service") / "model")


@pytest.fixture(scope="session")
def model_directory(copy_model):
    return copy_model()


@pytest.fixture(scope="session")
def server(model_directory):
    """No key, and the default limits."""
    with run_tagloom(model_directory) as running:
        yield running
        assert "unexpected error" not in running.read_log()


@pytest.fixture(scope="session")
def client(server):
    return server.client


@pytest.fixture(scope="session")
def strict_server(copy_model):
    """Both keys, CORS origins, and limits that are easy to reach."""
    env = {
        "TAGLOOM_API_KEY": API_KEY,
        "TAGLOOM_READ_ONLY_API_KEY": READ_ONLY_KEY,
        "TAGLOOM_CORS_ORIGINS": "https://Shop.example:443/, http://localhost:3000",
        "TAGLOOM_THREADS": "1",
        "TAGLOOM_QUEUE_SIZE": "2",
        "TAGLOOM_SPOOL_MEGABYTES": "8",
        "TAGLOOM_UPLOAD_TIMEOUT_SECONDS": "3",
    }
    with run_tagloom(copy_model(), env=env) as running:
        running.client.headers["Authorization"] = f"Bearer {API_KEY}"
        yield running
        assert "unexpected error" not in running.read_log()


@pytest.fixture(scope="session")
def photo():
    return make_jpeg(7_000_001)
