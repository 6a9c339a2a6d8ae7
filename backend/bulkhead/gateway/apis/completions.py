"""`/v1/completions`: OpenAI's plain-text API, spoken to the worker in the tensors of Triton's vLLM backend."""

import asyncio
import json
import time
import uuid
from array import array
from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

from bulkhead.errors import RequestError
from bulkhead.gateway.apis.chat import DONE
from bulkhead.gateway.apis.context import Context, flag, wants_usage
from bulkhead.gateway.http.endpoint import Answer, HttpRequest, encoded, event
from bulkhead.gateway.http.failures import Json
from bulkhead.gateway.routing.router import Ids
from bulkhead.gateway.routing.tensors import InputTensors, OutputTensors
from bulkhead.protocol.sampling_params import SamplingParams
from bulkhead_render.inputs import as_list, shown
from bulkhead_render.request.guide_fields import request_guide

MAX_PROMPTS = 128

_COUNTS = ("num_input_tokens", "num_output_tokens", "num_cached_tokens")


@dataclass(frozen=True)
class _Job:
    prompts: list[str | array]
    settings: bytes
    samples: int
    logprobs: int | None
    echo: bool


@dataclass
class _Choice:
    echo: str
    offset: int = 0
    finished: bool = False


async def complete(context: Context, request: HttpRequest) -> Answer:
    fields = await context.fields(request)
    head = {
        "id": f"cmpl-{uuid.uuid4().hex}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": context.model(fields),
    }
    stream = flag(fields, "stream")
    job = await context.lanes.read(request.body, lambda: _read(fields))
    echoes, ids = await context.lanes.render(request.body, lambda: _prepare(job, context))
    outputs = ["text_output", "finish_reason", *_COUNTS, *["logprobs"] * (job.logprobs is not None)]
    shared: InputTensors = {f"return_{name}": True for name in outputs[1:]}
    shared = {**shared, "sampling_parameters": job.settings, "stream": stream, "exclude_input_in_output": True}
    calls = [
        context.dispatcher.send(request, {**shared, **_prompt_tensor(prompt)}, outputs, own)
        for prompt, own in zip(job.prompts, ids, strict=True)
    ]
    writer = _Writer(job, echoes, context.renderer.eos_token_ids)
    if stream:
        return _events(_merged(calls), writer, head, wants_usage(fields))
    async with aclosing(_merged(calls)) as responses:
        choices = [choice async for position, response in responses for choice in writer.choices(position, response)]
    return encoded(head | {"choices": sorted(choices, key=lambda choice: choice["index"]), "usage": writer.usage()})


def _read(fields: Json) -> _Job:
    if fields.get("suffix"):
        raise RequestError("suffix is not supported")
    params, echo, prompts = SamplingParams.parse(fields), flag(fields, "echo"), _prompts(fields.get("prompt"))
    if echo and params.logprobs is not None:
        raise RequestError("echo cannot be combined with logprobs: the prompt's logprobs are not computed")
    settings = {key: fields[key] for key in SamplingParams.__dataclass_fields__ if key in fields}
    if guide := request_guide(fields)[0]:
        settings["structured_outputs"] = {
            "json" if guide.kind == "json_schema" else guide.kind: guide.source or True,
            "disable_any_whitespace": not guide.any_whitespace,
            "disable_additional_properties": guide.disable_additional_properties,
        }
    return _Job(prompts, encoded(settings), params.n, params.logprobs, echo)


def _prompts(value: Any) -> list[str | array]:
    many = isinstance(value, list) and value and isinstance(value[0], str | list)
    return [_prompt(each) for each in (as_list(value, "prompt", MAX_PROMPTS) if many else [value])]


def _prompt(value: Any) -> str | array:
    if isinstance(value, str):
        return value
    if isinstance(value, list) and value and all(type(token) is int and 0 <= token < 2**31 for token in value):
        return array("i", value)
    raise RequestError(f"prompt must be a string, a list of token ids, or a list of either, not {shown(value)}")


def _prompt_tensor(prompt: str | array) -> InputTensors:
    return {"text_input": prompt.encode()} if isinstance(prompt, str) else {"input_ids": prompt}


def _prepare(job: _Job, context: Context) -> tuple[list[str], list[Ids | None]]:
    """For each prompt, the text to echo and the ids to route on."""
    echoes, ids = [""] * len(job.prompts), list[Ids | None]([None] * len(job.prompts))
    for position, prompt in enumerate(job.prompts):
        if job.echo:
            echoes[position] = prompt if isinstance(prompt, str) else context.renderer.tokenizer.decode(prompt.tolist())
        if context.dispatcher.has_choice:
            with suppress(RequestError):
                ids[position] = Ids.of(context.renderer.encode(prompt) if isinstance(prompt, str) else prompt, True)
    return echoes, ids


async def _merged(
    calls: Sequence[AsyncGenerator[OutputTensors, None]],
) -> AsyncGenerator[tuple[int, OutputTensors], None]:
    """Each prompt's responses as they come, but none before all have begun: a bad prompt still gets its status."""
    reading = {asyncio.ensure_future(anext(call, None)): position for position, call in enumerate(calls)}
    patience = asyncio.FIRST_EXCEPTION
    try:
        while reading:
            done, _ = await asyncio.wait(reading, return_when=patience)
            patience = asyncio.FIRST_COMPLETED
            for task, response in [(task, task.result()) for task in done]:
                position = reading.pop(task)
                if response:
                    reading[asyncio.ensure_future(anext(calls[position], None))] = position
                    yield position, response
    finally:
        for task in reading:
            task.cancel()
        await asyncio.gather(*reading, return_exceptions=True)
        for call in calls:
            await call.aclose()


class _Writer:
    """From the worker's tensors to OpenAI's choices."""

    def __init__(self, job: _Job, echoes: Sequence[str], eos_ids: Collection[int]) -> None:
        self._job = job
        self._eos_ids = eos_ids
        self._choices = [_Choice(echo) for echo in echoes for _ in range(job.samples)]
        self._counts = dict.fromkeys(_COUNTS, 0)

    def choices(self, position: int, response: OutputTensors) -> list[Json]:
        for name in _COUNTS if response.final else ("num_output_tokens",):
            self._counts[name] += response.count(name)
        texts, reasons = response.strings("text_output"), response.strings("finish_reason")
        logprobs = response.strings("logprobs") if self._job.logprobs is not None else None
        choices = []
        for sample, (text, reason) in enumerate(zip(texts, reasons, strict=True)):
            choice = self._choices[index := position * self._job.samples + sample]
            if choice.finished:
                continue
            choice.finished = reason != "None"
            choices.append(
                {
                    "index": index,
                    "text": choice.echo + text,
                    "logprobs": logprobs and self._logprobs(choice, json.loads(logprobs[sample]), reason),
                    "finish_reason": reason if choice.finished else None,
                }
            )
            choice.echo = ""
        return choices

    def usage(self) -> Json:
        prompt, completion, cached = self._counts.values()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _logprobs(self, choice: _Choice, positions: list[Json], reason: str) -> Json:
        """At each position the worker lists the chosen token first."""
        if reason == "stop" and positions and int(next(iter(positions[-1]))) in self._eos_ids:
            positions.pop()
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for ranked in positions:
            chosen = next(iter(ranked.values()))
            table["tokens"].append(chosen["decoded_token"])
            table["token_logprobs"].append(chosen["logprob"])
            table["top_logprobs"].append({each["decoded_token"]: each["logprob"] for each in ranked.values()})
            table["text_offset"].append(choice.offset)
            choice.offset += len(chosen["decoded_token"])
        return table


async def _events(
    responses: AsyncGenerator[tuple[int, OutputTensors], None], writer: _Writer, head: Json, with_usage: bool
) -> AsyncGenerator[bytes, None]:
    async with aclosing(responses):
        async for position, response in responses:
            # A chunk for each choice, since many clients read only a chunk's first.
            yield b"".join(event(encoded(head | {"choices": [each]})) for each in writer.choices(position, response))
    if with_usage:
        yield event(encoded(head | {"choices": [], "usage": writer.usage()}))
    yield DONE
