"""The engine: a thread that steps for as long as there is work, and the thread-safe calls that feed it."""

import contextlib
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from tokenizers import Tokenizer

from bulkhead.config.settings import Settings
from bulkhead.engine.drafts import Drafter
from bulkhead.engine.generation import Generation
from bulkhead.engine.requests import RequestTracker
from bulkhead.engine.scheduler import Scheduler
from bulkhead.engine.step import Stepper
from bulkhead.errors import BusyError, ConfigError, RequestError, StoppedError
from bulkhead.guides.helper.messages import Setup
from bulkhead.guides.pool.pool import GuidePool
from bulkhead.guides.vocabulary import Vocabulary
from bulkhead.model.runner import Runner
from bulkhead.protocol.request import Request, Update
from bulkhead.protocol.tokens import TokenTable

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 0.02
"""How long a step waits for the masks of quick guides, before their samples sit it out."""


@dataclass(frozen=True)
class Stats:
    waiting: int
    running: int
    blocks_used: int
    blocks: int
    matchers: int
    # Totals since the start:
    preemptions: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    drafted_tokens: int
    accepted_tokens: int


def start_guides(
    settings: Settings, tokenizer: Tokenizer, vocabulary: int, eos_ids: tuple[int, ...], compiler: str = Setup.compiler
) -> GuidePool:
    """It needs no weights, so it can start while they load."""
    setup = Setup(
        Vocabulary(tokenizer.to_str(), vocabulary, tuple(token for token in eos_ids if token < vocabulary)),
        # One for each open sequence, and some to spare: a cancelled answer keeps its slot until its helper replies.
        slots=settings.max_queued_seqs + 2 * (settings.max_num_seqs or 256),
        masks_per_slot=settings.max_draft_tokens + 1,
        cache_bytes=settings.guide_cache_mb << 20,
        memory_bytes=(settings.guide_memory_mb + settings.guide_cache_mb) << 20,
        compiler=compiler,
    )
    return GuidePool(setup)


class Engine:
    def __init__(
        self,
        settings: Settings,
        runner: Runner,
        tokenizer: Tokenizer,
        eos_ids: tuple[int, ...],
        draft_runner: Runner | None = None,
        guides: GuidePool | None = None,
    ) -> None:
        capacity = self.capacity = runner.capacity
        self.token_table = TokenTable(tokenizer, capacity.vocabulary, eos_ids)
        self.stopped: StoppedError | None = None
        self._limit = capacity.sequences + settings.max_queued_seqs
        self._submitted = 0
        self._admission = threading.Lock()
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._unopened: set[Request] = set()

        self.guides = guides or start_guides(settings, tokenizer, capacity.vocabulary, eos_ids)
        speculation = Drafter(settings, capacity, draft_runner)
        scheduler: Scheduler[Generation] = Scheduler(
            capacity.blocks, capacity.sequences, settings.enable_prefix_caching, speculation.lookahead
        )
        self._ledger: RequestTracker = RequestTracker(
            scheduler, speculation, self.guides, overlap=capacity.asynchronous
        )
        self._executor = Stepper(runner, self._ledger, partial(self._await_masks, in_step=True))
        quick_helpers = min(4, 1 + len(os.sched_getaffinity(0)) // 4) if capacity.asynchronous else 1
        try:
            self.guides.connect(lambda answers: self._inbox.put(partial(self._ledger.take, answers)), quick_helpers)
        except OSError as error:
            self.guides.close()
            raise ConfigError(str(error)) from error
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> None:
        """Either raises, or sees to it that `request.emit` gets exactly one final update."""
        self._check(request)
        self.check_room(request.params.n)
        samples = [
            Generation(request, index, self.token_table, self.capacity.context) for index in range(request.params.n)
        ]
        with self._admission:
            self.check_room(len(samples))
            self._submitted += len(samples)
            self._unopened.add(request)
            self._inbox.put(partial(self._open, request, samples))

    def check_room(self, samples: int) -> None:
        if self.stopped:
            raise self.stopped
        if samples > self._limit:
            raise RequestError(f"n is {samples}, but this server holds at most {self._limit} sequences")
        if self._submitted - self._ledger.retired + samples > self._limit:
            raise BusyError(f"the queue is full ({self._limit} sequences); try again later")

    def cancel(self, request: Request) -> None:
        self._inbox.put(partial(self._ledger.cancel, request))

    def stats(self) -> Stats:
        ledger, scheduler = self._ledger, self._ledger.scheduler
        return Stats(
            waiting=len(scheduler.waiting),
            running=len(scheduler.running),
            blocks_used=scheduler.pool.size - scheduler.pool.free,
            blocks=scheduler.pool.size,
            matchers=self.guides.matchers,
            preemptions=scheduler.preemptions,
            prompt_tokens=ledger.prompt_tokens,
            cached_tokens=ledger.cached_tokens,
            generated_tokens=ledger.generated_tokens,
            drafted_tokens=ledger.speculation.drafted,
            accepted_tokens=ledger.speculation.accepted,
        )

    def stop(self, reason: str = "the server is shutting down") -> None:
        """Fail every open request and every later one."""
        with self._admission:
            self.stopped = self.stopped or StoppedError(reason)
        self._inbox.put(lambda: None)

    def close(self, drain_seconds: float = 0) -> None:
        """Let open requests finish for up to `drain_seconds`, and fail those that remain."""
        deadline = time.monotonic() + drain_seconds
        while self._submitted > self._ledger.retired and not self.stopped and time.monotonic() < deadline:
            time.sleep(0.02)
        self.stop()
        self._thread.join()
        self.guides.close()

    def _check(self, request: Request) -> None:
        """No value that a client chose may reach the model unchecked."""
        prompt, params, context = request.prompt, request.params, self.capacity.context
        if not prompt:
            raise RequestError("the prompt is empty")
        if len(prompt) >= context:
            raise RequestError(f"the prompt has {len(prompt)} tokens, which leaves no room in the context of {context}")
        banned = [token for word in params.bad_words for tokens in self.token_table.spellings(word) for token in tokens]
        named: dict[str, Iterable[int]] = {
            "the prompt": (min(prompt), max(prompt)),
            "logit_bias": params.logit_bias,
            "stop_token_ids": params.stop_token_ids,
            "bad_words": banned,
        }
        for name, tokens in named.items():
            for token in tokens:
                if not 0 <= token < self.capacity.vocabulary:
                    raise RequestError(f"{name} has the token id {token}, outside 0 to {self.capacity.vocabulary - 1}")

    def _open(self, request: Request, samples: list[Generation]) -> None:
        self._unopened.remove(request)
        self._ledger.open(request, samples)

    def _run(self) -> None:
        try:
            while not self.stopped:
                self._await_masks()
                if not self._executor.step():
                    self._inbox.get()()
        except BaseException as error:
            log.exception("The engine stopped")
            self.stop(f"{type(error).__name__}: {error}")
        # The ledger may be in any state, so this path relies on as little of it as it can.
        update = Update(final=True, error=self.stopped)
        for request in [*self._ledger.requests, *self._unopened]:
            with contextlib.suppress(Exception):
                request.emit(update)

    def _await_masks(self, in_step: bool = False) -> None:
        """Read the inbox. Before a step, wait for masks that come with drafts; inside one, for the rest."""
        ledger, deadline = self._ledger, time.monotonic() + _PATIENCE_SECONDS
        if in_step and not ledger.expected:
            return
        with contextlib.suppress(queue.Empty):
            while True:
                waits = any(sample.ready == in_step for sample in ledger.expected)
                self._inbox.get(timeout=max(0, deadline - time.monotonic()) if waits else 0)()
                ledger.flush()
        ledger.expected -= {sample for sample in ledger.expected if sample.ready == in_step}
        ledger.flush()
