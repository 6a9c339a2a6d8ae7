"""The `bulkhead` command as a user runs it, and a plain HTTP client for its gateway."""

import http.client
import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from support import SMOL, eventually
from support.server import free_ports, samples_of

BULKHEAD = [sys.executable, "-P", "-m", "bulkhead"]


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def chat(text="Hi", **fields):
    return {"model": "llm", "messages": [{"role": "user", "content": text}], "max_tokens": 4, "temperature": 0} | fields


def data_of(lines):
    """The payloads of server-sent events."""
    payloads = [line[6:].strip() for line in lines if line.startswith(b"data: ")]
    return [payload.decode() if payload == b"[DONE]" else json.loads(payload) for payload in payloads]


class Command:
    def __init__(self, process, ports, log_path, key):
        self.process = process
        self.ports, self.port = ports, ports[0]
        self.url = f"http://127.0.0.1:{self.port}"
        self.key = key
        self._log_path = log_path

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_until_ready(self):
        eventually(lambda: "  curl " in self.log or self.process.poll() is not None, 180)
        assert self.process.poll() is None, self.log
        return self

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def send(self, path, body=None, headers=None):
        """The connection, with the request sent and nothing read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {self.key}"} if headers is None and self.key else headers or {}
        connection.request("GET" if body is None else "POST", path, data, headers | {"Connection": "close"})
        return connection

    def open(self, path, body=None, headers=None):
        return self.send(path, body, headers).getresponse()

    def call(self, path, body=None, headers=None):
        with self.open(path, body, headers) as response:
            return response.status, json.load(response)

    def chat(self, body):
        return self.call("/v1/chat/completions", body)

    def samples(self):
        with self.open("/metrics") as response:
            return samples_of(response)

    def metric(self, name, **labels):
        return sum(
            sample.value
            for sample in self.samples()
            if sample.name == f"bulkhead_gateway_{name}" and labels.items() <= sample.labels.items()
        )


@contextmanager
def started(command, *flags, key=None, model=SMOL, folder=None):
    """In a process group of its own, as in a terminal."""
    names = ("--port", "--http-port", "--grpc-port", "--metrics-port")[: 4 if command == "serve" else 1]
    ports = free_ports(len(names))
    port_flags = [f"{name}={port}" for name, port in zip(names, ports, strict=True)]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [*BULKHEAD, command, *([f"--model={model}"] if model else []), *port_flags, *flags],
            cwd=folder,
            stdout=log,
            stderr=log,
            env=os.environ | {"BULKHEAD_API_KEY": key or ""},
            process_group=0,
        )
        try:
            yield Command(process, ports, Path(log.name), key)
        finally:
            process.terminate()
            process.wait(90)
