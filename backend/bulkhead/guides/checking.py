"""How a schema will be enforced, asked of a process that can be ended if the schema makes it hang or crash."""

import atexit
import json
import os
import threading
from collections.abc import Iterable
from functools import cache
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple

import psutil

from bulkhead.errors import ConfigError, GuideError
from bulkhead.guides.plan import GuidePlan
from bulkhead.guides.pool.slow_helpers import CPU_SECONDS
from bulkhead_render.child import PythonChild
from bulkhead_render.guide import Guide
from bulkhead_render.inputs import load_json
from bulkhead_render.request.guide_fields import guide_source

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEMORY_BYTES = 4 << 30


class Verdict(NamedTuple):
    word: Literal["allowed", "blocked", "caught"]
    reason: str = ""


def check_schema(
    schema: object,
    instances: Iterable[object] = (),
    model: str = DEFAULT_MODEL,
    disable_additional_properties: bool = True,
) -> list[str]:
    """For each instance: "allowed", "blocked" (by a mask) or "caught" (only by the final validation).

    `schema` is a JSON value or its text. An instance is written as `json.dumps(instance, ensure_ascii=False)` writes
    it. Only the tokenizer of `model` is loaded, once. Raises GuideError for a schema that would be refused.
    """
    return [verdict.word for verdict in explain_schema(schema, instances, model, disable_additional_properties)[1]]


def explain_schema(
    schema: object, instances: Iterable[object], model: str, closed: bool
) -> tuple[GuidePlan, list[Verdict]]:
    try:
        source = (
            schema.decode() if isinstance(schema, bytes) else schema if isinstance(schema, str) else json.dumps(schema)
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise GuideError(f"the schema is not valid JSON: {error}") from None
    source = guide_source(load_json(source, "the schema", GuideError), "the schema")
    guide = Guide("json_schema", source, disable_additional_properties=closed)
    answers = [json.dumps(instance, ensure_ascii=False) for instance in instances]
    return _checker(str(model), os.getpid()).check(guide, answers)


@cache
def _checker(model: str, owner: int) -> "Checker":
    """A forked caller must not share its parent's pipe, so `owner` is part of the key."""
    return Checker(model)


class Checker:
    """Keeps the process of `verdicts.py` between calls, since it takes seconds to start."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._lock = threading.Lock()
        self._child: PythonChild | None = None
        atexit.register(self._end)

    def check(self, guide: Guide, answers: list[str]) -> tuple[GuidePlan, list[Verdict]]:
        with self._lock:
            try:
                child = self._child if self._child and self._child.alive else self._start()
                process = psutil.Process(child.process.pid)
                self._connection.send((guide, answers))
                replies = []
                for index in range(len(answers) + 1):
                    replies.append(self._reply(process, f"check instance {index}" if index else "compile the schema"))
                    if isinstance(replies[-1], GuideError):
                        break
            except BaseException:  # it may still be at work, and its late reply would answer the next call
                self._end()
                raise
        if isinstance(replies[-1], GuideError):
            raise replies[-1]
        return replies[0], replies[1:]

    def _start(self) -> PythonChild:
        self._child = PythonChild("bulkhead.guides.verdicts", self._model)
        self._connection = Connection(self._child.socket.detach())
        try:
            failure = self._connection.recv()
        except EOFError:
            failure = ConfigError("the guide compiler did not start; it needs the extra triton-bulkhead[engine]")
        if failure:
            raise failure
        return self._child

    def _reply(self, process: psutil.Process, task: str) -> Any:
        started = sum(process.cpu_times()[:2])
        while not self._connection.poll(0.1):
            if sum(process.cpu_times()[:2]) - started > CPU_SECONDS:
                raise GuideError(f"it took more than {CPU_SECONDS:g} s to {task}")
            if process.memory_info().rss > MEMORY_BYTES:
                raise GuideError(f"it took more than {MEMORY_BYTES >> 30} GiB to {task}")
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            raise GuideError(f"the grammar engine crashed when asked to {task}") from None

    def _end(self) -> None:
        if self._child:
            self._child.kill()
            self._child.process.wait()
        self._child = None
