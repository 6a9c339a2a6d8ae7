"""The `render` model: a chat request in; its ids, their count and the renderer's fingerprint out."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bulkhead.server.intake import Intake
from bulkhead.server.open_request import Built, OpenRequest
from bulkhead.server.outbox import Outbox
from bulkhead.server.startup import loading, model_settings
from bulkhead.server.tensors import RequestInputs, Sender, strings
from bulkhead_render import ChatRequest


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with loading():
            self._renderer = model_settings(args).renderer()
        self._outbox = Outbox()
        self._intake = Intake(self._render, self._renderer.images is not None)

    def execute(self, requests: Sequence[Any]) -> None:
        """Returns at once, though the model is not decoupled, so that a slow template holds nobody up."""
        for incoming in requests:
            request = self._outbox.open(Sender(incoming), incoming.request_id())
            with request.guard():
                self._intake.submit(RequestInputs.of(incoming), request)

    def finalize(self) -> None:
        self._intake.close()
        self._outbox.close()
        self._renderer.close()

    def _render(self, inputs: RequestInputs, chat: ChatRequest | None, request: OpenRequest) -> None:
        render = self._renderer.estimate if inputs.flag("estimate") else self._renderer.render
        prompt = render(chat or "")
        tensors = {
            "input_ids": np.array(prompt.token_ids, dtype=np.int32),
            "num_input_tokens": np.array([len(prompt.token_ids)], dtype=np.uint32),
            "exact": np.array([prompt.exact]),
            "fingerprint": strings(self._renderer.fingerprint),
        }
        request.emit(Built(final=True, responses=[tensors]))
