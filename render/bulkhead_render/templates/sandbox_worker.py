"""The process in which requests' own templates run. It answers each line of JSON with another."""

import json
import os
import resource
import signal
import socket
import time
from dataclasses import asdict
from functools import lru_cache
from typing import Any

from bulkhead_render.errors import TemplateError
from bulkhead_render.templates.template import LocalTemplate

MEMORY_LIMIT = 512 << 20
OUTPUT_ALLOWANCE = 1 << 20
"""Characters that a template may write beyond four times the size of its input."""

_compiled = lru_cache(maxsize=16)(LocalTemplate)


def main(parent: socket.socket) -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT, MEMORY_LIMIT))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for line in parent.makefile("rb"):
        job = json.loads(line)
        if job["cpu_seconds"] is None:
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        # No handler is set, so the timer ends this process even in the middle of a native call.
        signal.setitimer(signal.ITIMER_PROF, job["cpu_seconds"] or 0)
        started = time.process_time()
        reply = _run(job, OUTPUT_ALLOWANCE + 4 * len(line))
        reply["cpu_seconds"] = time.process_time() - started
        signal.setitimer(signal.ITIMER_PROF, 0)
        parent.sendall(json.dumps(reply).encode() + b"\n")


def _run(job: dict[str, Any], output_limit: int) -> dict[str, Any]:
    try:
        template = _compiled(job["source"])
        if job["variables"] is None:
            return {"result": asdict(template.facts)}
        return {"result": template.render(job["variables"], output_limit)}
    except TemplateError as error:
        return {"error": error.reason}
