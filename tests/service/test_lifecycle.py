import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from tagloom.cli import main
from tagloom.repository import ModelRepository
from tests.support.http import begin_upload, get_detail, get_metric, wait_until
from tests.support.server import run_tagloom

FAST_RELOAD = {"TAGLOOM_RELOAD_SECONDS": "0.05"}


def wait_for_training(client):
    return wait_until(lambda: (status := client.get("/train").json())["state"] != "running" and status)


def get_weights_path(path, version):
    with ModelRepository.open(path) as repository:
        return repository.version_store.get_version_directory(version) / "weights.safetensors"


def test_no_request_fails_across_a_retraining_a_damaged_version_and_a_rollback(copy_model, photo):
    path, stop = copy_model(), threading.Event()
    with run_tagloom(path, env=FAST_RELOAD) as server, ThreadPoolExecutor() as pool:
        client = server.client

        def send_requests(route):
            answers = []
            while not stop.wait(0.1):
                answers.append(client.post(route, content=photo).raise_for_status().json().get("model"))
            return answers

        def get_version():
            return client.get("/model").json()["version"]

        first = get_version()
        clients = [pool.submit(send_requests, route) for route in ("/annotate", "/annotate", "/similar")]
        try:
            assert client.post("/train", params={"force": True}).status_code == 202
            assert "already" in get_detail(client.post("/train"), 409)
            status = wait_for_training(client)
            assert status["state"] == "done", status
            assert get_version() == status["version"] != first

            intact = get_weights_path(path, first).read_bytes()
            with ModelRepository.open(path) as repository:
                get_weights_path(path, first).write_bytes(intact[:-100])
                repository.version_store.update_history(
                    lambda history: history.model_copy(update={"versions": (first,)})
                )
            wait_until(lambda: "refused a new version" in server.read_log())
            assert get_metric(server, "tagloom_model_refusals_total") == 1
            assert get_version() == status["version"]

            get_weights_path(path, first).write_bytes(intact)
            wait_until(lambda: get_version() == first)
        finally:
            stop.set()
        assert {model for future in clients for model in future.result()} == {first, status["version"], None}


def test_a_damaged_model_is_refused_at_the_start(copy_model, capsys):
    path = copy_model()
    with ModelRepository.open(path) as repository:
        get_weights_path(path, repository.get_current_version()).write_bytes(b"\0" * 100)
    with pytest.raises(SystemExit) as stopped:
        main(["serve", "--model", str(path), "--port=0"])
    assert stopped.value.code == 1
    assert "damaged" in capsys.readouterr().err


def test_sigterm_finishes_the_requests_in_flight(copy_model, photo):
    env = {"TAGLOOM_ALLOWED_HOSTS": "nas.example:8000, *.home.example"}
    with run_tagloom(copy_model(), env=env) as server:

        def refuses_connections():
            try:
                server.client.get("/healthz")
            except httpx.TransportError as error:
                return isinstance(error, httpx.ConnectError)

        with (
            closing(begin_upload(server, len(photo), headers={"Host": "nas.example"})) as first,
            closing(begin_upload(server, len(photo), "/images", {"Host": "photos.home.example"})) as second,
        ):
            wait_until(lambda: get_metric(server, "tagloom_queue_depth", queue="images") == 2)
            server.process.send_signal(signal.SIGTERM)
            wait_until(refuses_connections)
            for upload, key in (first, "tags"), (second, "id"):
                upload.send(photo)
                assert json.load(upload.getresponse())[key]
        assert server.process.wait(30) == 0
