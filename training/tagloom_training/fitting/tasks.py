"""Runs independent fits in parallel: on local threads, or on any `concurrent.futures.Executor`, such as Dask's."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from contextvars import ContextVar
from multiprocessing.pool import ThreadPool

from threadpoolctl import threadpool_limits

from tagloom.cpus import get_cpu_count

_MAX_THREADS = 8
"""Each concurrent fit holds its own kernel matrix, of up to 100 MB."""

_executor: ContextVar[Executor | None] = ContextVar("executor", default=None)


@contextmanager
def use_executor(executor: Executor) -> Iterator[None]:
    """Submit the tasks of every `run_tasks` call in this context to `executor`."""
    token = _executor.set(executor)
    try:
        yield
    finally:
        _executor.reset(token)


def run_tasks[T](tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Run picklable callables and return their results in order.

    Each task has one BLAS thread, so its result does not depend on where it runs.
    """
    if (executor := _executor.get()) is not None:
        return list(executor.map(_run_single_threaded, tasks))
    return run_local_tasks(tasks)


def run_local_tasks[T](tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Like `run_tasks`, but always on this process's threads: for short tasks whose inputs are large."""
    # Unlike a ThreadPoolExecutor, this pool does not wait for its threads after Ctrl-C.
    with threadpool_limits(1), ThreadPool(min(get_cpu_count(), _MAX_THREADS)) as pool:
        return pool.map(_run_single_threaded, tasks, chunksize=1)


def _run_single_threaded[T](task: Callable[[], T]) -> T:
    # The limit is process-wide. It is not restored here, because another task may still depend on it.
    threadpool_limits(1)
    return task()
