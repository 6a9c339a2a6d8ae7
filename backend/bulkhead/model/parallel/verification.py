"""Checks that a plan leaves the model's results as they were. Some that transformers declares do not.

Gemma 3n's, for one, splits a layer whose code then takes the mean of all its outputs. So the skeleton runs whole, and
then as one rank's share. Each matrix of the share is given its recorded output, and must get its recorded input.
"""

from collections import defaultdict, deque
from contextlib import ExitStack
from typing import Any

import torch

from bulkhead.model.generic.experts import is_experts
from bulkhead.model.inspection.skeleton import Skeleton
from bulkhead.model.inspection.trace import UnsupportedError
from bulkhead.model.parallel.ranks import Ranks

TRIAL_TOKENS = [11, 48, 85, 22]


def differs(given: torch.Tensor, expected: torch.Tensor) -> bool:
    return given.shape != expected.shape or bool((given - expected).norm() > 1e-4 * expected.norm())


class Recording:
    def __init__(self, skeleton: Skeleton, ranks: Ranks) -> None:
        """Runs the skeleton, which must still be whole."""
        self._skeleton = skeleton
        self._ranks = ranks
        self._names = {
            module: name
            for name, module in skeleton.model.named_modules()
            if type(module).forward is torch.nn.Linear.forward or is_experts(module)  # some routers subclass Linear
        }
        self._calls: dict[Any, deque[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(deque)
        self._run(self._record)

    def verify_share(self) -> None:
        """Raises UnsupportedError."""
        self._run(self._replay)

    def _run(self, hook: Any) -> None:
        model = self._skeleton.model
        with ExitStack() as hooks, torch.inference_mode(), self._skeleton:
            for module in self._names:
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            model(input_ids=torch.tensor([TRIAL_TOKENS]), use_cache=False)

    def _record(self, module: Any, arguments: Any, named: Any, output: torch.Tensor) -> None:
        self._calls[module].append((_first(arguments, named).clone(), output.clone()))

    def _replay(self, module: Any, arguments: Any, named: Any, output: torch.Tensor) -> torch.Tensor:
        given, (expected, whole_output) = _first(arguments, named), self._calls[module].popleft()
        expected = self._part(expected, expected.shape[-1] if is_experts(module) else module.weight.shape[1])
        if differs(given, expected):
            raise UnsupportedError(f"its plan would change the input of {self._names[module]}")
        return self._part(whole_output, output.shape[-1]).contiguous()

    def _part(self, whole: torch.Tensor, width: int) -> torch.Tensor:
        return whole if whole.shape[-1] == width else whole[..., self._ranks.own_part(whole.shape[-1])]


def _first(arguments: Any, named: Any) -> torch.Tensor:
    return (*arguments, *named.values())[0]
