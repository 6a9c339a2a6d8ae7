"""Send good and bad requests together on one gRPC stream. Each bad one fails alone.

usage: mixed_batch.py [HOST:GRPC_PORT]      (the server needs --trust-request-chat-template for the last one)
"""

import json
import queue
import re
import sys

import numpy as np
import tritonclient.grpc as grpc


def extraction(text: str, age: dict, **extra: str) -> dict:
    fields = {"name": {"type": "string", "maxLength": 30}, "age": age}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    return {
        "messages": [{"role": "user", "content": f"Give the name and age as JSON: {text}"}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "person", "schema": schema}},
        "temperature": 0,
        **extra,
    }


AGE = {"type": "integer", "minimum": 0, "maximum": 120}
REQUESTS = {
    "ada": extraction("Ada Lovelace was 36.", AGE),
    "bad-schema": extraction("Alan Turing was 41.", {"type": "whole number"}),
    "grace": extraction("Grace Hopper was 85.", AGE),
    "bad-template": extraction("Emmy Noether was 53.", AGE, chat_template="{% for m in messages %}{{ m.content }}"),
}


def main(address: str) -> None:
    responses = queue.SimpleQueue()
    with grpc.InferenceServerClient(address) as client:
        client.start_stream(lambda result, error: responses.put((result, error)))
        for name, body in REQUESTS.items():
            request = grpc.InferInput("chat_request", [1], "BYTES")
            request.set_data_from_numpy(np.array([json.dumps(body).encode()], dtype=object))
            client.async_stream_infer("llm", [request], request_id=name)
        for _ in REQUESTS:
            result, error = responses.get()
            if error:  # the callback is not told an error's request id, so the message ends with it
                message, name = re.fullmatch(r"(.*?)(?: \(request id '(.*)'\))?", error.message(), re.DOTALL).groups("")
                print(f"{name:<13} error  {message}")
            else:
                answer = json.loads(result.as_numpy("chat_response")[0])["choices"][0]["message"]["content"]
                print(f"{result.get_response().id:<13} ok     {answer}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "localhost:8001")
