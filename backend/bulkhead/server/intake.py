"""The threads on which requests are parsed and rendered, so that `execute` can return at once."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from bulkhead.errors import BusyError
from bulkhead.server.outbox import OpenRequest
from bulkhead.server.tensors import RequestInputs

_LARGE_BYTES = 64 << 10


class Intake:
    """Requests that may be slow to read have threads of their own, so the others never queue behind them."""

    def __init__(self, handle: Callable[[RequestInputs, OpenRequest], None]) -> None:
        self._handle = handle
        self._lanes = {slow: ThreadPoolExecutor(4 if slow else 2, "intake") for slow in (False, True)}
        self._room = {False: threading.Semaphore(4096), True: threading.Semaphore(128)}

    def submit(self, inputs: RequestInputs, exchange: OpenRequest) -> None:
        slow = _may_be_slow(inputs)
        if not self._room[slow].acquire(blocking=False):
            raise BusyError("too many requests are waiting to be read; try again later")
        self._lanes[slow].submit(self._run, inputs, exchange, slow)

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.shutdown()

    def _run(self, inputs: RequestInputs, exchange: OpenRequest, slow: bool) -> None:
        with exchange.guard():
            self._handle(inputs, exchange)
        self._room[slow].release()


def _may_be_slow(inputs: RequestInputs) -> bool:
    texts = [b"".join(tensor) for tensor in inputs.tensors.values() if tensor.dtype == object]
    return any(len(text) > _LARGE_BYTES or b'"chat_template"' in text for text in texts)
