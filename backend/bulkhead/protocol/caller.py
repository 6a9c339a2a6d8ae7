"""What the ports of `bulkhead serve` tell the models about the call that a request came in."""

import json
from typing import NamedTuple

CALLER_VARIABLE = "BULKHEAD_CALLER_PARAMETER"
"""The environment variable that names the request parameter. The name is a secret, so that no client can send it."""
CALLER_PREFIX = "bulkhead-caller-"


class Caller(NamedTuple):
    call: str = ""
    """An id of the HTTP request or the gRPC call."""
    key: str = ""
    """The name of the API key that it had, where the server has keys."""
    has_left: bool = False
    """With `stop`: end all that this call began."""

    def as_header(self) -> str:
        return json.dumps(self)

    @classmethod
    def from_header(cls, text: str) -> "Caller":
        return cls(*json.loads(text))
