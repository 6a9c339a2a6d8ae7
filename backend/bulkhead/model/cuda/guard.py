"""What stands between the engine and any runner on a GPU."""

import numpy as np

from bulkhead.model.batch import Batch, Features, Floats, SampleRows, Span
from bulkhead.model.cuda.device import Device
from bulkhead.model.cuda.step import BUCKETS
from bulkhead.model.runner import Forward, PendingTokens, Runner, Tower
from bulkhead.protocol.prompt import BLOCK_SIZE
from bulkhead.protocol.request import Logprobs


class GuardedRunner:
    """Checks each index on the host: on the device a bad one would spoil the CUDA context, for every request."""

    def __init__(self, device: Device, runner: Runner) -> None:
        self.capacity = runner.capacity
        self.tower: Tower | None = None
        self.adapters = runner.adapters
        self._device = device
        self._runner = runner

    def copy_block(self, source: int, target: int) -> None:
        with self._device.in_use():
            self._runner.copy_block(source, target)

    def forward(self, batch: Batch) -> "_GuardedForward":
        capacity = self.capacity
        if len(batch.tokens) > capacity.batch_tokens or batch.block_tables.shape[1] > capacity.sequences:
            raise ValueError(f"a batch is over {capacity.batch_tokens} tokens or {capacity.sequences} sequences")
        _check("token", batch.tokens, capacity.vocabulary)
        _check("token", batch.targets, capacity.vocabulary)
        _check("position", batch.positions, capacity.context)
        _check("block", batch.block_tables, capacity.blocks)
        with self._device.in_use():
            return _GuardedForward(self._device, self._runner.forward(batch), capacity.vocabulary)

    def warm_up(self, samples: bool = True) -> None:
        """Compile every kernel that a request can need, and prove that the largest step fits. Writes to block 0."""
        capacity = self.capacity
        most = min(capacity.batch_tokens, capacity.sequences * capacity.context)
        # Tiles and splits change only at powers of two.
        for tokens in {min(1 << power, most) for power in range(BUCKETS[-1].bit_length())} | {most}:
            lengths = [min(capacity.context, tokens - start) for start in range(0, tokens, capacity.context)]
            tables = [[0] * -(-max(lengths) // BLOCK_SIZE)] * len(capacity.windows)
            batch = Batch.of([Span([0] * length, 0, tables, samples=1) for length in lengths])
            forward = self.forward(batch if samples else batch.without_outputs())
            if samples:
                forward.sample(_demanding_rows(len(lengths), capacity.vocabulary)).wait()


class _GuardedForward:
    def __init__(self, device: Device, forward: Forward, vocabulary: int) -> None:
        self._device = device
        self._forward = forward
        self._vocabulary = vocabulary

    def sample(self, rows: SampleRows) -> PendingTokens:
        _check("token", rows.adjust_tokens, self._vocabulary)
        with self._device.in_use():
            pending = self._forward.sample(rows)
        return PendingTokens(self._device.in_use()(pending.wait))

    def logprobs(self) -> list[Logprobs]:
        with self._device.in_use():
            return self._forward.logprobs()

    def hidden_states(self) -> Floats:
        with self._device.in_use():
            return self._forward.hidden_states()

    def features(self) -> Features:
        with self._device.in_use():
            return self._forward.features()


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
