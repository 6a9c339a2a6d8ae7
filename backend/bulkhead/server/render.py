"""The `render` model: a chat request in; its ids, their count and the renderer's fingerprint out."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bulkhead.errors import InternalError, RenderError
from bulkhead.server.startup import loading, model_settings
from bulkhead.server.tensors import Inputs, error_response, response, strings

log = logging.getLogger(__name__)


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with loading():
            self._renderer = model_settings(args).renderer()

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def finalize(self) -> None:
        self._renderer.close()

    def _respond(self, request: Any) -> Any:
        try:
            inputs = Inputs.of(request)
            render = self._renderer.estimate if inputs.flag("estimate") else self._renderer.render
            prompt = render(inputs.text("chat_request") or "")
            tensors = {
                "input_ids": np.array(prompt.token_ids, dtype=np.int32),
                "num_input_tokens": np.array([len(prompt.token_ids)], dtype=np.uint32),
                "exact": np.array([prompt.exact]),
                "fingerprint": strings(self._renderer.fingerprint),
            }
            return response(tensors, inputs.wanted)
        except RenderError as error:
            return error_response(error, request.request_id())
        except Exception as error:
            log.exception("A request could not be rendered")
            return error_response(InternalError(f"rendering failed ({type(error).__name__})"), request.request_id())
