"""The `render` model: a chat request in; its ids, their count and the renderer's fingerprint out.

It renders with the settings of the engine that Triton would call, which that engine tells it through the relay.
"""

import contextlib
import re
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bulkhead.config.settings import Settings, load_settings, model_overrides, versions_of
from bulkhead.errors import ConfigError, RequestError, StoppedError
from bulkhead.protocol.prompt import cache_scope
from bulkhead.server.engines import Engines, repository_of
from bulkhead.server.intake import Intake, render_lane
from bulkhead.server.open_request import Built, OpenRequest
from bulkhead.server.outbox import Outbox
from bulkhead.server.startup import config_parameters, loading, settings_file
from bulkhead.server.tensors import RequestInputs, strings
from bulkhead.system import tune_collector
from bulkhead_render import ChatRequest, Renderer

_ANOTHER_MODELS_FILE = re.compile(r"\.\./\.\./([^/]+)/\d+/model\.json")


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        self._model = _followed_model(args)
        self._loaded: tuple[str, Renderer] | None = None
        """With the JSON of its settings."""
        self._loading = threading.Lock()
        with loading():
            # Until an engine runs, so that a server can count tokens without any weights.
            files = versions_of(Path(repository_of(args), self._model)) if self._model else [settings_file(args)]
            overrides = model_overrides(self._model) if self._model else {}
            settings = load_settings(files[-1], overrides) if files else None
            self._from_file = settings.model_dump_json() if settings else None
            self._engines = Engines(args, self._prepare)
            if settings and not settings.embeds():
                self._renderer(self._engines)
        self._outbox = Outbox()
        self._intake = Intake(
            self._render, lambda inputs, chat: render_lane(inputs, chat, self._renderer(self._engines))
        )
        tune_collector()

    def execute(self, requests: Sequence[Any]) -> None:
        """Returns at once, though the model is not decoupled, so that a slow template holds nobody up."""
        self._outbox.open_all(requests, self._intake.submit)

    def is_ready(self) -> bool:
        """Triton calls this from 26.03 on."""
        return self._settings(self._engines) is not None

    def finalize(self) -> None:
        self._engines.close()
        self._intake.close()
        self._outbox.close()
        if self._loaded:
            self._loaded[1].close()

    def _settings(self, engines: Engines) -> str | None:
        serving = engines.serving(self._model) if self._model else []
        return serving[-1].greeting.settings if serving else self._from_file

    def _renderer(self, engines: Engines) -> Renderer:
        with self._loading:
            if not (text := self._settings(engines)):
                raise StoppedError(f"the model {self._model!r}, whose prompts this one renders, is not running")
            if not self._loaded or self._loaded[0] != text:
                if (settings := Settings.model_validate_json(text)).embeds():
                    raise RequestError(f"{settings.model!r} is an embedding model, which has no chat template")
                self._loaded = text, settings.renderer()
            return self._loaded[1]

    def _prepare(self, engines: Engines) -> None:
        """Spares the next request the wait for a tokenizer. If this fails, that request gets the error."""
        with contextlib.suppress(ConfigError, RequestError, StoppedError):
            self._renderer(engines)

    def _render(self, inputs: RequestInputs, chat: ChatRequest | None, request: OpenRequest) -> None:
        renderer = self._renderer(self._engines)
        if inputs.flag("estimate"):
            prompt = renderer.estimate(chat or "")
        else:
            cache_salt = inputs.parameters.get("cache_salt") or (chat and chat.body.get("cache_salt"))
            prompt = renderer.render(chat or "", cache_scope(inputs.tenant, cache_salt))
        tensors = {
            "input_ids": np.array(prompt.token_ids, dtype=np.int32),
            "num_input_tokens": np.array([len(prompt.token_ids)], dtype=np.uint32),
            "exact": np.array([prompt.exact]),
            "fingerprint": strings(renderer.fingerprint),
        }
        request.emit(Built(final=True, responses=[tensors]))


def _followed_model(args: Mapping[str, str]) -> str | None:
    """None where it has a settings file of its own."""
    parameters = config_parameters(args)
    if found := _ANOTHER_MODELS_FILE.fullmatch(parameters.get("settings", "")):
        return found[1]
    if "model" not in parameters and ("settings" in parameters or settings_file(args).exists()):
        return None
    return parameters.get("model", "llm")
