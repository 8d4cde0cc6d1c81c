"""Keeps blocking work off the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from starlette.requests import ClientDisconnect, Request

from tagloom.api.observability import ServiceMetrics
from tagloom.errors import BusyError, StorageError


class BoundedExecutor:
    """A thread pool behind a bounded queue. Only the event loop calls it, so its counter needs no lock."""

    def __init__(self, name: str, thread_count: int, slot_count: int, metrics: ServiceMetrics) -> None:
        self._name = name
        self._pool = ThreadPoolExecutor(thread_count, name)
        self._thread_count = thread_count
        self._slot_count = slot_count
        self._used_slots = 0
        self._wait_seconds = metrics.queue_seconds.labels(name)
        self._dropped_jobs = metrics.queue_dropped.labels(name)
        metrics.queue_size.labels(name).set(slot_count)
        metrics.queue_depth.labels(name).set_function(lambda: self._used_slots)

    @contextmanager
    def reserve_slot(self) -> Iterator[None]:
        """Hold one queue slot. Raises BusyError at once if none is free."""
        if self._used_slots >= self._slot_count:
            raise BusyError(f"The {self._name} queue is full: {self._slot_count} requests are pending. Retry shortly.")
        self._used_slots += 1
        try:
            yield
        finally:
            self._used_slots -= 1

    async def enqueue_job[Result](self, request: Request, job: Callable[[], Result]) -> Result:
        """Reserve a slot and run `job`."""
        with self.reserve_slot():
            return await self.run_job(request, job)

    async def run_job[Result](self, request: Request, job: Callable[[], Result]) -> Result:
        """Run `job` for a request that holds a slot."""
        return (await self.run_jobs(request, [job]))[0]

    async def run_jobs[Result](self, request: Request, jobs: Sequence[Callable[[], Result]]) -> list[Result]:
        """Run `jobs` for a request that holds a slot and whose body has been read. Return the results in order.

        Only a few jobs are submitted at a time, so that other requests are interleaved with a batch. If the client
        disconnects, the jobs that have not started are cancelled and ClientDisconnect is raised.
        """
        results: dict[int, Result] = {}
        pending: dict[asyncio.Future[Result], tuple[int, Future[Result]]] = {}
        disconnection: asyncio.Future[Any] = asyncio.create_task(_wait_for_disconnect(request))
        try:
            while len(results) < len(jobs):
                stop = min(len(jobs), len(results) + 2 * self._thread_count)
                for index in range(len(results) + len(pending), stop):
                    future = self._pool.submit(self._start_job, jobs[index], time.perf_counter())
                    pending[asyncio.wrap_future(future)] = index, future
                await asyncio.wait([disconnection, *pending], return_when=asyncio.FIRST_COMPLETED)
                for finished in [waiter for waiter in pending if waiter.done()]:
                    results[pending.pop(finished)[0]] = finished.result()
                if disconnection.done():
                    started_count = sum(not future.cancel() for _, future in pending.values())
                    self._dropped_jobs.inc(len(jobs) - len(results) - started_count)
                    raise ClientDisconnect
        finally:
            disconnection.cancel()
            # A running job still reads its upload, so the slot and the files are held until it ends.
            if started := [waiter for waiter, (_, future) in pending.items() if not future.cancel()]:
                await asyncio.gather(*started, return_exceptions=True)
        return [results[index] for index in range(len(jobs))]

    async def stream_jobs[Result](self, jobs: Iterable[Callable[[], Result]]) -> AsyncIterator[Result]:
        """Yield the results of `jobs` in order, for a streamed response that holds a slot.

        At most one job per thread is ahead of the consumer, so a slow client bounds both memory and CPU use.
        """
        pending: deque[asyncio.Future[Result]] = deque()
        try:
            for job in jobs:
                pending.append(asyncio.wrap_future(self._pool.submit(self._start_job, job, time.perf_counter())))
                if len(pending) >= self._thread_count:
                    yield await pending.popleft()
            while pending:
                yield await pending.popleft()
        finally:
            for future in pending:
                future.cancel()

    def close(self) -> None:
        """Cancel the queued jobs and wait for the running ones."""
        self._pool.shutdown(cancel_futures=True)

    def _start_job[Result](self, job: Callable[[], Result], submitted_at: float) -> Result:
        self._wait_seconds.observe(time.perf_counter() - submitted_at)
        return job()


class SharedCall[Result]:
    """Runs a blocking function outside the queues. Concurrent callers share one call, so they use one thread."""

    def __init__(self, function: Callable[[], Result], timeout: float) -> None:
        self._function, self._timeout = function, timeout
        self._pool = ThreadPoolExecutor(1, "probe")
        self._future: asyncio.Future[Result | Exception] | None = None

    async def get_result(self) -> Result:
        """Return the function's result or raise its exception. Raises StorageError after `timeout` seconds."""
        if self._future is None or self._future.done():
            self._future = asyncio.wrap_future(self._pool.submit(self._capture_outcome))
        future = self._future
        await asyncio.wait([future], timeout=self._timeout)
        if not future.done():
            raise StorageError(f"The library did not respond within {self._timeout:g} s.")
        if isinstance(outcome := future.result(), Exception):
            raise outcome
        return outcome

    def _capture_outcome(self) -> Result | Exception:
        try:
            return self._function()
        except Exception as error:  # Returned, since asyncio logs an exception that no caller is left to retrieve.
            return error


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
