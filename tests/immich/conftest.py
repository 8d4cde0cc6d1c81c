"""These tests use a stand-in server, or the real one at IMMICH_TEST_URL with an administrator's IMMICH_TEST_API_KEY."""

import os
import shutil

import httpx
import pytest

from tagloom.connectors.immich.client import WRITE_PERMISSIONS
from tagloom.repository import ModelRepository
from tests.support.immich import ForwardingBackend, ImmichUser, StandInImmich, run_immich
from tests.support.uploads import make_photo, run_command

REAL_URL = os.environ.get("IMMICH_TEST_URL")


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.delenv("TAGLOOM_DATABASE_URL", raising=False)
    monkeypatch.setattr("tagloom.connectors.immich.client._RETRY_DELAYS_SECONDS", (0.01,))
    if REAL_URL:
        monkeypatch.setattr("tagloom.connectors.immich.client._PAGE_SIZE", 7)
        yield (real := ForwardingBackend(REAL_URL, os.environ["IMMICH_TEST_API_KEY"]))
        real.close()
    else:
        monkeypatch.setattr("tagloom.connectors.immich.target._POLL_INTERVAL_SECONDS", 0.02)
        yield StandInImmich()


@pytest.fixture
def stand_in(backend):
    """For states that the API cannot bring about."""
    if REAL_URL:
        pytest.skip("this test controls the stand-in's internal state")
    return backend


@pytest.fixture
def server(backend):
    with run_immich(backend) as running:
        yield running


@pytest.fixture
def user(backend, monkeypatch):
    """Has its own front end, without injected faults. tagloom gets a key with only the documented permissions."""
    with (
        run_immich(backend) as front_end,
        httpx.Client(
            base_url=f"{front_end.address}/api/", headers={"x-api-key": backend.admin_key}, trust_env=False, timeout=60
        ) as http,
    ):
        driver = ImmichUser(http, settle_seconds=1 if REAL_URL else 0)
        monkeypatch.setenv("IMMICH_API_KEY", driver.create_key(*WRITE_PERMISSIONS))
        yield driver


@pytest.fixture
def asset_ids(user):
    """Ten untagged photos: more than one page."""
    return user.upload_photos({f"{seed}.jpg": make_photo(seed) for seed in range(10)})


@pytest.fixture
def repository(drawn_model, tmp_path):
    """A model that was trained on a table, and knows nothing of the server."""
    with ModelRepository.open(shutil.copytree(drawn_model, tmp_path / "model")) as opened:
        yield opened


@pytest.fixture
def run(server, repository):
    """Run a command on the server and return its exit status."""
    return lambda command, *options: run_command(command, server.url, "--model", repository.path, *options)
