"""Two services on one PostgreSQL."""

import time

import pytest

from tagloom.errors import StorageError, UsageError
from tagloom.repository import ModelRepository
from tests.support.server import run_tagloom
from tests.support.uploads import make_photo, train_into


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_replicas_share_writes_and_versions_and_survive_a_database_restart(postgres, photos, tmp_path):
    env = {"TAGLOOM_DATABASE_URL": (url := postgres.reset_database())}
    with ModelRepository.open(tmp_path / "trainer", database_url=url) as trainer:
        train_into(trainer, photos)
        with run_tagloom(tmp_path / "one", env=env) as first, run_tagloom(tmp_path / "two", env=env) as second:
            one, two = first.client, second.client

            def get_nearest_id(client):
                return client.post("/similar", files={"file": make_photo(30)}).json()["results"][0]["id"]

            assert get_nearest_id(two) != "new"
            assert one.post("/images", files={"file": make_photo(30)}, data={"id": "new"}).status_code == 201
            assert two.get("/similar", params={"id": "new"}).json()["results"]
            assert "new" in {
                m["id"] for m in two.get("/similar", params={"id": "0.jpg", "top_k": 30}).json()["results"]
            }
            two.post("/feedback", json={"id": "new", "accept": ["seen"], "reject": []}).raise_for_status()
            assert one.get("/images/new").json()["tags"] == ["seen"]

            postgres.stop()
            try:
                assert [client.get("/images/new").status_code for client in (one, two)] == [503, 503]
            finally:
                postgres.start()
            assert two.get("/images/new").json()["tags"] == ["seen"]
            assert one.delete("/images/new").status_code == 204
            assert two.get("/images/new").status_code == 404
            assert get_nearest_id(two) != "new"

            version = train_into(trainer).model.version
            wait_until(
                lambda: (
                    {client.get("/model").raise_for_status().json()["version"] for client in (one, two)} == {version}
                )
            )


def test_invalid_database_url_error_omits_the_password(postgres, tmp_path):
    url = postgres.reset_database().replace("tagloom@", "tagloom:hunter2@")
    for invalid_url, error in [
        (url + "_absent", StorageError),
        (url.replace("postgresql", "mysql"), UsageError),
        ("hunter2", UsageError),
    ]:
        with pytest.raises(error) as raised:
            ModelRepository.open(tmp_path, database_url=invalid_url).library.count_images()
        assert "hunter2" not in str(raised.value)
