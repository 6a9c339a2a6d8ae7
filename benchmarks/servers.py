"""Starting the servers that a benchmark measures, and weighing them."""

import contextlib
import http.client
import json
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import psutil

from bulkhead.launch.preflight import free_ports

HOST = "127.0.0.1"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Bulkhead:
    pid: int
    url: str
    triton_url: str
    grpc_address: str
    start_seconds: float

    def status(self, key: str = "none") -> dict:
        url, headers = f"{self.triton_url}/v2/models/llm/generate", {"x-api-key": key}
        with urllib.request.urlopen(urllib.request.Request(url, b'{"probe": true}', headers)) as response:
            return json.loads(json.load(response)["status"])


@contextlib.contextmanager
def started(command: Sequence[str], url: str, quiet: bool = False) -> Iterator[int]:
    """Runs `command` until the block ends, and gives its pid once it lists its models."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL if quiet else None) as process:
        try:
            while not _answers(f"{url}/v1/models"):
                if process.poll() is not None:
                    raise SystemExit(f"{command[0]} exited with status {process.returncode}")
                time.sleep(0.2)
            yield process.pid
        finally:
            process.terminate()


@contextlib.contextmanager
def bulkhead(model: str, flags: Sequence[str] = ()) -> Iterator[Bulkhead]:
    ports = dict(zip(("port", "http-port", "grpc-port", "metrics-port"), free_ports(4), strict=True))
    command = [sys.executable, "-m", "bulkhead", "serve", f"--model={model}", "--log-level=warning", *flags]
    url, begun = f"http://{HOST}:{ports['port']}", time.monotonic()
    with started([*command, *(f"--{flag}={port}" for flag, port in ports.items())], url) as pid:
        triton_url, grpc_address = f"http://{HOST}:{ports['http-port']}", f"{HOST}:{ports['grpc-port']}"
        yield Bulkhead(pid, url, triton_url, grpc_address, time.monotonic() - begun)


def memory_mb(pid: int) -> float:
    """Of a process and all below it, as proportional set size: a shared page counts once."""
    total, root = 0, psutil.Process(pid)
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e6


@contextlib.contextmanager
def memory_samples(pid: int, seconds: float = 3) -> Iterator[list[float]]:
    """Seldom, since reading a process's memory map costs both it and us time."""
    samples, stop = [], threading.Event()

    def watch() -> None:
        while not stop.wait(seconds):
            samples.append(memory_mb(pid))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        stop.set()
        samples.append(memory_mb(pid))


def _answers(url: str) -> bool:
    try:
        urllib.request.urlopen(url, timeout=5).close()
    except (OSError, http.client.HTTPException) as error:
        return getattr(error, "code", None) == http.HTTPStatus.UNAUTHORIZED
    return True
