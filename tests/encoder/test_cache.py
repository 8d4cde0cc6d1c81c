"""Downloading and building. Tests that involve the hub run a new process, since it reads its settings on import."""

import hashlib
import os
import socket
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tagloom.atomic_io import compute_checksum
from tagloom.encoders import DEFAULT_ENCODER
from tagloom.encoders.cache import Checkpoint
from tagloom.encoders.siglip.graphs import write_image_graph
from tagloom.errors import EncoderError
from tagloom.progress import ignore_progress

WEIGHTS = bytes(range(256)) * 2**17  # 34 MB: several of the hub's download chunks.
CHECKSUM = hashlib.sha256(WEIGHTS).hexdigest()
CHECKPOINT = Checkpoint("test/toy", "a" * 40, (("weights.bin", CHECKSUM),), "toy-1")
FETCH_CODE = f"""
from tagloom.encoders.cache import Checkpoint
print({CHECKPOINT!r}.fetch_file("weights.bin", print))
"""
LOAD_CODE = """
from tagloom.features import DEFAULT_BLOCKS, FeatureExtractor
encoder = FeatureExtractor(DEFAULT_BLOCKS).encoder
"""


def start_python(code, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([sys.executable, "-c", code], env=environment, text=True, **pipes)


def run_python(code, expected_status=0, **variables):
    process = start_python(code, **variables)
    output, _ = process.communicate()
    assert process.returncode == expected_status, output
    return output


def get_hub_variables(tmp_path, port):
    return {"HF_HUB_CACHE": tmp_path / "hub", "HF_ENDPOINT": f"http://127.0.0.1:{port}", "NO_PROXY": "127.0.0.1"}


def find_partial_downloads(tmp_path):
    return [path for path in tmp_path.rglob("*.incomplete") if path.stat().st_size]


class ToyBuild:
    """A `build` callback that writes one file and counts its calls."""

    def __init__(self, file_name="graph", delay_seconds=0.0):
        self.file_name, self.delay_seconds, self.call_count = file_name, delay_seconds, 0

    def __call__(self, output_directory):
        self.call_count += 1
        time.sleep(self.delay_seconds)
        (output_directory / self.file_name).write_bytes(WEIGHTS[: 2**20])


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TAGLOOM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def offline_variables(tmp_path):
    """An empty Hugging Face cache, and a hub that refuses connections."""
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        yield get_hub_variables(tmp_path, closed_socket.getsockname()[1])


@pytest.fixture
def hub(tmp_path):
    """A mock hub that serves `content`, and stalls halfway through it while `may_finish` is clear."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("X-Repo-Commit", CHECKPOINT.revision)
            self.send_header("ETag", CHECKSUM)
            self.send_header("Content-Length", str(len(server.content)))
            self.end_headers()

        def do_GET(self):
            if not self.path.endswith("/weights.bin"):
                self.send_error(404)
                return
            self.do_HEAD()
            middle = len(server.content) // 2
            self.wfile.write(server.content[:middle])
            if server.may_finish.is_set():
                self.wfile.write(server.content[middle:])
            server.may_finish.wait(60)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content, server.may_finish = WEIGHTS, threading.Event()
        server.variables = get_hub_variables(tmp_path, server.server_port)
        server.may_finish.set()
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.may_finish.set()
        server.shutdown()


def test_concurrent_starts_build_once_after_an_interrupted_build(cache_directory):
    (cache_directory / "toy-1.partial").mkdir(parents=True)
    (cache_directory / "toy-1.partial" / "stale").write_bytes(b"truncated")
    build = ToyBuild(delay_seconds=0.2)
    with ThreadPoolExecutor(3) as pool:
        [directory] = set(pool.map(lambda _: CHECKPOINT.ensure_built(["graph"], build), range(3)))
    assert build.call_count == 1
    assert {path.name for path in directory.iterdir()} == {"graph", "checksums.json"}
    assert not list(cache_directory.glob("*.partial"))


@pytest.mark.parametrize("file_name", ["graph", "checksums.json"])
def test_one_flipped_bit_causes_a_rebuild(cache_directory, file_name):
    build = ToyBuild()
    directory = CHECKPOINT.ensure_built(["graph"], build)
    content = bytearray((directory / file_name).read_bytes())
    content[-2] ^= 1
    (directory / file_name).write_bytes(content)
    for _ in range(2):
        CHECKPOINT.ensure_built(["graph"], build)
    assert build.call_count == 2
    assert (directory / "graph").read_bytes() == WEIGHTS[: 2**20]


def test_building_a_second_graph_keeps_the_first(cache_directory):
    builds = [ToyBuild("first"), ToyBuild("second")]
    for build in builds * 2:
        CHECKPOINT.ensure_built([build.file_name], build)
    assert [build.call_count for build in builds] == [1, 1]


def test_a_failed_build_leaves_no_files(cache_directory):
    def fail_build(output_directory):
        ToyBuild()(output_directory)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        CHECKPOINT.ensure_built(["graph"], fail_build)
    assert not list(cache_directory.rglob("graph"))


def test_a_new_cache_directory_is_private(cache_directory):
    CHECKPOINT.ensure_built(["graph"], ToyBuild())
    assert stat.S_IMODE(cache_directory.stat().st_mode) == 0o700


def test_an_unwritable_cache_error_names_the_setting(cache_directory):
    cache_directory.touch()
    with pytest.raises(EncoderError, match="Set TAGLOOM_CACHE"):
        CHECKPOINT.ensure_built(["graph"], ToyBuild())


def test_a_rebuild_gives_identical_weights(graph_path, tmp_path):
    tower, rebuilt_path = DEFAULT_ENCODER.image, tmp_path / graph_path.name
    write_image_graph(
        rebuilt_path, tower.checkpoint.fetch_file("model.safetensors", ignore_progress), tower, ignore_progress
    )
    is_identical = rebuilt_path.with_suffix(".weights").read_bytes() == graph_path.with_suffix(".weights").read_bytes()
    rebuilt_path.with_suffix(".weights").unlink()
    assert is_identical


def test_the_partial_file_of_a_killed_download_is_removed(hub, tmp_path):
    hub.may_finish.clear()
    with start_python(FETCH_CODE, **hub.variables) as process:
        while process.poll() is None and not find_partial_downloads(tmp_path):
            time.sleep(0.05)
        process.kill()
    assert find_partial_downloads(tmp_path)
    hub.may_finish.set()
    output = run_python(FETCH_CODE, **hub.variables)
    assert "Downloading the encoder (MB)" in output
    assert compute_checksum(Path(output.splitlines()[-1])) == CHECKSUM
    assert not find_partial_downloads(tmp_path)


def test_a_corrupt_download_is_rejected_and_then_replaced(hub):
    hub.content = bytes(len(WEIGHTS))
    assert "wrong checksum" in run_python(FETCH_CODE, expected_status=1, **hub.variables)
    hub.content = WEIGHTS
    assert compute_checksum(Path(run_python(FETCH_CODE, **hub.variables).splitlines()[-1])) == CHECKSUM


def test_a_warm_start_needs_no_hub_and_disables_telemetry(graph_path, offline_variables):
    code = LOAD_CODE + "import os, sys; encoder.text.encode_texts(['an uncached phrase'])\n"
    code += "print({'huggingface_hub', 'onnx'} & set(sys.modules), os.environ['ORT_DISABLE_TELEMETRY'])"
    assert run_python(code, ORT_DISABLE_TELEMETRY="", **offline_variables) == "set() 1\n"


def test_a_cold_start_without_network_fails_without_retries(cache_directory, offline_variables):
    output = run_python(LOAD_CODE, expected_status=1, **offline_variables)
    assert "EncoderError" in output
    assert "--features classic" in output
    assert "Retrying" not in output


def test_classic_features_and_starter_names_need_no_encoder(cache_directory, offline_variables):
    code = """
from tagloom.encoders import DEFAULT_ENCODER
from tagloom.features import FeatureExtractor
from tagloom.starter import load_starter_vocabulary
FeatureExtractor(["classic"])
print(load_starter_vocabulary().encode_names(["Beach ", "tulip"], DEFAULT_ENCODER).shape)
"""
    assert run_python(code, **offline_variables) == f"(2, {DEFAULT_ENCODER.embedding_size})\n"
    assert not cache_directory.exists()
