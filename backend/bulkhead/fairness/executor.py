"""The threads on which requests are parsed and rendered, in the gateway and in the Triton models alike."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, NamedTuple, TypeVar

from bulkhead.errors import BusyError
from bulkhead.fairness.queue import FairQueue
from bulkhead.fairness.tenant import Tenant, find_excess
from bulkhead_render import ChatRequest
from bulkhead_render.request.images import ImageSource

T = TypeVar("T")

LARGE_BYTES = 64 << 10
_FREE_SECONDS = 0.02
_LONGEST_REST_SECONDS = 3
_REST_FACTOR = 4
"""Parsing holds the GIL, which the engine and the event loop need too. So a thread rests after a heavy job."""
_FULL = "too many requests are waiting to be read; try again later"


class _Job(NamedTuple):
    tenant: Tenant
    function: Callable[[], Any]
    future: Future[Any]


class FairExecutor:
    """A thread pool whose tenants take turns. When it is full, the tenant with the most jobs loses its newest."""

    def __init__(self, threads: int, capacity: int, rests: bool = False) -> None:
        self._threads = ThreadPoolExecutor(threads, "render")
        self._capacity = capacity
        self._rests = rests
        self._lock = threading.Lock()
        self._queue: FairQueue[_Job] = FairQueue()
        self._held: Counter[Tenant] = Counter()
        self._size = 0

    def submit(self, tenant: Tenant, function: Callable[[], T]) -> Future[T]:
        """Raises BusyError, or may later set it on the future."""
        job, evicted = _Job(tenant, function, Future()), None
        with self._lock:
            if self._size < self._capacity:
                self._threads.submit(self._run_next)
            elif excess := find_excess(self._held, tenant, 1):
                evicted = self._removed(self._queue.pop_newest(excess.tenant))
            else:
                raise BusyError(_FULL)
            self._queue.push(tenant, job)
            self._held[tenant] += 1
            self._size += 1
        if evicted and evicted.future.set_running_or_notify_cancel():
            evicted.future.set_exception(BusyError(_FULL))
        return job.future

    def close(self) -> None:
        """Waits for the jobs that it has."""
        self._threads.shutdown()

    def _run_next(self) -> None:
        with self._lock:
            job = self._removed(self._queue.pop())
        if job.future.set_running_or_notify_cancel():
            started = time.thread_time()
            try:
                job.future.set_result(job.function())
            except BaseException as error:  # a panic in a Rust library is no Exception
                job.future.set_exception(error)
            if self._rests and (excess := time.thread_time() - started - _FREE_SECONDS) > 0:
                time.sleep(min(_REST_FACTOR * excess, _LONGEST_REST_SECONDS))

    def _removed(self, job: _Job) -> _Job:
        self._size -= 1
        self._held[job.tenant] -= 1
        if not self._held[job.tenant]:
            del self._held[job.tenant]
        return job


Lane = Literal["images", "fetches", "templates"]


def lane_for(images: Sequence[ImageSource], own_template: bool = False) -> Lane | None:
    """For work that may take long, whatever the request's size."""
    if any(image.is_remote for image in images):
        return "fetches"
    return "templates" if own_template else "images" if images else None


def lane_of(chat: ChatRequest, takes_images: bool) -> Lane | None:
    images = [part.source() for part in chat.images] if takes_images else []
    return lane_for(images, chat.chat_template is not None)


class RenderExecutors:
    """Large requests and each lane queue apart, so ordinary requests never wait behind them."""

    def __init__(self) -> None:
        self._ordinary = FairExecutor(2, 4096)
        self._large = FairExecutor(2, 128, rests=True)
        self._lanes: dict[Lane, FairExecutor] = {
            "images": FairExecutor(3, 1024),
            "fetches": FairExecutor(16, 1024),
            "templates": FairExecutor(4, 128),
        }

    def submit(self, tenant: Tenant, function: Callable[[], T], size: int, lane: Lane | None = None) -> Future[T]:
        """`size` is the request's, in bytes."""
        executor = self._lanes[lane] if lane else self._large if size > LARGE_BYTES else self._ordinary
        return executor.submit(tenant, function)

    def close(self) -> None:
        for executor in (self._ordinary, self._large, *self._lanes.values()):  # the first two hand work on to the lanes
            executor.close()
