"""What stands between the engine and any runner on a GPU."""

from collections.abc import Callable
from functools import partial

import numpy as np

from bulkhead.model.batch import Batch, Sampled, SampleRows, Span
from bulkhead.model.cuda.device import Device
from bulkhead.model.cuda.step import BUCKETS
from bulkhead.model.runner import Runner, StepFuture, Tower
from bulkhead.protocol.prompt import BLOCK_SIZE


class GuardedRunner:
    """Checks each index on the host: on the device a bad one would spoil the CUDA context, for every request."""

    def __init__(self, device: Device, runner: Runner) -> None:
        self.capacity = runner.capacity
        self.tower: Tower | None = None
        self._device = device
        self._runner = runner

    def copy_block(self, source: int, target: int) -> None:
        with self._device.in_use():
            self._runner.copy_block(source, target)

    def submit(self, batch: Batch) -> StepFuture:
        capacity = self.capacity
        if len(batch.tokens) > capacity.batch_tokens or len(batch.block_tables) > capacity.sequences:
            raise ValueError(f"a batch is over {capacity.batch_tokens} tokens or {capacity.sequences} sequences")
        _check("token", batch.tokens, capacity.vocabulary)
        _check("position", batch.positions, capacity.context)
        for group in batch.by_group():
            _check("block", group.block_tables, capacity.blocks)
        with self._device.in_use():
            future = self._runner.submit(batch)
        return StepFuture.queued(partial(self._queue, future))

    def _queue(self, future: StepFuture, rows: SampleRows) -> Callable[[], Sampled]:
        _check("token", rows.adjust_tokens, self.capacity.vocabulary)
        with self._device.in_use():
            read = future.begin(rows)
        return self._device.in_use()(read)

    def warm_up(self) -> None:
        """Compile every kernel that a request can need, and prove that the largest step fits. Writes to block 0."""
        capacity = self.capacity
        most = min(capacity.batch_tokens, capacity.sequences * capacity.context)
        # Tiles and splits change only at powers of two.
        for tokens in {min(1 << power, most) for power in range(BUCKETS[-1].bit_length())} | {most}:
            lengths = [min(capacity.context, tokens - start) for start in range(0, tokens, capacity.context)]
            table, other_groups = [0] * -(-max(lengths) // BLOCK_SIZE), len(capacity.windows) - 1
            future = self.submit(Batch.of([Span([0] * n, 0, table, 1, [table] * other_groups) for n in lengths]))
            future.result(_demanding_rows(len(lengths), capacity.vocabulary))


def _check(name: str, indices: np.ndarray, limit: int) -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < limit:
        raise ValueError(f"a {name} is outside 0 to {limit - 1}")


def _demanding_rows(count: int, vocabulary: int) -> SampleRows:
    return SampleRows.of(
        count,
        np.full((1, -(-vocabulary // 32)), -1, np.int32),
        temperature=0.5,
        logprobs=1,
        mask_rows=0,
        adjust_starts=np.arange(count + 1),
        adjust_tokens=np.zeros(count),
        adjust_penalties=np.ones(count),
        adjust_biases=np.ones(count),
    )
