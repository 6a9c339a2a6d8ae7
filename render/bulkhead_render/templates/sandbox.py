"""Runs requests' own templates where they can be stopped.

A job starts in a warm helper at normal priority, with a small budget of CPU time. If it uses that up, it starts again
in a helper of its own at idle priority, where it neither takes the engine's cores nor holds up quick templates.
"""

import json
import signal
import threading
import time
from typing import Any

from bulkhead_render.child import PythonChild
from bulkhead_render.errors import TemplateError
from bulkhead_render.templates.template import TemplateFacts

DEADLINE_SECONDS = 2.0
_QUICK_CPU_SECONDS = 0.5  # the largest real templates take 0.2 s to compile
_QUICK_WAIT_SECONDS = 30.0  # CPU time bounds a quick job; this only bounds the wait for a helper that gets none
_QUICK_HELPERS = 2
_SLOW_HELPERS = 4


class _OutOfTime(Exception):
    pass


class _Helper(PythonChild):
    def __init__(self) -> None:
        super().__init__("bulkhead_render.templates.sandbox_worker")

    def ask(self, job: dict[str, Any], seconds: float) -> dict[str, Any]:
        self.socket.settimeout(max(seconds, 0.001))
        try:
            self.socket.sendall(json.dumps(job).encode() + b"\n")
            with self.socket.makefile("rb") as replies:
                line = replies.readline()
        except TimeoutError:
            raise _OutOfTime from None
        except ConnectionError:
            line = b""
        if line.endswith(b"\n"):
            return json.loads(line)
        if (status := self.process.wait()) == -signal.SIGPROF:
            raise _OutOfTime
        raise TemplateError(f"the process that ran the template ended with status {status}")

    def stop(self) -> None:
        self.kill()
        # On a busy machine an idle-priority process is slow even to die, and the request should not wait for that.
        threading.Thread(target=self.process.wait, daemon=True).start()


class Sandbox:
    """Safe to use from several threads. It starts no process until a job comes."""

    def __init__(self) -> None:
        self._quick = threading.Semaphore(_QUICK_HELPERS)
        self._slow = threading.Semaphore(_SLOW_HELPERS)
        self._lock = threading.Lock()
        self._warm: list[_Helper] = []
        self._closed = False

    def run(self, job: dict[str, Any], seconds: float) -> tuple[dict[str, Any], float]:
        """The helper's reply, and how many of the `seconds` are left. A quick job is charged only its CPU time."""
        if seconds > DEADLINE_SECONDS - _QUICK_CPU_SECONDS:
            try:
                with self._quick:
                    reply = self._run_quickly(job)
                return reply, seconds - reply["cpu_seconds"]
            except _OutOfTime:
                seconds -= _QUICK_CPU_SECONDS
        deadline = time.monotonic() + seconds
        return self._run_slowly(job, deadline), deadline - time.monotonic()

    def close(self) -> None:
        """End the idle helpers. A busy one ends with its job."""
        with self._lock:
            self._closed = True
            while self._warm:
                self._warm.pop().stop()

    def _run_quickly(self, job: dict[str, Any]) -> dict[str, Any]:
        helper = self._warm_helper() or _Helper()
        try:
            reply = helper.ask({**job, "cpu_seconds": _QUICK_CPU_SECONDS}, _QUICK_WAIT_SECONDS)
        except BaseException:
            helper.stop()
            raise
        with self._lock:
            if self._closed:
                helper.stop()
            else:
                self._warm.append(helper)
        return reply

    def _warm_helper(self) -> _Helper | None:
        with self._lock:
            while self._warm:
                if (helper := self._warm.pop()).alive:
                    return helper
                helper.stop()
        return None

    def _run_slowly(self, job: dict[str, Any], deadline: float) -> dict[str, Any]:
        too_slow = {"error": f"the template passed its time limit of {DEADLINE_SECONDS:g} s"}
        if (seconds := deadline - time.monotonic()) <= 0 or not self._slow.acquire(timeout=seconds):
            return too_slow
        helper = None
        try:
            helper = _Helper()
            return helper.ask({**job, "cpu_seconds": None}, deadline - time.monotonic())
        except _OutOfTime:
            return too_slow
        finally:
            self._slow.release()
            if helper:
                helper.stop()


class SandboxedTemplate:
    """One request's template. Even parsing it happens in the sandbox, since Jinja computes constants as it compiles."""

    def __init__(self, source: str, sandbox: Sandbox) -> None:
        self._source = source
        self._sandbox = sandbox
        self._seconds_left = DEADLINE_SECONDS
        self.facts = TemplateFacts(**self._run(None))

    def render(self, variables: dict[str, Any]) -> str:
        return self._run(variables)

    def _run(self, variables: dict[str, Any] | None) -> Any:
        """All runs for the request share the time limit."""
        job = {"source": self._source, "variables": variables}
        reply, self._seconds_left = self._sandbox.run(job, self._seconds_left)
        if "error" in reply:
            raise TemplateError(reply["error"])
        return reply["result"]
