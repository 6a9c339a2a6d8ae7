"""Extract a pydantic model from text, over Triton's HTTP port.

usage: pydantic_schema.py [http://HOST:HTTP_PORT]
"""

import json
import sys
import urllib.request
from typing import Literal

from pydantic import BaseModel, Field


class Booking(BaseModel):
    guest: str = Field(max_length=40)
    nights: int = Field(ge=1, le=30)
    room: Literal["single", "double", "suite"]


url = sys.argv[1] if len(sys.argv) > 1 else "http://localhost:8000"
body = {
    "messages": [{"role": "user", "content": "As JSON: Ada Lovelace books a suite for 3 nights."}],
    "response_format": {
        "type": "json_schema",
        "json_schema": {"name": "booking", "schema": Booking.model_json_schema()},
    },
    "temperature": 0,
}
request = json.dumps({"chat_request": json.dumps(body)}).encode()
with urllib.request.urlopen(f"{url}/v2/models/llm/generate", request) as response:
    completion = json.loads(json.load(response)["chat_response"])
print(repr(Booking.model_validate_json(completion["choices"][0]["message"]["content"])))
