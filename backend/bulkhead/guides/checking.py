"""How a schema will be enforced. A guide helper works it out, and is ended if the schema makes it hang."""

import asyncio
import hashlib
import json
import os
import threading
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from typing import Any

from bulkhead.errors import ConfigError, GuideError, first_line
from bulkhead.guides.helper.messages import CheckAnswer, Failed, Prepare, Refused, Setup, Verdict
from bulkhead.guides.plan import GuidePlan
from bulkhead.guides.pool.process import Helper, Lost, Zygote
from bulkhead.guides.pool.slow_helpers import CPU_SECONDS
from bulkhead.guides.vocabulary import load_vocabulary
from bulkhead.system import memory_file
from bulkhead_render.guide import Guide
from bulkhead_render.inputs import load_json
from bulkhead_render.request.guide_fields import guide_source

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CACHE_BYTES, _MEMORY_BYTES = 256 << 20, 4 << 30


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
        source = schema if isinstance(schema, str | bytes) else json.dumps(schema)
    except (TypeError, ValueError, RecursionError) as error:
        raise GuideError(f"the schema is not valid JSON: {error}") from None
    text = guide_source(load_json(source, "the schema", GuideError), "the schema")
    guide = Guide("json_schema", text, disable_additional_properties=closed)
    answers = [json.dumps(instance, ensure_ascii=False) for instance in instances]
    return _checker(str(model), os.getpid()).check(guide, answers)


@cache
def _checker(model: str, owner: int) -> "Checker":
    """A forked caller must not share its parent's pipe, so `owner` is part of the key."""
    return Checker(model)


class Checker:
    """Keeps its helper between calls, since the first takes seconds to start."""

    def __init__(self, model: str) -> None:
        if not find_spec("xgrammar"):
            raise ConfigError("checking a schema needs the extra triton-bulkhead[engine]")
        try:
            vocabulary = load_vocabulary(model)
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot load the tokenizer of {model!r}: {first_line(error)}") from None
        setup = Setup(vocabulary, slots=1, masks_per_slot=1, cache_bytes=_CACHE_BYTES, memory_bytes=_MEMORY_BYTES)
        self._zygote = Zygote(setup, memory_file("masks"))
        self._helper: Helper | None = None
        self._turn = asyncio.Lock()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="schema-check", daemon=True).start()

    def check(self, guide: Guide, answers: list[str]) -> tuple[GuidePlan, list[Verdict]]:
        return asyncio.run_coroutine_threadsafe(self._check(guide, answers), self._loop).result()

    async def _check(self, guide: Guide, answers: list[str]) -> tuple[GuidePlan, list[Verdict]]:
        key = hashlib.sha256(repr(guide).encode()).digest()
        async with self._turn:
            plan = (await self._ask(Prepare(key, guide), "compile the schema")).plan
            orders = (CheckAnswer(key, plan, answer) for answer in answers)
            return plan, [await self._ask(order, f"check instance {number}") for number, order in enumerate(orders, 1)]

    async def _ask(self, order: Prepare | CheckAnswer, task: str) -> Any:
        if not self._helper or not self._helper.alive:
            self._helper = await self._zygote.fork()
        self._helper.cpu_limit = CPU_SECONDS
        reply = await self._helper.ask(order, flow=())
        if reply is Lost.TOO_SLOW:
            raise GuideError(f"it took more than {CPU_SECONDS:g} s to {task}")
        if isinstance(reply, Lost):
            raise GuideError(f"the grammar engine {reply.value} when asked to {task}")
        if isinstance(reply, Refused | Failed):
            raise GuideError(reply.reason)
        return reply
