"""The recurrent states of all sequences, as rows of one tensor, so that a batch reads and writes them at once."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from bulkhead.model.batch import RecurrentState

SCRATCH_ROW = 0
"""For padding, and for a state that nobody keeps."""
_KINDS = ("conv_states", "recurrent_states")


class _Lease:
    """A row is free again once the engine has dropped the state that holds it."""

    def __init__(self, row: int, free: list[int]) -> None:
        self.row = row
        self._free = free

    def __del__(self) -> None:
        self._free.append(self.row)


class StatePool:
    def __init__(self, size: int) -> None:
        self._size = size
        self._free = list(range(size, SCRATCH_ROW, -1))  # a stack, so that untouched memory stays untouched
        self._stores: dict[str, Any] = {}
        """By module: a layer of transformers' cache, with all rows as its batch."""

    def assign(self, state: RecurrentState) -> int:
        """The row in which to write this state."""
        if not self._free:
            raise MemoryError(f"all {self._size} recurrent states are in use")
        state["lease"] = _Lease(self._free.pop(), self._free)
        return self.row_of(state)

    @staticmethod
    def row_of(state: RecurrentState) -> int:
        return int(state["lease"].row)

    def read(self, module: str, rows: torch.Tensor) -> Any:
        """A copy, since the module changes it in place and the step may have to run again."""
        return _mapped(self._stores[module], lambda tensor: tensor.index_select(0, rows))

    def write(self, module: str, rows: torch.Tensor, layer: Any) -> None:
        if module not in self._stores:
            self._stores[module] = _mapped(layer, lambda tensor: tensor.new_empty((self._size + 1, *tensor.shape[1:])))
        for kind in _KINDS:
            for key, store in getattr(self._stores[module], kind).items():
                if store is not None:
                    store.index_copy_(0, rows, getattr(layer, kind)[key].to(store.dtype))


def _mapped(layer: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    made = copy.copy(layer)
    for kind in _KINDS:
        setattr(made, kind, {key: None if old is None else change(old) for key, old in getattr(layer, kind).items()})
    return made
