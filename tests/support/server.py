"""A real Triton server, and clients for it."""

import json
import queue
import re
import urllib.error
import urllib.request
from contextlib import contextmanager

import numpy as np
import psutil
import tritonclient.grpc as grpc
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

from bulkhead.launch.endpoints import Endpoints
from bulkhead.launch.preflight import free_ports
from bulkhead.launch.repository import REPOSITORY
from bulkhead.launch.triton import Triton
from support import SMOL


def inputs_of(tensors):
    """A dict is sent as its JSON text, a list as token ids, an array as it is."""
    inputs = []
    for name, value in tensors.items():
        if isinstance(value, dict | str | bytes):
            text = json.dumps(value) if isinstance(value, dict) else value
            value = np.array([text if isinstance(text, bytes) else text.encode()], dtype=object)
        elif not isinstance(value, np.ndarray):
            value = np.array(value, dtype=np.int32) if isinstance(value, list) else np.array([value])
        inputs.append(grpc.InferInput(name, value.shape, np_to_triton_dtype(value.dtype)).set_data_from_numpy(value))
    return inputs


def samples_of(page):
    return [sample for family in text_string_to_metric_families(page.read().decode()) for sample in family.samples]


class Server:
    def __init__(self, triton, endpoints):
        self.triton = triton
        self.endpoints = endpoints
        self.url = f"http://127.0.0.1:{endpoints.http}"
        self.grpc_address = f"127.0.0.1:{endpoints.grpc}"

    def post(self, path, body):
        """The status and the text of the answer."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            with urllib.request.urlopen(self.url + path, data, timeout=120) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def generate(self, body, model="llm"):
        status, text = self.post(f"/v2/models/{model}/generate", body)
        return status, json.loads(text)

    def chat(self, body, model="llm"):
        """The status, and the completion or the error's message."""
        status, answer = self.generate({"chat_request": json.dumps(body)}, model)
        return status, json.loads(answer["chat_response"]) if status == 200 else answer["error"]

    def status(self):
        return json.loads(self.generate({"probe": True})[1]["status"])

    def samples(self):
        with urllib.request.urlopen(f"http://127.0.0.1:{self.endpoints.metrics}/metrics") as page:
            return samples_of(page)

    def metric(self, name):
        return sum(sample.value for sample in self.samples() if sample.name == name)

    def is_idle(self):
        status = self.status()
        return not any(status[key] for key in ("blocks_used", "matchers", "senders", "waiting", "running"))

    @contextmanager
    def stream(self, cancel=False):
        """A gRPC client with an open stream, and the queue of its (result, error) pairs."""
        answers = queue.SimpleQueue()
        with grpc.InferenceServerClient(self.grpc_address) as client:
            client.start_stream(lambda result, error: answers.put((result, error)))
            try:
                yield client, answers
            except BaseException:
                client.stop_stream(cancel_requests=True)
                raise
            client.stop_stream(cancel_requests=cancel)  # Triton 2.51 may leak a request that is cancelled as it ends

    def infer(self, tensors, model="llm", **options):
        """Every response to one gRPC request, each a dict of lists. An error is raised."""
        responses = []
        with self.stream() as (client, answers):
            client.async_stream_infer(model, inputs_of(tensors), enable_empty_final_response=True, **options)
            while True:
                result, error = answers.get(timeout=120)
                if error:
                    break
                raw = result.get_response()
                if raw.outputs:
                    arrays = {output.name: result.as_numpy(output.name).ravel().tolist() for output in raw.outputs}
                    responses.append({name: [_text(x) for x in values] for name, values in arrays.items()})
                if raw.parameters["triton_final_response"].bool_param:
                    return responses
        raise error


def _text(value):
    return value.decode() if isinstance(value, bytes) else value


@contextmanager
def running(repository=REPOSITORY, flags=(), **settings):
    endpoints = Endpoints("127.0.0.1", *free_ports(3))
    triton = Triton(repository, endpoints, {"model": SMOL, **settings}, flags)
    try:
        triton.wait_until_ready()
        yield Server(triton, endpoints)
    finally:
        triton.stop()


def stub_of(server, model):
    stubs = psutil.Process(server.triton.process.pid).children()
    return next(stub for stub in stubs if re.search(rf"/{model}/\d+/model\.py", " ".join(stub.cmdline())))
