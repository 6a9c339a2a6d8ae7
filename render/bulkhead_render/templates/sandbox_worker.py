"""The process in which requests' own templates run. It answers each JSON line on stdin with one on stdout."""

import fcntl
import json
import os
import resource
import signal
import sys
from dataclasses import asdict
from functools import lru_cache
from typing import Any

from bulkhead_render.errors import TemplateError
from bulkhead_render.templates.template import LocalTemplate

MEMORY_LIMIT = 512 << 20
OUTPUT_ALLOWANCE = 1 << 20
"""Characters that a template may write beyond four times the size of its input."""

_compiled = lru_cache(maxsize=16)(LocalTemplate)


def main(lifeline: str) -> None:
    _die_with_parent(int(lifeline))
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT, MEMORY_LIMIT))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for line in sys.stdin.buffer:
        job = json.loads(line)
        if job["cpu_seconds"] is None:
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        # No handler is set, so the timer ends this process even in the middle of a native call.
        signal.setitimer(signal.ITIMER_PROF, job["cpu_seconds"] or 0)
        reply = _run(job, OUTPUT_ALLOWANCE + 4 * len(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), flush=True)


def _die_with_parent(lifeline: int) -> None:
    """The parent's end of this pipe closes however it dies, and the kernel then sends SIGIO, which is fatal.

    PR_SET_PDEATHSIG would fire as soon as the thread that started this process ended.
    """
    for number in (signal.SIGIO, signal.SIGPROF):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _run(job: dict[str, Any], output_limit: int) -> dict[str, Any]:
    try:
        template = _compiled(job["source"])
        if job["variables"] is None:
            return {"result": asdict(template.facts)}
        return {"result": template.render(job["variables"], output_limit)}
    except TemplateError as error:
        return {"error": error.reason}
