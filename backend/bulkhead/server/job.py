"""One prompt of a request, in whichever dialect it came."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from bulkhead.config.settings import Settings
from bulkhead.errors import RequestError
from bulkhead.protocol.answer import Reporting
from bulkhead.protocol.confidence import ALTERNATIVES
from bulkhead.protocol.sampling_params import SamplingParams
from bulkhead_render import ChatRequest, Prompt
from bulkhead_render.request.guide_fields import GuideOptions


@dataclass(frozen=True)
class Job:
    prompt: Prompt
    params: SamplingParams
    options: GuideOptions
    stream: bool
    echo: str = ""
    """What goes in front of `text_output`."""
    chat: ChatRequest | None = None
    adopted: bool = False
    """Whether a chat's ids were taken as they came."""
    shared_length: int = 0
    """How many of the prompt's first tokens the user may share with the other users of its key."""
    sums_logprobs: bool = False
    continuations: Sequence[list[int]] = ()
    """To score in place of an answer."""
    scored_from: int = 1
    reporting: Reporting = field(default_factory=Reporting)


def with_server_defaults(job: Job, settings: Settings, outputs: Collection[str]) -> Job:
    """It also decides what is reported, and so which logprobs the engine must compute.

    `outputs` are those that the request wants.
    """
    has_chat_response = "chat_response" in outputs and job.chat is not None
    if job.params.prompt_logprobs is not None and not (has_chat_response or "prompt_logprobs" in outputs):
        raise RequestError("prompt_logprobs needs the output of that name: ask for it, and have it in config.pbtxt")
    guide, params, defaults = job.prompt.guide, job.params, settings.structured_outputs
    if guide and job.options.on_max_tokens is None and defaults.on_max_tokens == "close":
        guide = replace(guide, closes=True)
    if guide and not guide.locale:
        guide = replace(guide, locale=defaults.locale)
    if params.thinking_token_budget is None:
        params = replace(params, thinking_token_budget=settings.thinking_token_budget)

    asked = {"confidence": job.options.confidence, "spans": job.options.spans}
    for name in (name for name in asked if asked[name]):
        if not guide:
            raise RequestError(f"{name} needs a guide or tools")
        if not has_chat_response and name not in outputs:
            raise RequestError(f"{name} needs the output of that name: ask for it, and have it in config.pbtxt")
    wants_confidence = defaults.confidence if job.options.confidence is None else job.options.confidence
    content = job.chat.guide if job.chat else guide
    reporting = Reporting(
        params.logprobs,
        confidence=bool(guide) and wants_confidence and (has_chat_response or "confidence" in outputs),
        spans=bool(job.options.spans),
        is_json=bool(content and content.is_json),
        adjusted=bool(guide) and "adjusted" in outputs,
        samples=params.n,
        skips_special_tokens=params.skip_special_tokens,
    )
    logprobs = 0 if params.logprobs is None and job.sums_logprobs else params.logprobs
    if reporting.confidence:
        logprobs = max(logprobs or 0, ALTERNATIVES)
    prompt = replace(job.prompt, guide=guide)
    return replace(job, prompt=prompt, params=replace(params, logprobs=logprobs), reporting=reporting)
