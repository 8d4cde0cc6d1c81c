import shutil

import pytest

from tests.support.http import API_KEY, make_jpeg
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
    """A key, and limits that are easy to reach."""
    env = {
        "TAGLOOM_API_KEY": API_KEY,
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
