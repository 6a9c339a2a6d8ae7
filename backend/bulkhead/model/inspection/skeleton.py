"""A model of full size that runs without weights: each large matrix is replaced by a cheap map of the same shape."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from bulkhead.model.generic.experts import is_experts
from bulkhead.model.linear import is_placeholder, placeholder

MATRIX_MODULES = (torch.nn.Linear, Conv1D, torch.nn.Embedding)
MATRIX_FUNCTIONS = (functional.linear, torch.addmm, functional.embedding)
_LARGE = 1 << 18
_PRODUCTS = (torch.matmul, torch.bmm, torch.Tensor.matmul, torch.Tensor.__matmul__)


class Skeleton(TorchFunctionMode):
    """`model` runs only inside a `with` of this."""

    def __init__(self, model_class: Any, config: Any) -> None:
        super().__init__()
        self.running: list[str] = []
        """The names of the modules whose `forward` is under way, outermost first."""
        self.used_directly: set[str] = set()
        """The modules whose matrix went into anything but a linear layer's product or an embedding's lookup."""
        self.products = 0
        """How many multiplications by weights the real model would have done so far."""
        self._random = torch.Generator().manual_seed(0)
        self._owners: dict[int, set[str]] = {}
        self._maps: dict[tuple[int, int, int], tuple[torch.Tensor, torch.Tensor]] = {}
        with torch.device("meta"):
            self.model = model_class._from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
        self._fill_buffers()
        self._fill_parameters()
        for name, module in self.model.named_modules():
            module.register_forward_pre_hook(partial(self._enter, name))
            module.register_forward_hook(self._leave, always_call=True)
            if is_experts(module):
                module.forward = partial(self._experts, module)

    def _fill_buffers(self) -> None:
        """The model computes some itself, such as its rotary frequencies."""
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                module._buffers[name] = torch.zeros_like(buffer, device="cpu")
            module._is_hf_initialized = not list(module.buffers(recurse=False))
        self.model.initialize_weights()

    def _fill_parameters(self) -> None:
        made: dict[torch.Tensor, torch.nn.Parameter] = {}  # tied weights stay tied
        for module_name, module in self.model.named_modules():
            for name, empty in list(module.named_parameters(recurse=False)):
                holds_matrices = isinstance(module, MATRIX_MODULES) or is_experts(module)
                if empty in made:
                    values = made[empty].data
                elif empty.ndim > 1 and (holds_matrices or empty.numel() > _LARGE):
                    values = placeholder(empty, 0.01, "cpu")
                else:
                    noise = torch.randn(empty.shape, generator=self._random)
                    is_norm = empty.ndim == 1 and "weight" in name
                    values = (noise * 0.1 + 0.5 if is_norm else noise * 0.3).to(empty.dtype)
                parameter = made.setdefault(empty, torch.nn.Parameter(values, requires_grad=False))
                setattr(module, name, parameter)
                if parameter.ndim > 1:
                    self._owners.setdefault(id(parameter), set()).add(module_name)

    def _enter(self, name: str, *_: Any) -> None:
        self.running.append(name)

    def _leave(self, *_: Any) -> None:
        self.running.pop()

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.linear and is_placeholder(args[1]):
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            result = self._multiply(args[0], args[1], len(args[1])) + (0 if bias is None else bias)
        elif function is torch.addmm and is_placeholder(args[2]):
            result = self._multiply(args[1], args[2], args[2].shape[-1]) + args[0]
        elif function in _PRODUCTS and is_placeholder(args[1]):
            result = self._multiply(args[0], args[1], args[1].shape[-1])
        elif function is functional.embedding and is_placeholder(args[1]):
            _, frequencies = self._map(args[1], 1, args[1].shape[1])
            result = torch.sin((args[0][..., None] % 1009 + 1) * frequencies[0])
        else:
            result = function(*args, **kwargs)
        if function not in MATRIX_FUNCTIONS:
            for argument in _leaves((args, kwargs)):
                if id(argument) in self._owners and any(map(torch.is_tensor, _leaves(result))):  # not just its shape
                    self.used_directly |= self._owners[id(argument)]
        return result

    def _experts(
        self, module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        """All experts are alike, so that rounding cannot change a result by changing a route."""
        weights_of_an_expert = sum(each.numel() // len(each) for each in module.parameters(recurse=False))
        self.products += top_k_index.numel() * weights_of_an_expert
        scale = top_k_weights.sum(-1, keepdim=True).tanh()
        return self._multiply(hidden_states, module.down_proj, hidden_states.shape[-1]) * scale

    def _multiply(self, inputs: torch.Tensor, weight: torch.Tensor, width: int) -> torch.Tensor:
        """Each output is a weighted sum of two inputs."""
        self.products += inputs.numel() * width
        sources, factors = self._map(weight, inputs.shape[-1], width)
        return (inputs[..., sources] * factors).sum(-2)

    def _map(self, weight: torch.Tensor, depth: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
        if (key := (weight.data_ptr(), depth, width)) not in self._maps:
            sources = torch.randint(depth, (2, width), generator=self._random)
            self._maps[key] = sources, torch.rand(2, width, generator=self._random) * 2 - 1
        return self._maps[key]


def _leaves(value: Any) -> Iterator[Any]:
    """PyTorch's `tree_leaves` would take a third of a trace's time."""
    if isinstance(value, tuple | list | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _leaves(member)
    else:
        yield value
