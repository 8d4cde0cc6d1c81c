"""A real server process on loopback, for the benchmarks and the tests."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from tagloom.settings import ENVIRONMENT_PREFIX, ServiceSettings

_START_TIMEOUT_SECONDS = 600  # The first start may fetch and build the encoder.
_STOP_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class RunningServer:
    """A server that has answered `/healthz`."""

    url: str
    process: subprocess.Popen[bytes]
    client: httpx.Client
    """Has the server's address as its base, sends no key, and is safe to share between threads."""
    log_path: Path

    def read_log(self) -> str:
        """Return the process's output so far."""
        return self.log_path.read_text(errors="replace")


@contextmanager
def run_tagloom(model: Path | None = None, *, env: Mapping[str, str] | None = None) -> Iterator[RunningServer]:
    """Run `tagloom serve` on `model`, or on the starter in a temporary data directory.

    The caller's own service settings are not inherited: give them in `env`.
    """
    settings = {ENVIRONMENT_PREFIX + name.upper() for name in ServiceSettings.model_fields}
    inherited = {name: value for name, value in os.environ.items() if name not in settings}
    command = [sys.executable, "-m", "tagloom", "serve", *(["--model", str(model)] if model else [])]
    with tempfile.TemporaryDirectory() as data:
        environment = {**inherited, "XDG_DATA_HOME": data, **(env or {})}
        with run_server(lambda port: [*command, "--port", str(port)], env=environment) as server:
            yield server


@contextmanager
def run_server(
    command: Callable[[int], Sequence[str]], *, env: Mapping[str, str] | None = None
) -> Iterator[RunningServer]:
    """Run `command(port)`, which must listen on 127.0.0.1 and answer `/healthz`, until the block ends."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.NamedTemporaryFile(suffix=".log") as log,
        subprocess.Popen(command(port), stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env) as process,
        httpx.Client(base_url=url, timeout=120, trust_env=False, limits=httpx.Limits()) as client,
    ):
        try:
            server = RunningServer(url, process, client, Path(log.name))
            _wait_until_ready(server)
            yield server
        finally:
            process.terminate()
            try:
                process.wait(_STOP_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()


def _wait_until_ready(server: RunningServer) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while server.process.poll() is None and time.monotonic() < deadline:
        try:
            if server.client.get("/healthz").is_success:
                return
        except httpx.TransportError:
            pass
        time.sleep(0.05)
    raise RuntimeError(f"the server did not start (exit status {server.process.poll()}):\n{server.read_log()}")
