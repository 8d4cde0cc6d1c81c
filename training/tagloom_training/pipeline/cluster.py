"""Encoding and fitting on a Dask cluster. Workers need tagloom, but neither the photos nor the library."""

import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Executor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from distributed import Client, KilledWorker

from tagloom.errors import ImageError, TagloomError, TooLargeError
from tagloom.features import FeatureExtractor
from tagloom.images import read_image_bytes
from tagloom.images.sidecar_fields import find_sidecar_orientation
from tagloom.ingestion.encoding import EncodingPool, EncodingResult, encode_image
from tagloom_training.fitting import use_executor

_CONNECT_TIMEOUT_SECONDS = 10
_FIRST_WORKER_TIMEOUT_SECONDS = 60


class ClusterError(TagloomError):
    """The Dask cluster cannot be reached, or cannot finish the work."""


class ClusterEncodingPool(EncodingPool):
    """Sends each file's bytes to a Dask worker."""

    def __init__(self, client: Client, executor: Executor) -> None:
        self._client, self._executor = client, executor

    def get_worker_count(self) -> int:
        return max(1, sum(self._client.nthreads().values()))  # type: ignore[no-untyped-call]

    def encode(self, extractor: FeatureExtractor, images: Sequence[Path | bytes]) -> list[EncodingResult]:
        results: dict[int, EncodingResult] = {}
        futures = {}
        for index, image in enumerate(images):
            try:
                content = read_image_bytes(image) if isinstance(image, Path) else image
                orientation = find_sidecar_orientation(image) if isinstance(image, Path) else None
            except (ImageError, TooLargeError) as error:
                results[index] = error
            else:
                futures[index] = self._executor.submit(partial(encode_image, extractor, content, orientation))
        results |= {index: future.result() for index, future in futures.items()}
        return [results[index] for index in range(len(images))]


@contextmanager
def connect_cluster(address: str) -> Iterator[EncodingPool]:
    """Yield a pool that encodes on the cluster at `address`. Fitting tasks in this context run there too.

    Arguments are part of their task and never scattered: the scheduler keeps a task when its worker is lost, whereas
    scattered data is lost with the worker.
    """
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise ClusterError(f"The Dask scheduler at {address} cannot be reached: {error}") from error
    with client, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        executor = client.get_executor(pure=False)  # type: ignore[no-untyped-call]
        try:
            client.wait_for_workers(1, timeout=_FIRST_WORKER_TIMEOUT_SECONDS)
            with use_executor(executor):
                yield ClusterEncodingPool(client, executor)
        except (CancelledError, KilledWorker, TimeoutError) as error:
            raise ClusterError(f"The Dask cluster at {address} failed: {error!r}. Train again to resume.") from error
