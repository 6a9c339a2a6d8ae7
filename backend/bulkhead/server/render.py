"""The `render` model: a chat request in; its ids, their count and the renderer's fingerprint out."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bulkhead.server.intake import Intake
from bulkhead.server.outbox import Built, OpenRequest, Outbox
from bulkhead.server.startup import loading, model_settings
from bulkhead.server.tensors import RequestInputs, Sender, strings


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with loading():
            self._renderer = model_settings(args).renderer()
        self._outbox = Outbox()
        self._intake = Intake(self._render)

    def execute(self, requests: Sequence[Any]) -> None:
        """Returns at once, though the model is not decoupled, so that a slow template holds nobody up."""
        for request in requests:
            exchange = self._outbox.open(Sender(request), request.request_id())
            with exchange.guard():
                self._intake.submit(RequestInputs.of(request), exchange)

    def finalize(self) -> None:
        self._intake.close()
        self._outbox.close()
        self._renderer.close()

    def _render(self, inputs: RequestInputs, exchange: OpenRequest) -> None:
        render = self._renderer.estimate if inputs.flag("estimate") else self._renderer.render
        prompt = render(inputs.text("chat_request") or "")
        tensors = {
            "input_ids": np.array(prompt.token_ids, dtype=np.int32),
            "num_input_tokens": np.array([len(prompt.token_ids)], dtype=np.uint32),
            "exact": np.array([prompt.exact]),
            "fingerprint": strings(self._renderer.fingerprint),
        }
        exchange.emit(Built(final=True, responses=[tensors]))
