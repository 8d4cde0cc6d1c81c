"""ONNX Runtime sessions, and the choice between one core per run and all cores for a lone run."""

import importlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from numpy.typing import NDArray

from tagloom.arrays import FloatArray
from tagloom.cpus import get_cpu_count

type Session = Callable[[NDArray[Any]], list[FloatArray]]
"""Runs a graph on its one input. Thread-safe."""

_MAX_THREADS = 8
"""One image has too little work for more."""
_OVERLAP_BACKOFF_SECONDS = 0.5
"""How long runs stay single-threaded after two overlap. Between their runs, the other callers decode."""
_CONTENTION_BACKOFF_SECONDS = 2.0
"""The same, after other processes have taken the cores."""
_MIN_CPU_SHARE = 0.7
"""A parallel run that got less of its threads' time was contended: waiting threads spin, so it should get all."""
_MAX_CONTENDED_RUNS = 2


def import_onnx_runtime() -> ModuleType:
    """Import ONNX Runtime with its telemetry disabled, which has to precede the import."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return importlib.import_module("onnxruntime")


def open_session(path: Path, thread_count: int) -> Session:
    """Load the graph at `path`, to spread each run over `thread_count` threads."""
    onnxruntime = import_onnx_runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Idle threads sleep between runs.
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    input_name = session.get_inputs()[0].name
    return lambda values: session.run(None, {input_name: values})


def open_adaptive_session(path: Path) -> Session:
    """Like `open_session`, with the thread count of each run chosen by a `ThreadingPolicy`."""
    thread_count = min(get_cpu_count(), _MAX_THREADS)
    serial_session = open_session(path, 1)
    if thread_count == 1:
        return serial_session
    parallel_session, policy = open_session(path, thread_count), ThreadingPolicy(thread_count)

    def run(values: NDArray[Any]) -> list[FloatArray]:
        with policy.track_run() as is_parallel:
            return (parallel_session if is_parallel else serial_session)(values)

    return run


class ThreadingPolicy:
    """Decides whether a run may use `thread_count` threads.

    That nearly halves a lone caller's latency. But the threads synchronize after every operator, so on busy cores it
    is far slower than one thread per run.
    """

    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count
        self._lock = threading.Lock()
        self._active_run_count = 0
        self._contended_run_count = 0
        self._serial_until = 0.0

    @contextmanager
    def track_run(self) -> Iterator[bool]:
        """Surround a run, and yield whether it may be parallel."""
        start_time, start_cpu_time = time.monotonic(), time.process_time()
        with self._lock:
            self._active_run_count += 1
            if self._active_run_count > 1:
                self._serial_until = max(self._serial_until, start_time + _OVERLAP_BACKOFF_SECONDS)
            is_parallel = start_time >= self._serial_until
        try:
            yield is_parallel
        finally:
            end_time, cpu_seconds = time.monotonic(), time.process_time() - start_cpu_time
            with self._lock:
                self._active_run_count -= 1
                if is_parallel:
                    is_contended = cpu_seconds < _MIN_CPU_SHARE * self._thread_count * (end_time - start_time)
                    self._contended_run_count = self._contended_run_count + 1 if is_contended else 0
                    if self._contended_run_count > _MAX_CONTENDED_RUNS:
                        self._serial_until = end_time + _CONTENTION_BACKOFF_SECONDS
