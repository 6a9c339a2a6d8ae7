"""The engine as other threads see it: submitting and cancelling requests, statistics, and stopping."""

import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from tokenizers import Tokenizer

from bulkhead.config.settings import Settings
from bulkhead.engine.adapters import AdapterStore
from bulkhead.engine.admission import Admission
from bulkhead.engine.generation import new_generations
from bulkhead.engine.images import ImageEncoder
from bulkhead.engine.loop import Loop
from bulkhead.engine.rules import AnswerRules
from bulkhead.engine.watchdog import Watchdog
from bulkhead.errors import ConfigError
from bulkhead.guides.helper.messages import Setup
from bulkhead.guides.pool.pool import GuidePool
from bulkhead.guides.vocabulary import Vocabulary
from bulkhead.model.runner import Runner
from bulkhead.protocol.request import Request
from bulkhead.protocol.stats import Stats
from bulkhead.protocol.tokens import TokenTable
from bulkhead_render import PromptImage
from bulkhead_render.child import PythonChild

log = logging.getLogger(__name__)

_JOIN_SECONDS = 5


def start_guides(
    settings: Settings,
    tokenizer: Tokenizer,
    vocabulary: int,
    eos_ids: tuple[int, ...],
    compiler: str = Setup.compiler,
    zygote: PythonChild | None = None,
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
    return GuidePool(setup, zygote)


class Engine:
    def __init__(
        self,
        settings: Settings,
        runner: Runner,
        tokenizer: Tokenizer,
        eos_ids: tuple[int, ...],
        draft_runner: Runner | None = None,
        guides: GuidePool | None = None,
        prepare_image: Callable[[PromptImage], Any] | None = None,
    ) -> None:
        """`prepare_image` makes the inputs of the runner's vision tower."""
        capacity = self.capacity = runner.capacity
        self.token_table = TokenTable(tokenizer, capacity.vocabulary, eos_ids)
        self.max_sequences = capacity.sequences + settings.max_queued_seqs
        self.guides = guides or start_guides(settings, tokenizer, capacity.vocabulary, eos_ids)
        self.adapters: AdapterStore | None = None
        self.on_stop: Callable[[], None] = lambda: None
        """Called, perhaps more than once, after every open request has been told."""
        self._admission = Admission(self.max_sequences)
        self._images = None
        if prepare_image and runner.tower:
            self._images = ImageEncoder(runner.tower, prepare_image, settings.image_cache_mb << 20, self._wake)
        self._loop = Loop(
            settings, runner, draft_runner, self.guides, self._images, self.token_table, self._admission.emit
        )
        self._requests = self._loop.requests
        quick_helpers = min(8, 2 + len(os.sched_getaffinity(0)) // 4)
        try:
            self.guides.connect(partial(self._post, self._requests.on_masks), quick_helpers)
        except OSError as error:
            self.guides.close()
            raise ConfigError(str(error)) from error
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        timeout = settings.step_timeout_seconds or capacity.step_timeout_seconds
        self._watchdog = Watchdog(timeout, partial(self._report_hang, timeout))
        self._thread.start()

    @property
    def stopped(self) -> bool:
        return self._admission.stop_reason is not None

    @property
    def stop_reason(self) -> str | None:
        return self._admission.stop_reason

    def raise_if_stopped(self) -> None:
        self._admission.check(0)

    def check_sequence_count(self, count: int) -> None:
        """Raises RequestError for more than could ever be open together, whatever the load is now."""
        self._admission.check(count)

    def submit(self, request: Request) -> None:
        """Either raises, or sees to it that `request.emit` gets exactly one final update."""
        self.check_sequence_count(request.params.n)
        rules = AnswerRules(request, self.token_table, self.capacity.context)
        generations = new_generations(rules, self._images.tower if self._images else None)
        request.timeline.end("render")
        if not request.guide:
            request.timeline.end("guide")
        add = partial(self._post, self._requests.add, request, generations)
        self._admission.admit(request, generations[0].sequence, add, self.cancel)
        if request.guide:
            self.guides.precompile([each.matcher for each in generations if each.matcher])

    def cancel(self, request: Request) -> None:
        self._post(self._requests.cancel, request)

    def stats(self) -> Stats:
        outputs, scheduler, drafter = self._loop.outputs, self._loop.scheduler, self._loop.drafter
        running = set(scheduler.running.copy())
        sequences = [each.sequence for each in self._requests.generations.copy().values()] if self.adapters else []
        return Stats(
            waiting=scheduler.num_waiting,
            running=len(running),
            blocks_used=scheduler.cache.pool.size - scheduler.cache.pool.free,
            blocks=scheduler.cache.pool.size,
            matchers=self.guides.matchers,
            image_cache_bytes=self._images.cached_bytes if self._images else 0,
            adapters=self.adapters.loaded if self.adapters else 0,
            max_adapters=self.adapters.most_idle if self.adapters else 0,
            running_adapters=sorted({each.adapter.name for each in running if each.adapter}),
            waiting_adapters=sorted({each.adapter.name for each in sequences if each.adapter and each not in running}),
            preemptions=scheduler.preemptions,
            prompt_tokens=outputs.prompt_tokens,
            cached_tokens=outputs.cached_tokens,
            generated_tokens=outputs.generated_tokens,
            drafted_tokens=drafter.drafted,
            accepted_tokens=drafter.accepted,
            slow_guides=self.guides.compile_cache.slow_guides,
            encoded_images=self._images.encoded if self._images else 0,
        )

    def stop(self, reason: str = "the server is shutting down") -> None:
        """Fail every open request and every later one."""
        self._admission.stop(reason)
        self._watchdog.close()
        self._wake()
        self.on_stop()

    def close(self, drain_seconds: float = 0) -> None:
        """Let open requests finish for up to `drain_seconds`, and fail those that remain."""
        deadline = time.monotonic() + drain_seconds
        while len(self._admission) and time.monotonic() < deadline:
            time.sleep(0.02)
        self.stop()
        self._thread.join(_JOIN_SECONDS)  # it may hang
        self.guides.close()

    def _post(self, function: Callable[..., None], *arguments: object) -> None:
        """Have the engine's thread call it."""
        self._loop.inbox.put(partial(function, *arguments))

    def _wake(self) -> None:
        self._post(lambda: None)

    def _run(self) -> None:
        try:
            while not self.stopped:
                self._watchdog.beat()
                self._loop.turn()
        except BaseException as error:
            log.exception("The engine stopped")
            self.stop(f"{type(error).__name__}: {error}")

    def _report_hang(self, timeout: float) -> None:
        frame = sys._current_frames().get(self._thread.ident or 0)
        log.error("The engine's thread hangs at\n%s", "".join(traceback.format_stack(frame)))
        self.stop(f"a step has hung for {timeout:g} s (step_timeout_seconds)")
