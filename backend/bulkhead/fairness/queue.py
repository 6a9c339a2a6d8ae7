"""Round-robin queueing."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

T = TypeVar("T")

Flow = Sequence[Hashable]
"""A tenant, perhaps followed by finer names. All flows of one queue have the same length."""


class FairQueue(Generic[T]):
    """Flows take turns at each level of their names. The items of one flow leave in the order in which they came."""

    def __init__(self) -> None:
        self._branches: OrderedDict[Hashable, FairQueue[T]] = OrderedDict()
        self._items: deque[T] = deque()

    def __bool__(self) -> bool:
        return bool(self._items or self._branches)

    def push(self, flow: Flow, item: T) -> None:
        if not flow:
            self._items.append(item)
            return
        if flow[0] not in self._branches:
            self._branches[flow[0]] = FairQueue()
        self._branches[flow[0]].push(flow[1:], item)

    def pop(self) -> T:
        if self._items:
            return self._items.popleft()
        name, branch = self._branches.popitem(last=False)
        item = branch.pop()
        if branch:
            self._branches[name] = branch
        return item

    def pop_if(self, may_leave: Callable[[Flow], bool], flow: Flow = ()) -> T | None:
        """Take the next item whose flow `may_leave` accepts at every level of its name."""
        if self._items:
            return self._items.popleft()
        for name, branch in self._branches.items():
            if may_leave((*flow, name)) and (item := branch.pop_if(may_leave, (*flow, name))) is not None:
                del self._branches[name]
                if branch:
                    self._branches[name] = branch
                return item
        return None

    def pop_newest(self, flow: Flow) -> T:
        if not flow:
            return self._items.pop()
        item = self._branches[flow[0]].pop_newest(flow[1:])
        if not self._branches[flow[0]]:
            del self._branches[flow[0]]
        return item


class FairLock:
    """An asyncio lock for which flows take turns."""

    def __init__(self) -> None:
        self._waiters: FairQueue[asyncio.Future[None]] = FairQueue()
        self._locked = False

    @asynccontextmanager
    async def turn(self, flow: Flow) -> AsyncIterator[None]:
        if self._locked:
            self._waiters.push(flow, granted := asyncio.get_running_loop().create_future())
            try:
                await granted
            except asyncio.CancelledError:
                if not granted.cancelled():  # its turn came together with the cancellation
                    self._release()
                raise
        self._locked = True
        try:
            yield
        finally:
            self._release()

    def _release(self) -> None:
        while self._waiters:
            if not (granted := self._waiters.pop()).done():
                granted.set_result(None)
                return
        self._locked = False
