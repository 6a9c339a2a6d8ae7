"""`/v1/completions`: OpenAI's plain-text API, spoken to the worker in the tensors of Triton's vLLM backend."""

import asyncio
from array import array
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

from bulkhead.errors import RequestError
from bulkhead.gateway.apis.chat import DONE
from bulkhead.gateway.apis.completion_answers import COUNTS, ChoiceWriter, WholeAnswer
from bulkhead.gateway.apis.context import Context, flag, wants_usage
from bulkhead.gateway.apis.echo import Echo
from bulkhead.gateway.http.endpoint import Answer
from bulkhead.gateway.http.failures import Json
from bulkhead.gateway.http.replies import event
from bulkhead.gateway.http.request import HttpRequest
from bulkhead.gateway.routing.models import ChosenModel
from bulkhead.gateway.routing.router import RoutedPrompt
from bulkhead.gateway.routing.tensors import InputTensors, OutputTensors
from bulkhead.protocol.json_text import encoded, with_field
from bulkhead.protocol.openai import completion_head
from bulkhead.protocol.prompt import TokenPrompt
from bulkhead.protocol.sampling_params import SamplingParams, check_repeated_settings
from bulkhead.protocol.unsupported import COMPLETION_FIELDS, refuse_unsupported
from bulkhead_render import Guide
from bulkhead_render.inputs import as_list, shown
from bulkhead_render.request.guide_fields import request_guide
from bulkhead_render.request.truncation import Truncation

MAX_PROMPTS = 128


@dataclass(frozen=True)
class _Completion:
    prompts: list[str | array]
    settings: bytes
    samples: int
    logprobs: int | None
    prompt_logprobs: int | None
    echo: bool
    guide: Guide | None
    show_schema: str | None
    truncation: Truncation | None
    candidates: int


async def complete(context: Context, request: HttpRequest) -> Answer:
    fields = await context.fields(request)
    model = context.language_model(request, fields)
    fixed_head = completion_head("cmpl", "text_completion", model.name)
    stream = flag(fields, "stream")
    job = await context.read(request, lambda: _read(fields))
    request.charge((len(job.prompts) - 1) * len(job.settings))
    model.dispatcher.check_sequence_count(len(job.prompts) * job.candidates)
    salt = model.salt(request, fields.get("cache_salt"))
    echoes, ids = await context.render(request, lambda: _prepare(job, model, salt, request.tenant.user))
    shared: InputTensors = {
        **{f"return_{name}": True for name in ("finish_reason", *COUNTS)},
        "return_logprobs": job.logprobs is not None,
        "sampling_parameters": job.settings,
        # Logprobs come as a stream even for a whole answer, so that no one response takes long to rewrite.
        "stream": stream or job.logprobs is not None,
        "exclude_input_in_output": True,
    }
    calls = [
        model.send(request, {**shared, **_prompt_tensor(prompt)}, own)
        for prompt, own in zip(job.prompts, ids, strict=True)
    ]
    pieces = () if job.logprobs is None else await context.render(request, lambda: model.served.token_bytes)
    writer = ChoiceWriter(job.samples, echoes, model.renderer.eos_token_ids, pieces, job.prompt_logprobs)

    def head() -> Json:
        """Once a worker has answered."""
        return fixed_head | {"system_fingerprint": request.system_fingerprint}

    if stream:
        return _events(_merged(calls), writer, head, wants_usage(fields))
    whole = WholeAnswer()
    async with aclosing(_merged(calls)) as responses:
        async for position, response in responses:
            whole.add(writer.choices(position, response))
    return b"".join(with_field(head() | {"usage": writer.usage()}, "choices", whole.pieces()))


def _read(fields: Json) -> _Completion:
    if fields.get("suffix"):
        raise RequestError("suffix is not supported")
    refuse_unsupported(fields, COMPLETION_FIELDS)
    echo, prompts = flag(fields, "echo"), _prompts(fields.get("prompt"))
    params = SamplingParams.parse(fields | {"prompt_logprobs": fields.get("prompt_logprobs") or 0} if echo else fields)
    prompt_logprobs = None if fields.get("prompt_logprobs") is None else params.prompt_logprobs
    settings = {key: fields[key] for key in SamplingParams.__dataclass_fields__ if key in fields}
    if echo and (params.logprobs is not None or params.max_tokens == 0):
        settings["prompt_logprobs"] = max(params.logprobs or 0, prompt_logprobs or 0)
    guide, options = request_guide(fields)
    if guide or options.confidence or options.spans:
        source = {"json" if guide.kind == "json_schema" else guide.kind: guide.source or True} if guide else {}
        settings["structured_outputs"] = source | options.as_fields()
    check_repeated_settings(len(prompts), len(text := encoded(settings)))
    return _Completion(
        prompts,
        text,
        samples=params.n,
        logprobs=params.logprobs,
        prompt_logprobs=prompt_logprobs,
        echo=echo,
        guide=guide,
        show_schema=options.show_schema,
        truncation=Truncation.of(fields),
        candidates=params.candidates,
    )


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


def _prepare(
    job: _Completion, model: ChosenModel, salt: bytes, user: str
) -> tuple[list[Echo], list[RoutedPrompt | None]]:
    """For each prompt, what to echo and the ids to route on."""
    renderer = model.renderer

    def ids_of(prompt: str | array) -> Sequence[int]:
        if not isinstance(prompt, str) and not job.truncation:
            return prompt
        given = prompt if isinstance(prompt, str) else prompt.tolist()
        return renderer.complete(given, job.guide, job.show_schema, truncation=job.truncation).token_ids

    def echo(prompt: str | array) -> Echo:
        if job.truncation:  # what the model read
            prompt = array("i", ids_of(prompt))
        skips_special_tokens = job.logprobs is None  # which would have no place in the text
        text = prompt if isinstance(prompt, str) else renderer.tokenizer.decode(prompt.tolist(), skips_special_tokens)
        if job.logprobs is None:
            return Echo(text)
        return Echo.with_tokens(text, ids_of(prompt), model.served.token_bytes, job.logprobs)

    def routed(prompt: str | array) -> RoutedPrompt | None:
        with suppress(RequestError):
            return RoutedPrompt.of(TokenPrompt(ids_of(prompt), salt, user=user), exact=True)
        return None

    echoes = [echo(prompt) if job.echo else Echo() for prompt in job.prompts]
    return echoes, [routed(prompt) if model.dispatcher.has_choice else None for prompt in job.prompts]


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


async def _events(
    responses: AsyncGenerator[tuple[int, OutputTensors], None],
    writer: ChoiceWriter,
    head: Callable[[], Json],
    with_usage: bool,
) -> AsyncGenerator[bytes, None]:
    async with aclosing(responses):
        async for position, response in responses:
            # A chunk for each choice, since many clients read only a chunk's first.
            yield b"".join(event(encoded(head() | {"choices": [each]})) for each in writer.choices(position, response))
    if with_usage:
        yield event(encoded(head() | {"choices": [], "usage": writer.usage()}))
    yield DONE
