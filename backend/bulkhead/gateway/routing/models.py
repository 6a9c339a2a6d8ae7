"""The models behind the gateway, and which of them a request names."""

import difflib
import math
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bulkhead.errors import RequestError
from bulkhead.gateway.http.failures import HttpError
from bulkhead.gateway.http.request import HttpRequest
from bulkhead.gateway.routing.dispatch import Dispatcher
from bulkhead.gateway.routing.pool import WorkerPool
from bulkhead.gateway.routing.router import RoutedPrompt
from bulkhead.gateway.routing.tensors import InputTensors, OutputTensors
from bulkhead.protocol.prompt import prefix_salt
from bulkhead.protocol.tokens import token_bytes
from bulkhead_render import Renderer
from bulkhead_render.inputs import as_text, shown

_LISTED_NAMES = 8


@dataclass(frozen=True, eq=False)
class ServedModel:
    names: Sequence[str]
    """What it answers to, its main name first."""
    renderer: Renderer | None
    """None for an embedding model."""
    pool: WorkerPool

    @property
    def adapters(self) -> list[str]:
        """Also those of a worker that is down, so that their requests are told to try again."""
        return list(dict.fromkeys(name for worker in self.pool.workers for name in worker.adapters))

    @property
    def fingerprint(self) -> str:
        return self.renderer.fingerprint if self.renderer else ""

    @property
    def context_length(self) -> int | None:
        """The least of its healthy workers', or else what its config and settings say."""
        if lengths := [worker.status["max_model_len"] for worker in self.pool.healthy]:
            return int(min(lengths))
        return int(self.renderer.served_context) if self.renderer and self.renderer.served_context < math.inf else None

    def system_fingerprints(self, name: str) -> list[str]:
        """Of its healthy workers, for one of its names or adapters."""
        if name not in self.names:
            return sorted({worker.adapters[name] for worker in self.pool.healthy if name in worker.adapters})
        return sorted({worker.status["system_fingerprint"] for worker in self.pool.healthy})

    @cached_property
    def token_bytes(self) -> list[bytes]:
        return token_bytes(self.renderer.tokenizer) if self.renderer else []


@dataclass(frozen=True)
class ChosenModel:
    """The model, and perhaps the adapter, of one request."""

    name: str
    """As the request gave it, or the adapter's."""
    served: ServedModel
    dispatcher: Dispatcher
    adapter: str = ""

    @property
    def renderer(self) -> Renderer:
        assert self.served.renderer
        return self.served.renderer

    def salt(self, request: HttpRequest, cache_salt: object) -> bytes:
        """For the router's hashes, which must keep apart all that the workers' prefix caches do."""
        return prefix_salt(request.tenant.key, cache_salt, self.adapter.encode())

    def send(
        self, request: HttpRequest, inputs: InputTensors, ids: RoutedPrompt | None = None, outputs: Sequence[str] = ()
    ) -> AsyncGenerator[OutputTensors, None]:
        return self.dispatcher.send(request, inputs, ids, outputs, self.adapter)


class Catalogue:
    def __init__(self, models: Mapping[ServedModel, Dispatcher]) -> None:
        """The first is the default."""
        self.models = list(models)
        self._dispatchers = models

    def names(self) -> dict[str, ServedModel]:
        """With the adapters'. Where two models have one name, it is the first one's."""
        names: dict[str, ServedModel] = {}
        for model in self.models:
            for name in (*model.names, *model.adapters):
                names.setdefault(name, model)
        return names

    def choose(self, request: HttpRequest, fields: Mapping[str, Any], embeds: bool | None) -> ChosenModel:
        """`embeds` says which kind of model the route takes, or None for either. The first such is the default."""
        suitable = [model for model in self.models if embeds in (None, model.renderer is None)]
        lora_name = as_text(fields.get("lora_name") or "", "lora_name")
        with_adapter = [model for model in suitable if lora_name and lora_name in model.adapters]
        name = as_text(fields.get("model") or (with_adapter or suitable or self.models)[0].names[0], "model")
        model = next((model for model in self.models if name in model.names), None) or self.names().get(name)
        if not model:
            served = _listed([each for each, model in self.names().items() if model in (suitable or self.models)], name)
            raise HttpError(404, "model_not_found", f"The model {shown(name)} does not exist; this server has {served}")
        if model not in suitable:
            kind = "a language model" if model.renderer else "an embedding model"
            advice = f"use {suitable[0].names[0]!r}" if suitable else "serve a suitable one too, with a second --model"
            raise RequestError(f"{shown(name)} is {kind}, which {request.route} does not take; {advice}")
        adapter = _adapter(model, name, lora_name)
        request.model = adapter or model.names[0]
        return ChosenModel(adapter or name, model, self._dispatchers[model], adapter)


def _adapter(model: ServedModel, name: str, lora_name: str) -> str:
    if name not in model.names:
        if lora_name not in ("", name):
            raise RequestError(f"model is the adapter {shown(name)}, but lora_name is {shown(lora_name)}")
        return name
    if lora_name and lora_name not in model.adapters:
        known = f"the adapters {_listed(model.adapters, lora_name)}" if model.adapters else "no adapters"
        raise RequestError(f"lora_name is {shown(lora_name)}, but {shown(name)} has {known}")
    return lora_name


def _listed(names: list[str], misspelt: str) -> str:
    """Of many, those that are most like it."""
    if len(names) <= _LISTED_NAMES:
        return ", ".join(map(repr, names))
    nearest = difflib.get_close_matches(misspelt[:128], names, _LISTED_NAMES, cutoff=0)
    return f"{', '.join(map(repr, nearest))} and {len(names) - len(nearest)} more"
