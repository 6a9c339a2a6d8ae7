"""CUDA graphs without a GPU: a pass's operators and kernel launches are noted once, and then only those are repeated.

As in a real graph, no Python of the pass runs again, and each operation keeps the tensors and sizes that it was given.
"""

import traceback
from functools import partial
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from bulkhead.model.cuda.graphs import NotCapturable, Recorder
from bulkhead.model.parallel.ranks import ALONE

_READ_ON_HOST = {"item", "tolist", "numpy", "cpu", "equal", "allclose", "__bool__", "__int__", "__float__", "__index__"}
_SIZED_BY_VALUES = {
    "nonzero",
    "argwhere",
    "unique",
    "unique_consecutive",
    "masked_select",
    "masked_scatter",
    "bincount",
}
_COPIED_FROM_HOST = {"tensor", "new_tensor", "from_numpy"}


class _NoWaits(TorchFunctionMode):
    """Refuses what would make the host wait for a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        # A number that is set through a mask is a `masked_fill_`.
        indices = args[1] if name == "__getitem__" or (name == "__setitem__" and torch.is_tensor(args[2])) else ()
        indices = indices if isinstance(indices, tuple) else (indices,)
        if (
            name in _READ_ON_HOST | _SIZED_BY_VALUES | _COPIED_FROM_HOST
            or (name == "where" and len(args) == 1)
            or any(isinstance(each, list) or getattr(each, "dtype", None) == torch.bool for each in indices)
        ):
            caller = next(each for each in reversed(traceback.extract_stack()[:-1]) if "/torch/" not in each.filename)
            raise NotCapturable(f"{name} in {caller.name}: {caller.line}")
        return function(*args, **kwargs)


class _Noting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.operations.append(partial(_repeat, partial(function, *args, **kwargs or {}), result))
        return result


def _repeat(operation, result):
    for old, new in zip(tree_leaves(result), tree_leaves(operation()), strict=True):
        if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


def _simulated(run):
    noting, launch = _Noting(), InterpretedFunction.run

    def note_launch(*args, **options):
        noting.operations.append(partial(launch, *args, **options))

    with mock.patch.object(InterpretedFunction, "run", note_launch), _NoWaits(), noting:
        result = run()

    def replay():
        for operation in noting.operations:
            operation()
        return result

    return replay


class Graphs:
    """A `Record` that keeps the result of each replay. With a GPU, its graphs are real."""

    def __init__(self):
        self.results, self.refusal = [], ""
        self._record = Recorder(torch.device("cuda", 0), ALONE) if torch.cuda.is_available() else _simulated

    @property
    def replays(self):
        return len(self.results)

    def __call__(self, run):
        try:
            replay = self._record(run)
        except NotCapturable as error:
            self.refusal = str(error)
            raise

        def counted():
            self.results.append(result := replay())
            return result

        return counted
