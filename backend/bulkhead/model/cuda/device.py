"""Pinned memory, streams, memory queries and errors: with `graphs.py`, all that only a GPU can run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import numpy as np
import torch

from bulkhead.errors import first_line
from bulkhead.model.runner import DeviceLostError

ALIGNMENT = 4
"""In 32-bit words. Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes."""

_DTYPES = {np.dtype(np.int32): torch.int32, np.dtype(np.float32): torch.float32}
_OUT_OF_MEMORY = ("out of memory", "ALLOC_FAILED")  # the driver and cuBLAS raise a plain RuntimeError


class Device:
    """A GPU, or the CPU when the kernels run in Triton's interpreter."""

    def __init__(self, where: torch.device) -> None:
        self.where = where
        self.is_gpu = where.type == "cuda"
        self.processors = torch.cuda.get_device_properties(where).multi_processor_count if self.is_gpu else 1
        self._copies = torch.cuda.Stream(where) if self.is_gpu else None

    def upload_into(self, buffer: torch.Tensor, arrays: Sequence[np.ndarray]) -> list[torch.Tensor]:
        """One copy, queued behind the work that still reads `buffer`. An array's place depends only on those before."""
        staged = self._stage(arrays)
        buffer[: len(staged)].copy_(staged, non_blocking=True)
        return _views(buffer, arrays)

    def upload_meanwhile(self, arrays: Sequence[np.ndarray]) -> list[torch.Tensor]:
        """One copy, which runs beside the work that is already queued. Later work waits for it."""
        packed = self._stage(arrays)
        if self._copies is not None:
            with torch.cuda.stream(self._copies):
                packed = packed.to(self.where, non_blocking=True)
            main = torch.cuda.current_stream(self.where)
            main.wait_stream(self._copies)
            packed.record_stream(main)  # or its memory could go to the next copy while a kernel reads it
        return _views(packed, arrays)

    def download(self, tensor: torch.Tensor) -> Callable[[], np.ndarray]:
        """The function waits for this copy, and not for the work that is queued after it."""
        if not self.is_gpu:
            return tensor.numpy
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
        copied = torch.cuda.current_stream(self.where).record_event()

        def wait() -> np.ndarray:
            copied.synchronize()
            return pinned.numpy()

        return wait

    def spare_bytes(self, utilization: float) -> int:
        """What is free, as far as it keeps this process within its share of the GPU."""
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.where)
        return min(free, int(total * utilization) - torch.cuda.memory_reserved(self.where))

    def synchronize(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize(self.where)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Make this the calling thread's device, and turn its errors into those of a `Runner`."""
        try:
            if self.is_gpu:
                torch.cuda.set_device(self.where)
            yield
        except Exception as error:
            try:
                self.synchronize()  # an error that spoils the CUDA context comes back from every later call
            except RuntimeError as lasting:
                raise DeviceLostError(f"{self.where}: {first_line(lasting)}") from error
            if isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY):
                raise MemoryError(first_line(error)) from error
            raise

    def _stage(self, arrays: Sequence[np.ndarray]) -> torch.Tensor:
        # A new tensor each time: PyTorch's pinned allocator reuses a block only after the copies from it are done.
        starts = _starts(arrays)
        staged = torch.empty(starts[-1], dtype=torch.int32, pin_memory=self.is_gpu)
        words = staged.numpy()
        for array, start in zip(arrays, starts, strict=False):
            words[start : start + array.size] = array.reshape(-1).view(np.int32)
        return staged


def _starts(arrays: Sequence[np.ndarray]) -> list[int]:
    return [0, *accumulate(array.size + -array.size % ALIGNMENT for array in arrays)]


def _views(packed: torch.Tensor, arrays: Sequence[np.ndarray]) -> list[torch.Tensor]:
    return [
        packed[start : start + array.size].view(_DTYPES[array.dtype]).view(array.shape)
        for array, start in zip(arrays, _starts(arrays), strict=False)
    ]
