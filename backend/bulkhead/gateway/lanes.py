"""Threads for reading and rendering, so that the event loop never waits for either."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from bulkhead.errors import BusyError

T = TypeVar("T")

LARGE_BYTES = 64 << 10


class Lane:
    def __init__(self, threads: int, room: int) -> None:
        self._threads = ThreadPoolExecutor(threads, "render")
        self._room = room

    async def run(self, job: Callable[[], T]) -> T:
        if not self._room:
            raise BusyError("too many requests are waiting to be rendered; try again later")
        self._room -= 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, job)
        finally:
            self._room += 1


class Lanes:
    """Large bodies and requests' own templates each queue apart, so ordinary requests never wait behind them."""

    def __init__(self) -> None:
        self._ordinary = Lane(2, 4096)
        self._large = Lane(2, 128)
        self._templates = Lane(4, 128)

    async def read(self, body: bytes, job: Callable[[], T]) -> T:
        """For work that is linear in the body, and for a small one quicker than the trip to a thread."""
        return await self._large.run(job) if len(body) > LARGE_BYTES else job()

    async def render(self, body: bytes, job: Callable[[], T], own_template: bool = False) -> T:
        lane = self._templates if own_template else self._large if len(body) > LARGE_BYTES else self._ordinary
        return await lane.run(job)
