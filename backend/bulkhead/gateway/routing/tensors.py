"""Triton's gRPC messages, packed by hand: a trip through NumPy would cost more than the rest of a chunk's way."""

from array import array
from collections.abc import Iterable, Mapping

from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

InputTensors = Mapping[str, bytes | bool | array | str]
"""A string, a flag or token ids. A `str` goes as a request parameter."""


def infer_request(model: str, request_id: str, inputs: InputTensors, outputs: Iterable[str]) -> ModelInferRequest:
    request = ModelInferRequest(model_name=model, id=request_id)
    for name, value in inputs.items():
        if isinstance(value, str):
            request.parameters[name].string_param = value
            continue
        if isinstance(value, bytes):
            datatype, length, raw = "BYTES", 1, len(value).to_bytes(4, "little") + value
        elif isinstance(value, bool):
            datatype, length, raw = "BOOL", 1, bytes([value])
        else:
            datatype, length, raw = "INT32", len(value), value.tobytes()
        request.inputs.add(name=name, datatype=datatype, shape=[length])
        request.raw_input_contents.append(raw)
    for name in outputs:
        request.outputs.add(name=name)
    return request


class OutputTensors:
    """One response of a worker."""

    def __init__(self, response: ModelInferResponse) -> None:
        self.final: bool = response.parameters["triton_final_response"].bool_param
        self._raw = {each.name: raw for each, raw in zip(response.outputs, response.raw_output_contents, strict=True)}

    def __contains__(self, name: str) -> bool:
        return name in self._raw

    def string(self, name: str) -> bytes:
        return self._raw[name][4:]

    def strings(self, name: str) -> list[str]:
        raw, end, texts = self._raw[name], 0, []
        while end < len(raw):
            start = end + 4
            end = start + int.from_bytes(raw[end:start], "little")
            texts.append(raw[start:end].decode())
        return texts

    def floats(self, name: str) -> array:
        """An FP32 tensor."""
        return array("f", self._raw[name])

    def count(self, name: str) -> int:
        """The sum of a UINT32 tensor."""
        return sum(array("I", self._raw[name]))
