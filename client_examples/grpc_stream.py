"""Stream a guided answer over gRPC with tritonclient.

usage: grpc_stream.py [HOST:GRPC_PORT]
"""

import json
import queue
import sys

import numpy as np
import tritonclient.grpc as grpc

address = sys.argv[1] if len(sys.argv) > 1 else "localhost:8001"
body = {
    "messages": [{"role": "user", "content": "Which are the three primary colours?"}],
    "structured_outputs": {"regex": "They are [a-z]{3,8}, [a-z]{3,8},? and [a-z]{3,8}[.]"},
    "temperature": 0,
    "stream": True,
}
request = grpc.InferInput("chat_request", [1], "BYTES")
request.set_data_from_numpy(np.array([json.dumps(body).encode()], dtype=object))

responses = queue.SimpleQueue()
with grpc.InferenceServerClient(address) as client:
    client.start_stream(lambda result, error: responses.put((result, error)))
    client.async_stream_infer("llm", [request], outputs=[grpc.InferRequestedOutput("chat_response")])
    while True:
        result, error = responses.get()
        if error:
            sys.exit(error.message())
        chunk = json.loads(result.as_numpy("chat_response")[0])
        print(chunk["choices"][0]["delta"].get("content", ""), end="", flush=True)
        if result.get_response().parameters["triton_final_response"].bool_param:
            break
print()
