"""The `llm` model as Triton's backend `vllm`, whose models have only a `model.json` and a config without tensors."""

import json
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import triton_python_backend_utils as pb_utils

from bulkhead.errors import ConfigError
from bulkhead.server import llm
from bulkhead.server.startup import loading

_BUILT_IN = "model_repository/llm/config.pbtxt"


class TritonPythonModel(llm.TritonPythonModel):
    @classmethod
    def auto_complete_config(cls, config: Any) -> Any:
        """It gets the tensors of the built-in `llm` that it does not declare."""
        from google.protobuf import text_format
        from tritonclient.grpc.model_config_pb2 import DataType, ModelConfig

        built_in = text_format.Parse(files("bulkhead").joinpath(_BUILT_IN).read_text(), ModelConfig())
        declared = config.as_dict()
        for kind, add in (("input", config.add_input), ("output", config.add_output)):
            names = {tensor["name"] for tensor in declared[kind]}
            for tensor in getattr(built_in, kind):
                if tensor.name not in names:
                    add({"name": tensor.name, "data_type": DataType.Name(tensor.data_type), "dims": list(tensor.dims)})
        for tensor in declared["input"]:  # also a declared `text_input`, which a chat or a probe does not have
            tensor["optional"] = True
        config.set_model_transaction_policy({"decoupled": True})
        config.set_max_batch_size(0)
        return config

    def initialize(self, args: Mapping[str, str]) -> None:
        if not pb_utils.using_decoupled_model_transaction_policy(json.loads(args["model_config"])):
            with loading():
                raise ConfigError(
                    f"{args['model_name']} must complete its own config; start Triton without "
                    "--disable-auto-complete-config"
                )
        super().initialize(args)
