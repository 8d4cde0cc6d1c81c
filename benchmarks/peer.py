"""The serving peer, built as Immich's machine-learning service is: FastAPI, a thread pool, Pillow and fp32.

It returns the starter labels with the highest cosines: the same task as tagloom's, with the least computation.
"""

import argparse
import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import uvicorn
from fastapi import FastAPI, UploadFile
from threadpoolctl import threadpool_limits

from benchmarks.peer_encoder import PeerEncoder
from tagloom.arrays import get_top_columns
from tagloom.starter import load_starter_vocabulary


def create_app(encoder: PeerEncoder, worker_count: int) -> FastAPI:
    app, pool, vocabulary = FastAPI(), ThreadPoolExecutor(worker_count), load_starter_vocabulary()

    def predict_labels(content: bytes) -> dict[str, float]:
        scores = vocabulary.vectors @ encoder(content)
        return {
            vocabulary.labels[column].name: float(scores[column]) for column in get_top_columns(scores[None], 10)[0]
        }

    @app.get("/healthz")
    async def get_health() -> str:
        return "ok"

    @app.post("/annotate")
    async def annotate(file: UploadFile) -> dict[str, float]:
        return await asyncio.wrap_future(pool.submit(predict_labels, await file.read()))

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", type=Path)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True, help="ONNX Runtime's threads for one image")
    parser.add_argument("--workers", type=int, required=True, help="images at a time")
    options = parser.parse_args()
    app = create_app(PeerEncoder(options.graph, options.threads), options.workers)
    with threadpool_limits(1):  # NumPy's idle threads would spin on the encoder's cores.
        uvicorn.run(app, port=options.port, log_level="warning")


if __name__ == "__main__":
    main()
