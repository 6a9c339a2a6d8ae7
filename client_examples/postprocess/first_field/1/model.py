"""A post-processing step of your own: the first field of a JSON answer, in capitals."""

import json

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests: list) -> list:
        return [self._respond(request) for request in requests]

    def _respond(self, request: object) -> object:
        completion = json.loads(pb_utils.get_input_tensor_by_name(request, "chat_response").as_numpy()[0])
        try:  # an exception that left `execute` would fail the whole batch
            value = str(next(iter(json.loads(completion["choices"][0]["message"]["content"]).values())))
        except (AttributeError, KeyError, StopIteration, TypeError, ValueError):
            message = "first_field needs a whole JSON object: set response_format, and do not stream"
            return pb_utils.InferenceResponse(error=pb_utils.TritonError(message, pb_utils.TritonError.INVALID_ARG))
        return pb_utils.InferenceResponse([pb_utils.Tensor("value", np.array([value.upper().encode()], dtype=object))])
