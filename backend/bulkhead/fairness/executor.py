"""The threads on which requests are parsed and rendered, in the gateway and in the Triton models alike."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, NamedTuple, TypeVar

from bulkhead.errors import BusyError
from bulkhead.fairness.queue import FairQueue, Flow
from bulkhead.fairness.tenant import Tenant, find_excess
from bulkhead_render import ChatRequest
from bulkhead_render.images.reader import are_large
from bulkhead_render.request.images import ImageSource

T = TypeVar("T")

LARGE_BYTES, HUGE_BYTES = 64 << 10, 1 << 20
_KEY_SHARE = 3
"""A key takes at most this many threads for each that it leaves free."""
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

    def __init__(self, threads: int, capacity: int, rests: bool = False, leaves_room: bool = False) -> None:
        """With `leaves_room`, for jobs that take long: a user gets at most half of the threads that others leave."""
        self._threads = ThreadPoolExecutor(threads, "render")
        self._thread_count = threads
        self._capacity = capacity
        self._rests = rests
        self._leaves_room = leaves_room
        self._lock = threading.Lock()
        self._queue: FairQueue[_Job] = FairQueue()
        self._held: Counter[Tenant] = Counter()
        self._running: list[Tenant] = []
        self._size = 0

    def submit(self, tenant: Tenant, function: Callable[[], T]) -> Future[T]:
        """Raises BusyError, or may later set it on the future."""
        job, evicted = _Job(tenant, function, Future()), None
        with self._lock:
            if self._size < self._capacity:
                self._threads.submit(self._run_jobs)
            elif excess := find_excess(self._held, tenant, 1):
                evicted = self._removed(self._queue.pop_newest(excess.tenant))
                self._threads.submit(self._run_jobs)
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

    def _run_jobs(self) -> None:
        while True:
            with self._lock:
                if not (job := self._queue.pop_if(self._may_start)):
                    return
                self._running.append(self._removed(job).tenant)
            self._run(job)
            with self._lock:
                self._running.remove(job.tenant)

    def _may_start(self, flow: Flow) -> bool:
        """`flow` is a key, or a key and a user."""
        if not self._leaves_room:
            return True
        own = sum(tenant[: len(flow)] == flow for tenant in self._running)
        free = self._thread_count - len(self._running)
        return own < (_KEY_SHARE if len(flow) == 1 else 1) * free

    def _run(self, job: _Job) -> None:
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


Lane = Literal["images", "large images", "fetches", "templates", "documents", "adapters", "continuations"]


def lane_for(images: Sequence[ImageSource], own_template: bool = False) -> Lane | None:
    """For work that may take long, whatever the request's size."""
    if any(image.is_remote for image in images):
        return "fetches"
    if images and are_large(images):
        return "large images"
    if own_template:
        return "templates"
    return "images" if images else None


def lane_of(chat: ChatRequest, takes_images: bool) -> Lane | None:
    images = [part.source() for part in chat.images] if takes_images else []
    return lane_for(images, chat.chat_template is not None)


class RenderExecutors:
    """Requests queue by their size and by their lane, so that none waits behind one that is far more work."""

    def __init__(self) -> None:
        self._ordinary = FairExecutor(2, 4096)
        self._large = FairExecutor(2, 512, rests=True)
        self._huge = FairExecutor(1, 128, rests=True)
        self._lanes: dict[Lane, FairExecutor] = {
            "images": FairExecutor(3, 1024, leaves_room=True),
            "large images": FairExecutor(1, 1024, rests=True),
            "fetches": FairExecutor(32, 1024, leaves_room=True),
            "templates": FairExecutor(4, 128),
            "documents": FairExecutor(4, 1024, leaves_room=True),
            "adapters": FairExecutor(4, 4096, leaves_room=True),
            "continuations": FairExecutor(2, 1024, rests=True),
        }

    def submit(self, tenant: Tenant, function: Callable[[], T], size: int, lane: Lane | None = None) -> Future[T]:
        """`size` is that of all that the request makes us read, in bytes."""
        if lane:
            return self._lanes[lane].submit(tenant, function)
        if size > HUGE_BYTES:
            return self._huge.submit(tenant, function)
        return (self._large if size > LARGE_BYTES else self._ordinary).submit(tenant, function)

    def close(self) -> None:
        for executor in (self._ordinary, self._large, self._huge, *self._lanes.values()):  # those feed the lanes
            executor.close()
