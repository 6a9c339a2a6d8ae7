"""CUDA graph capture."""

import gc
from collections.abc import Callable

import torch

Pass = Callable[[], torch.Tensor]


class Recorder:
    """Its graphs share their memory, so a result must be used before another graph is replayed."""

    def __init__(self, device: torch.device) -> None:
        gc.collect()  # a dead graph that is freed in the middle of a capture would spoil it
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def __call__(self, run: Pass) -> Pass:
        """A function that repeats `run`'s kernels, on whatever its inputs' memory then holds."""
        # A first run compiles the kernels and gives cuBLAS its workspace for this stream: a capture allows neither.
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            run()
        graph = torch.cuda.CUDAGraph()
        # Entering waits for the whole device. Other threads of the process may go on using CUDA.
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            result = run()

        def replay() -> torch.Tensor:
            graph.replay()
            return result

        return replay
