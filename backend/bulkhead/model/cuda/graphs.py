"""CUDA graph capture."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

import torch

from bulkhead.errors import first_line
from bulkhead.model.parallel.ranks import Ranks

Result = TypeVar("Result")


class NotCapturable(Exception):
    """The pass waits for the device, as code does that reads a tensor's values on the host."""


class Record(Protocol):
    def __call__(self, run: Callable[[], Result]) -> Callable[[], Result]:
        """A function that repeats `run`'s kernels, on whatever its inputs' memory then holds."""


class Recorder:
    """Its graphs share their memory, so a result must be used before another graph is replayed."""

    def __init__(self, device: torch.device, ranks: Ranks) -> None:
        gc.collect()  # a dead graph that is freed in the middle of a capture would spoil it
        self._device = device
        self._ranks = ranks
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def __call__(self, run: Callable[[], Result]) -> Callable[[], Result]:
        # A first run compiles the kernels and gives cuBLAS its workspace for this stream: a capture allows neither.
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        try:
            with torch.cuda.stream(self._stream), _refusing_waits():
                run()
        finally:
            main.wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        # Entering waits for the whole device. Other threads of the process may go on using CUDA.
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            result = run()
        if self._ranks.size > 1:
            self._ranks.before_leaving.append(graph.reset)

        def replay() -> Result:
            graph.replay()
            return result

        return replay


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """A wait inside a capture would fail too, but would leave the stream and the allocator in mid-capture."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing CUDA operation" in str(error):
            raise NotCapturable(first_line(error)) from error
        raise
    finally:
        torch.cuda.set_sync_debug_mode("default")
