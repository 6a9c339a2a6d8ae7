"""A sequence, as far as the scheduler needs to know it. Its tokens and positions are in `Slots`."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from bulkhead.engine.scores import PromptScores
from bulkhead.fairness.tenant import Tenant
from bulkhead.model.batch import Ints
from bulkhead.protocol.prompt import TokenPrompt
from bulkhead.protocol.request import Adapter
from bulkhead.protocol.timing import Timeline

EXPECTED_TOKENS = 256
"""An answer is taken to be no longer than this when requests are compared, since most end well before `max_tokens`."""
_TOWER_TOKENS = 8
"""In the same comparison, about what the vision tower adds for each token of an image."""


@dataclass(eq=False, repr=False, slots=True)  # a repr would put its prompt into error messages
class Sequence:
    prompt: TokenPrompt
    max_tokens: int
    tenant: Tenant = field(default_factory=Tenant)
    priority: int = 0
    request_n: int = 1
    """How many answers its request has."""
    sampling_cost: int = 0
    prompt_positions: Ints | None = None
    """From `Tower.positions`."""
    parent: "Sequence | None" = None
    """The sequence that it is a fork of. It takes over what that one has computed of their common tokens."""
    timeline: Timeline = field(default_factory=Timeline)
    adapter: Adapter | None = None
    scores: PromptScores | None = None
    """`KVCacheManager` fills them."""
    request_size: int = field(init=False)
    """The work of its whole request in tokens, by which requests count as short or long."""

    # Only the scheduler writes these:
    slot: int = -1
    arrival: int = 0
    cached_tokens: int | None = None
    """How many tokens the prefix cache spared it when it first started. None until then."""
    overtook: bool = False
    """Whether it was started out of turn, for being short."""
    setbacks: int = 0
    """How often others got the blocks that it needed."""

    def __post_init__(self) -> None:
        self.request_size = len(self.prompt.token_ids) + self.request_n * min(self.max_tokens, EXPECTED_TOKENS)
        self.request_size += _TOWER_TOKENS * sum(image.tokens for image in self.prompt.images)

    @property
    def has_begun(self) -> bool:
        return self.cached_tokens is not None

    @property
    def next_scored(self) -> int | None:
        """The position of the next token whose logits give a logprob of its prompt."""
        return self.scores.position - 1 if self.scores and not self.scores.are_complete else None

    def is_short_beside(self, request_size: int) -> bool:
        """The margin keeps requests of about one size in their order of arrival."""
        return 2 * self.request_size <= request_size


def slots_of(sequences: Iterable[Sequence]) -> Ints:
    return np.array([sequence.slot for sequence in sequences], np.int32)


def by_age(sequence: Sequence) -> tuple[int, int]:
    return sequence.priority, sequence.arrival


def by_size(sequence: Sequence) -> tuple[int, int, int]:
    return sequence.priority, sequence.request_size, sequence.arrival
