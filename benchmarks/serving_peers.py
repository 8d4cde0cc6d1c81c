"""The peers of the serving benchmark: how to start each one, and how to send it an image."""

import base64
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx

from benchmarks.peer_encoder import get_image_tower
from tagloom.cpus import get_cpu_count
from tests.support.server import RunningServer, run_server

type ImageSender = Callable[[httpx.Client, bytes], httpx.Response]

# Run by another environment's Python, as infinity-emb needs older libraries than tagloom does.
_INFINITY_SCRIPT = """
import sys, uvicorn
from infinity_emb import EngineArgs, create_server
port, model, revision = sys.argv[1:]
engine = EngineArgs(model_name_or_path=model, revision=revision, engine="torch", device="cpu",
                    bettertransformer=False, model_warmup=False)
app = create_server(engine_args_list=[engine])
app.get("/healthz")(lambda: "ok")
uvicorn.run(app, port=int(port), log_level="warning")
"""


def _upload_file(client: httpx.Client, content: bytes) -> httpx.Response:
    return client.post("/annotate", files={"file": ("photo.jpg", content)})


def _post_data_url(client: httpx.Client, content: bytes) -> httpx.Response:
    url = "data:image/jpeg;base64," + base64.b64encode(content).decode()
    return client.post("/embeddings", json={"input": [url], "modality": "image"})


@dataclass(frozen=True)
class ServerConfiguration:
    """One way to run a server."""

    name: str
    start_server: Callable[[], AbstractContextManager[RunningServer]]
    send_image: ImageSender = _upload_file


def list_peer_configurations(graph_path: Path) -> list[ServerConfiguration]:
    """Return each useful split of the cores: one thread per image, all threads on one image, and both at once."""
    cpu_count = get_cpu_count()

    def build_command(thread_count: int, worker_count: int, port: int) -> list[str]:
        options = [f"--port={port}", f"--threads={thread_count}", f"--workers={worker_count}"]
        return [sys.executable, "-m", "benchmarks.peer", str(graph_path), *options]

    splits = {(1, cpu_count), (max(1, cpu_count // 4), min(cpu_count, 4)), (cpu_count, 1), (cpu_count, cpu_count)}
    return [
        ServerConfiguration(
            f"{graph_path.stem}, threads {thread_count}, workers {worker_count}",
            partial(run_server, partial(build_command, thread_count, worker_count)),
        )
        for thread_count, worker_count in sorted(splits)
    ]


def configure_infinity(python: Path) -> ServerConfiguration:
    """infinity-emb on PyTorch, with its telemetry disabled. On a CPU it always runs this encoder in fp32."""
    checkpoint = get_image_tower().checkpoint
    telemetry_variables = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment = {**os.environ, **telemetry_variables, "INFINITY_HOME": str(python.parents[1] / "cache")}

    def build_command(port: int) -> list[str]:
        return [str(python), "-c", _INFINITY_SCRIPT, str(port), checkpoint.repository, checkpoint.revision]

    return ServerConfiguration("infinity-emb", partial(run_server, build_command, env=environment), _post_data_url)
