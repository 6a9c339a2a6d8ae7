"""Reading a Triton request and building its responses."""

import contextlib
import difflib
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from bulkhead.errors import TIERS, Failure, RequestError
from bulkhead.fairness.tenant import Tenant, user_name
from bulkhead.protocol.caller import CALLER_VARIABLE, Caller
from bulkhead_render.inputs import shown
from bulkhead_render.request.images import ImageSource

Tensors = dict[str, np.ndarray]

MAX_TENANT_LENGTH = 256
_SEPARATING = ("tenant", "cache_salt")
_CALLER_PARAMETER = os.environ.get(CALLER_VARIABLE)


@dataclass(frozen=True)
class RequestInputs:
    """A copy of a request, which Triton releases as soon as `execute` returns."""

    id: str
    tensors: Mapping[str, np.ndarray]
    parameters: Mapping[str, Any]
    wanted: frozenset[str]
    tenant: Tenant
    caller: Caller
    dialect: str = "vllm"
    """Or "tensorrt_llm". Like `decoupled`, it comes from the config of the model that was called."""
    decoupled: bool = True

    @classmethod
    def of(cls, request: Any) -> "RequestInputs":
        tensors = {tensor.name(): np.array(tensor.as_numpy()).ravel() for tensor in request.inputs()}
        try:
            request_id, parameters = request.request_id(), json.loads(request.parameters())
        except UnicodeDecodeError:
            raise RequestError("the request's id or one of its parameters is not UTF-8 text") from None
        # /generate sets the request's id from `id`, and passes it on as a parameter too.
        ours = {key: value for key, value in parameters.items() if key != "id" and not key.startswith("triton_")}
        caller = Caller.from_header(ours.pop(_CALLER_PARAMETER)) if _CALLER_PARAMETER in ours else Caller()
        _refuse_misspelt(ours)
        tenant = Tenant(_key_name(ours.pop("tenant", caller.key), caller), user_name(ours.pop("user", None)))
        return cls(request_id, tensors, ours, frozenset(request.requested_output_names()), tenant, caller)

    @property
    def size(self) -> int:
        """In bytes."""
        tensors = (sum(map(len, each)) if each.dtype == object else each.nbytes for each in self.tensors.values())
        return sum(tensors) + sum(len(value) for value in self.parameters.values() if isinstance(value, str))

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.tensors[name][0]) if name in self.tensors else default

    def text(self, name: str) -> str | None:
        return next(iter(self.texts(name)), None)

    def texts(self, name: str) -> list[str]:
        try:
            return [item.decode() for item in self.tensors.get(name, ())]
        except UnicodeDecodeError as error:
            raise RequestError(f"{name} is not UTF-8 text: {error.reason} at byte {error.start}") from None

    def images(self) -> list[ImageSource]:
        """An empty string is none."""
        texts = (item.decode(errors="replace").strip() for item in self.tensors.get("image", ()))
        return [ImageSource(f"image[{index}]", text) for index, text in enumerate(texts) if text]

    @property
    def is_stop_order(self) -> bool:
        """TensorRT-LLM's tensor or, where `stop` may also be a stop string, the boolean parameter with no prompt."""
        prompted = self.tensors.keys() & {"text_input", "chat_request", "input_ids", "embedding_request"}
        return self.flag("stop") or (self.parameters.get("stop") is True and not prompted)


class Sender:
    """The channel of a request that came through Triton. While it is kept, the model cannot be unloaded."""

    def __init__(self, request: Any) -> None:
        self._sender = request.get_response_sender()
        self.request_id = ""
        with contextlib.suppress(UnicodeDecodeError):  # `RequestInputs.of` refuses it
            self.request_id = request.request_id()
        self._wanted = frozenset(request.requested_output_names())

    def send(self, responses: Sequence[Tensors], final: bool) -> None:
        """FINAL goes with the last data, since a gRPC client is not told of a response that has only the flag."""
        for count, tensors in enumerate(responses, 1):
            flags = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if final and count == len(responses) else 0
            self._sender.send(response(tensors, self._wanted), flags=flags)

    def fail(self, error: Failure | None) -> None:
        self._sender.send(error_response(error, self.request_id), flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def is_cancelled(self) -> bool:
        return bool(self._sender.is_cancelled())


def _refuse_misspelt(parameters: Mapping[str, Any]) -> None:
    """Beside a tensor of settings, unknown parameters are ignored. One that was meant to keep prompts apart is not."""
    for key in itertools.islice(parameters, 64):
        if key not in _SEPARATING and (meant := difflib.get_close_matches(key[:32].lower(), _SEPARATING, 1, 0.8)):
            raise RequestError(f"unknown parameter {shown(key)}; did you mean {meant[0]!r}?")


def _key_name(value: object, caller: Caller) -> str:
    if len(name := str(value)) > MAX_TENANT_LENGTH:
        raise RequestError(f"tenant has {len(name)} characters; the limit is {MAX_TENANT_LENGTH}")
    if caller.key and name != caller.key:
        raise RequestError(f"tenant is {shown(name)}, but the API key is that of {shown(caller.key)}; leave it out")
    return name


def strings(*texts: str | bytes) -> np.ndarray:
    return np.array([text if isinstance(text, bytes) else text.encode() for text in texts], dtype=object)


def response(tensors: Tensors, wanted: frozenset[str]) -> Any:
    """Triton 2.51 corrupts memory when it discards an output, so it is given none that was not asked for."""
    return pb_utils.InferenceResponse([pb_utils.Tensor(name, tensors[name]) for name in tensors if name in wanted])


def error_response(error: Failure | None, request_id: str) -> Any:
    """None is a cancellation. The message ends with the id, since tritonclient's stream callback drops an error's."""
    if error is None:
        code, message = pb_utils.TritonError.CANCELLED, "Request cancelled"
    else:
        code, message = getattr(pb_utils.TritonError, TIERS[error.prefix].triton_code), str(error)
    if request_id:
        message += f" (request id {shown(request_id)})"
    message = message.encode(errors="backslashreplace").decode().replace("\0", "\\0")
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(message, code))
