"""A model in front of `llm`, for another name, dialect or transaction policy. It only relays, and loads no model.

Its config's parameters are `dialect` ("vllm" or "tensorrt_llm"), `model` (the one behind it, by default "llm") and
`exclude_input_in_output` (that input's default).
"""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from bulkhead.errors import ConfigError, RequestError, StoppedError
from bulkhead.server.outbox import Outbox
from bulkhead.server.relay import RelayClient
from bulkhead.server.startup import config_parameters, loading
from bulkhead.server.tensors import RequestInputs, Sender
from bulkhead_render.inputs import as_bool, shown

_DIALECTS = ("vllm", "tensorrt_llm")
_EXCLUDE = "exclude_input_in_output"


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        parameters = config_parameters(args)
        self._model = parameters.get("model", "llm")
        self._dialect = parameters.get("dialect", "vllm")
        self._decoupled = pb_utils.using_decoupled_model_transaction_policy(json.loads(args["model_config"]))
        with loading():
            where = f"{args['model_name']}/config.pbtxt"
            if self._dialect not in _DIALECTS:
                raise ConfigError(f"{where}: dialect must be {' or '.join(_DIALECTS)}, not {shown(self._dialect)}")
            try:
                self._excludes_input = as_bool(parameters.get(_EXCLUDE, False), _EXCLUDE)
            except RequestError as error:
                raise ConfigError(f"{where}: {error.reason}") from None
        self._relays: dict[str, RelayClient] = {}
        # Triton 2.51 lets go of a BLS response a moment after the call, on a thread without the GIL. Were that the
        # last reference, freeing the response's arrays there would crash the stub.
        self._answers: deque[Any] = deque(maxlen=512)
        self._outbox = Outbox()

    def execute(self, requests: Sequence[Any]) -> None:
        """Returns at once also where the model is not decoupled, so that no request waits for another."""
        for incoming in requests:
            request = self._outbox.open(Sender(incoming), incoming.request_id())
            with request.guard():
                inputs = replace(RequestInputs.of(incoming), dialect=self._dialect, decoupled=self._decoupled)
                if inputs.is_stop_order:
                    self._outbox.cancel_by_id(request)
                    continue
                if self._excludes_input:
                    rows = len(inputs.tensors.get("text_input", ())) or 1
                    inputs = replace(inputs, tensors={_EXCLUDE: np.ones(rows, dtype=bool), **inputs.tensors})
                self._relay().forward(inputs, request)

    def finalize(self) -> None:
        self._outbox.close()
        self._answers.clear()

    def _relay(self) -> RelayClient:
        """A probe for each request leaves it to Triton to choose the version and the instance."""
        probe = pb_utils.InferenceRequest(
            model_name=self._model,
            inputs=[pb_utils.Tensor("probe", np.array([True]))],
            requested_output_names=["status"],
        )
        answer, *_ = probe.exec(decoupled=True)
        self._answers.append(answer)
        if answer.has_error():
            raise StoppedError(answer.error().message().removeprefix(StoppedError.prefix))
        instance = json.loads(pb_utils.get_output_tensor_by_name(answer, "status").as_numpy()[0])["instance"]
        if instance not in self._relays:
            self._relays = {name: relay for name, relay in self._relays.items() if relay.alive}
            try:
                self._relays[instance] = RelayClient(instance)
            except OSError as error:
                raise StoppedError(f"the model {self._model!r} cannot be reached ({error.strerror})") from None
        return self._relays[instance]
