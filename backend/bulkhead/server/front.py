"""A model in front of `llm`, for another name, dialect or transaction policy. It only relays, and loads no model.

Its config's parameters are `dialect` ("vllm" or "tensorrt_llm"), `model` (the one behind it, by default "llm") and
`exclude_input_in_output` (that input's default).
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from bulkhead.errors import ConfigError, RequestError
from bulkhead.server.engines import Engines
from bulkhead.server.open_request import OpenRequest
from bulkhead.server.outbox import Outbox
from bulkhead.server.startup import config_parameters, loading
from bulkhead.server.tensors import RequestInputs
from bulkhead.system import tune_collector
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
            self._engines = Engines(args)
        self._outbox = Outbox()
        tune_collector()

    def execute(self, requests: Sequence[Any]) -> None:
        """Returns at once also where the model is not decoupled, so that no request waits for another."""
        self._outbox.open_all(requests, self._relay)

    def _relay(self, inputs: RequestInputs, request: OpenRequest) -> None:
        inputs = replace(inputs, dialect=self._dialect, decoupled=self._decoupled)
        if inputs.is_stop_order:
            self._engines.stop(inputs, request)
            return
        if self._excludes_input:
            rows = len(inputs.tensors.get("text_input", ())) or 1
            inputs = replace(inputs, tensors={_EXCLUDE: np.ones(rows, dtype=bool), **inputs.tensors})
        self._engines.choose(self._model).forward(inputs, request)

    def is_ready(self) -> bool:
        """Triton calls this from 26.03 on."""
        return self._engines.is_ready(self._model)

    def finalize(self) -> None:
        self._engines.close()
        self._outbox.close()
