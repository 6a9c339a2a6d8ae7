"""A sequence, as far as the scheduler needs to know it."""

from array import array
from dataclasses import dataclass, field
from enum import IntEnum, auto

from bulkhead.engine.encoding import Encoding
from bulkhead.fairness.tenant import Tenant
from bulkhead.model.batch import ImageFeatures, ImageRows, Ints, RecurrentState, Span
from bulkhead.protocol.prompt import BLOCK_SIZE, TokenPrompt
from bulkhead.protocol.timing import Timeline

EXPECTED_TOKENS = 256
"""An answer is taken to be no longer than this when requests are compared, since most end well before `max_tokens`."""
_TOWER_TOKENS = 8
"""In the same comparison, about what the vision tower adds for each token of an image."""


class MaskState(IntEnum):
    """Whether a sequence waits for its mask. Only `MaskTracker` sets it."""

    READY = auto()
    """It has its masks, or needs none."""
    DUE_BEFORE_STEP = auto()
    """They come with a draft at any moment, so the next step waits briefly before it is scheduled."""
    DUE_IN_STEP = auto()
    """It runs while its mask is filled, and the step waits briefly before it samples."""
    LATE = auto()
    """It is left out of steps, but keeps its place and its blocks."""
    STALLED = auto()
    """It has been late for long, and is preempted as soon as another sequence needs the room."""


_RUNNABLE = (MaskState.READY, MaskState.DUE_IN_STEP)


@dataclass(slots=True)
class BlockTable:
    """A sequence's blocks in one group of layers, by position."""

    blocks: "array[int]"
    first: int = 0
    """Those before this one lie behind a sliding window, and are no longer held."""

    @property
    def held(self) -> list[int]:
        return self.blocks[self.first :].tolist()


@dataclass(eq=False, slots=True)
class Sequence:
    """It has slots, since every step reads those of each running sequence many times."""

    prompt: TokenPrompt
    max_tokens: int
    tenant: Tenant = field(default_factory=Tenant)
    priority: int = 0
    samples: int = 1
    """Its request's `n`."""
    sampling_cost: int = 0
    """What each sampled row costs beyond the forward pass, in tokens of the step's budget."""
    hashes: list[bytes] = field(default_factory=list)
    prompt_positions: Ints | None = None
    """As in `Span`."""
    timeline: Timeline = field(default_factory=Timeline)

    tokens: list[int] = field(init=False)
    """The prompt and the output so far. Drafts are not in it, so they never reach the prefix cache."""
    max_length: int = field(init=False)
    """Of `tokens`."""
    request_size: int = field(init=False)
    rope_length: int = 0
    """As in `RopeScaling.length_of`."""
    computed: int = 0
    """How many of `tokens` are in the cache. This one counter covers prefill, decode and recomputation."""
    in_flight: list[Span] = field(default_factory=list)
    """Its parts of the steps that are not yet committed, oldest first. To remove one is to discard its work."""
    last_row: int = -1
    """Its last among the sampled rows of the newest step."""
    draft: list[int] = field(default_factory=list)
    """A guess at what follows `tokens`."""
    mask_state: MaskState = MaskState.READY
    skips_step: bool = False
    """Whether the next step must do without it, since it needs the result of the one in flight."""
    tables: list[BlockTable] = field(default_factory=list)
    """One for each group of layers, while it runs."""
    states: dict[int, RecurrentState] = field(default_factory=dict)
    """By position: those from before and after its last step."""
    snapshot_positions: tuple[int, ...] = ()
    """Where the prefix cache is to keep its state."""
    features: dict[bytes, ImageFeatures] = field(default_factory=dict)
    """By digest: those of its next images, while it runs."""
    encoding: Encoding | None = None
    """Of the image that it waits for."""
    cached: int | None = None
    """How many tokens the prefix cache spared it on its first admission."""
    reused_blocks: int = 0
    """How many of each table's blocks came from the prefix cache."""
    arrival: int = 0
    last_step: int = 0
    overtook: bool = False
    """Whether it was admitted out of turn, for being short."""
    setbacks: int = 0
    """How often others got the blocks that it needed."""

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt.token_ids)
        self.max_length = len(self.tokens) + self.max_tokens
        self.request_size = len(self.tokens) + self.samples * min(self.max_tokens, EXPECTED_TOKENS)
        self.request_size += _TOWER_TOKENS * sum(image.tokens for image in self.prompt.images)

    @property
    def salt(self) -> bytes:
        """Stands before the first of `hashes`."""
        return self.prompt.salt + self.rope_length.to_bytes(4) if self.rope_length else self.prompt.salt

    @property
    def is_running(self) -> bool:
        return bool(self.tables)

    @property
    def blocks_held(self) -> int:
        return sum(len(table.blocks) - table.first for table in self.tables)

    @property
    def next_position(self) -> int:
        """Where its next span starts, if the step in flight accepts all its draft."""
        if self.in_flight:
            return self.in_flight[-1].start + len(self.in_flight[-1].tokens)
        return self.computed

    @property
    def pending(self) -> int:
        """How many tokens it must run before it samples again. One that a step in flight samples is among them."""
        return max(1, len(self.tokens) - self.next_position)

    @property
    def is_decoding(self) -> bool:
        return len(self.tokens) - self.computed <= 1 or self.pending == 1

    @property
    def next_draft(self) -> list[int]:
        return self.draft[self.in_flight[-1].sampled :] if self.in_flight else self.draft

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt.token_ids)

    @property
    def room(self) -> int:
        return self.max_length - len(self.tokens)

    @property
    def runnable(self) -> bool:
        return self.mask_state in _RUNNABLE and not self.skips_step

    @property
    def can_run_ahead(self) -> bool:
        """Whether it can join a step before the one in flight is committed."""
        if self.prompt.images and self.computed < self.prompt.images[-1].runs[-1].stop:
            return False
        return self.room > self.in_flight[-1].sampled

    @property
    def tokens_before_tower(self) -> int | None:
        """How many it can run before an image whose features it lacks. None if it lacks none."""
        for image in self.prompt.images:
            if image.runs[-1].stop > self.computed and image.digest not in self.features:
                return max(0, image.runs[0].start - self.computed)
        return None

    def to_end_of_run(self, count: int) -> int:
        """`count` of its next tokens, or more, so that they do not end inside a run of an image's tokens."""
        end = self.computed + count
        runs = (run for image in self.prompt.images for run in image.runs if run.start < end < run.stop)
        return next((run.stop - self.computed for run in runs), count)

    def image_rows(self, count: int, bidirectional: bool) -> list[ImageRows]:
        """Among its next `count` tokens."""
        rows, start = [], self.computed
        for image in self.prompt.images:
            before = 0
            for run in image.runs:
                if (first := max(run.start, start)) < (stop := min(run.stop, start + count)):
                    features = self.features[image.digest][before + first - run.start : before + stop - run.start]
                    rows.append(ImageRows(first - start, features, bidirectional))
                before += len(run)
        return rows

    def next_hash(self, computed: int) -> bytes | None:
        """Of the first block after `computed` tokens, if that block could come from the cache."""
        index = computed // BLOCK_SIZE
        return self.hashes[index] if index < min(len(self.hashes), (len(self.tokens) - 1) // BLOCK_SIZE) else None

    def is_short_beside(self, request_size: int) -> bool:
        """The margin keeps requests of about one size in their order of arrival."""
        return 2 * self.request_size <= request_size


def by_age(sequence: Sequence) -> tuple[int, int]:
    return sequence.priority, sequence.arrival


def by_size(sequence: Sequence) -> tuple[int, int, int]:
    return sequence.priority, sequence.request_size, sequence.arrival
