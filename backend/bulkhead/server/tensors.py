"""Reading a Triton request and building its responses."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from bulkhead.errors import Failure, InternalError, RenderError, RequestError
from bulkhead_render.inputs import shown

Tensors = dict[str, np.ndarray]


@dataclass(frozen=True)
class Inputs:
    """A copy of a request, which Triton releases as soon as `execute` returns."""

    id: str
    tensors: Mapping[str, np.ndarray]
    parameters: Mapping[str, Any]
    wanted: frozenset[str]

    @classmethod
    def of(cls, request: Any) -> "Inputs":
        tensors = {tensor.name(): np.array(tensor.as_numpy()).ravel() for tensor in request.inputs()}
        parameters = json.loads(request.parameters())
        ours = {key: value for key, value in parameters.items() if not key.startswith("triton_")}
        return cls(request.request_id(), tensors, ours, frozenset(request.requested_output_names()))

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.tensors[name][0]) if name in self.tensors else default

    def text(self, name: str) -> str | None:
        try:
            return self.tensors[name][0].decode() if name in self.tensors else None
        except UnicodeDecodeError as error:
            raise RequestError(f"{name} is not UTF-8 text: {error.reason} at byte {error.start}") from None


def strings(*texts: str) -> np.ndarray:
    return np.array([text.encode() for text in texts], dtype=object)


def response(tensors: Tensors, wanted: frozenset[str]) -> Any:
    """Triton 2.51 corrupts memory when it discards an output, so it is given none that was not asked for."""
    return pb_utils.InferenceResponse([pb_utils.Tensor(name, tensors[name]) for name in tensors if name in wanted])


def error_response(error: Failure | None, request_id: str) -> Any:
    """None is a cancellation. The message ends with the id, since tritonclient's stream callback drops an error's."""
    if error is None:
        code, message = pb_utils.TritonError.CANCELLED, "Request cancelled"
    elif isinstance(error, RenderError):
        code, message = pb_utils.TritonError.INVALID_ARG, str(error)
    else:
        code = pb_utils.TritonError.INTERNAL if isinstance(error, InternalError) else pb_utils.TritonError.UNAVAILABLE
        message = str(error)
    if request_id:
        message += f" (request id {shown(request_id)})"
    message = message.encode(errors="backslashreplace").decode().replace("\0", "\\0")
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(message, code))
