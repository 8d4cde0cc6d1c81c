"""The compose file, as Compose 2.40 and the latest release read it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tagloom.settings import ServiceSettings

ROOT = Path(__file__).parents[2]


@pytest.fixture(params=["compose", "compose-2.40"])
def render_services(request, require):
    program = shutil.which("docker-compose", path=ROOT / ".tools" / request.param / "bin")
    require(program, f".tools/{request.param} is not installed: see .ci/run")

    def render(**variables):
        command = [program, "--file", ROOT / "docker-compose.yml", "--env-file", os.devnull, "config", "--format=json"]
        return json.loads(subprocess.check_output(command, env=variables))["services"]

    return render


def get_photo_volume(service):
    return next(volume for volume in service["volumes"] if volume["target"] == "/photos")


def test_the_default_is_one_unprivileged_service_on_loopback(render_services, monkeypatch):
    (service,) = render_services().values()
    assert [port["host_ip"] for port in service["ports"]] == ["127.0.0.1"]
    assert service["user"] == "1000:1000"
    for name, value in service["environment"].items():
        monkeypatch.setenv(name, value or "")
    settings = ServiceSettings()
    assert (settings.api_key, settings.database_url) == (None, None)
    assert (settings.allow_unauthenticated, settings.allowed_hosts) == (True, ("tagloom",))


def test_a_published_service_refuses_to_start_without_a_key(render_services, tmp_path):
    variables = render_services(TAGLOOM_PUBLISH="0.0.0.0")["tagloom"]["environment"]
    environment = os.environ | {name: value or "" for name, value in variables.items()}
    environment |= {"TAGLOOM_HOST": "0.0.0.0", "TAGLOOM_PORT": "0", "XDG_DATA_HOME": str(tmp_path)}
    command = [sys.executable, "-m", "tagloom", "serve"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2
    assert "TAGLOOM_API_KEY" in result.stderr


def test_a_published_service_receives_its_key(render_services):
    service = render_services(TAGLOOM_PUBLISH="0.0.0.0", TAGLOOM_API_KEY="k")["tagloom"]
    assert (service["ports"][0]["host_ip"], service["environment"]["TAGLOOM_API_KEY"]) == ("0.0.0.0", "k")


def test_photos_are_read_only_by_default(render_services):
    volume = get_photo_volume(render_services(TAGLOOM_PHOTOS="/my photos")["tagloom"])
    assert (volume["source"], volume["read_only"]) == ("/my photos", True)
    volume = get_photo_volume(render_services(TAGLOOM_PHOTOS="/my photos", TAGLOOM_PHOTOS_MODE="rw")["tagloom"])
    assert not volume.get("read_only")


def test_the_postgres_profile_connects_the_service_and_publishes_no_database(render_services):
    services = render_services(COMPOSE_PROFILES="postgres", TAGLOOM_POSTGRES_PASSWORD="p@ss/word")
    assert services["tagloom"]["environment"]["TAGLOOM_DATABASE_URL"] == "postgresql://tagloom@postgres/tagloom"
    assert services["tagloom"]["environment"]["PGPASSWORD"] == services["postgres"]["environment"]["POSTGRES_PASSWORD"]
    assert "ports" not in services["postgres"]


def test_the_sync_profile_shares_the_volumes_and_writes_only_on_request(render_services):
    services = render_services(COMPOSE_PROFILES="sync")
    assert services["sync"]["command"] == ["sync", "--every", "15m"]
    assert services["sync"]["volumes"] == services["tagloom"]["volumes"]
    assert not services["sync"].get("ports")
    services = render_services(COMPOSE_PROFILES="sync", TAGLOOM_SYNC_OPTIONS="--every 1h --write")
    assert services["sync"]["command"] == ["sync", "--every", "1h", "--write"]
