"""What goes into the engine, and what comes out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from bulkhead.errors import Failure
from bulkhead.fairness.tenant import Tenant
from bulkhead.protocol.adjustments import Adjustment
from bulkhead.protocol.prompt import TokenPrompt
from bulkhead.protocol.sampling_params import SamplingParams
from bulkhead.protocol.timing import Timeline
from bulkhead_render.guide import Guide, Reasoning

FinishReason = Literal["stop", "length"]


class Logprobs(NamedTuple):
    """Under the mask, which is open at a scalar, and before penalties, biases and temperature."""

    logprob: float
    rank: int
    top: list[tuple[int, float]]
    share: float = 1.0
    """The probability that was left to this choice, where the guide had refused earlier ones."""


@dataclass(slots=True)
class Output:
    """What one sample added. `text` may lag behind `token_ids`, by part of a character or of a stop string."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    """The stop string or stop token that ended it."""
    adjustments: tuple[Adjustment, ...] = ()
    surplus: int = 0
    """How many more tokens the model wrote than there are in `token_ids`, where the guide has converted a value."""
    prompt_logprobs: Sequence[Logprobs] | None = None
    """From `Request.scored_from` on. Only the first output of a request has them, whichever sample's it is."""

    @property
    def generated(self) -> int:
        return len(self.token_ids) + self.surplus


@dataclass(slots=True)
class Update:
    """Exactly one update of a request is final, whatever happens."""

    outputs: Sequence[Output] = ()
    cached_tokens: int = 0
    final: bool = False
    error: Failure | None = None
    cancelled: bool = False


def merge_outputs(updates: Sequence[Update]) -> list[Output]:
    """One for each sample that has any, by index."""
    parts: dict[int, list[Output]] = {}
    for update in updates:
        for output in update.outputs:
            parts.setdefault(output.index, []).append(output)
    return [_joined(parts[index]) for index in sorted(parts)]


def _joined(parts: Sequence[Output]) -> Output:
    adjustments, start = [], 0
    for part in parts:
        adjustments += [each._replace(position=start + each.position) for each in part.adjustments]
        start += len(part.text)
    return Output(
        parts[0].index,
        "".join(part.text for part in parts),
        [token for part in parts for token in part.token_ids],
        [logprobs for part in parts for logprobs in part.logprobs],
        parts[-1].finish_reason,
        parts[-1].stop_reason,
        tuple(adjustments),
        sum(part.surplus for part in parts),
        parts[0].prompt_logprobs,
    )


@dataclass(frozen=True, eq=False, repr=False)
class Adapter:
    """A LoRA adapter that has been loaded. It stays in memory for as long as a request refers to it."""

    name: str
    digest: bytes
    """Of its files."""
    weights: object
    """In the runner's own form."""


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Request:
    prompt: TokenPrompt
    params: SamplingParams
    emit: Callable[[Update], None]
    """Called by one thread at a time, usually the engine's, so it must not block."""
    guide: Guide | None = None
    markers: tuple[str, ...] = ()
    """Special tokens that stay in the text."""
    tenant: Tenant = field(default_factory=Tenant)
    reasoning: Reasoning | None = None
    timeline: Timeline = field(default_factory=Timeline)
    adapter: Adapter | None = None
    """Its digest must be in the prompt's salt."""
    scored_from: int = 1
    """The position of the first token that `prompt_logprobs` covers."""
