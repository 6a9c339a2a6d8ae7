"""One stage's part of a step: it takes the hidden states of the stage before, runs its layers, and hands theirs on.

The tapped hidden states that a draft head reads travel with them, to the last stage.
"""

from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from bulkhead.model.architecture import Architecture
from bulkhead.model.batch import Batch, Features, Floats, SampleRows
from bulkhead.model.runner import Forward, PendingTokens, Runner
from bulkhead.protocol.request import Logprobs


class Stage:
    def __init__(self, runner: Runner, architecture: Architecture, dtype: torch.dtype) -> None:
        """`dtype` is the model's, which all stages have."""
        self._runner = runner
        self._ranks = architecture.ranks
        self._width = architecture.hidden_size
        self._taps, self._earlier_taps = len(architecture.taps), architecture.earlier_taps
        self._dtype = torch.float32 if self._ranks.device.type == "cpu" else dtype
        self._sending: deque[Any] = deque()

    def receive(self, batch: Batch) -> torch.Tensor | None:
        """Once for each step, even if that has failed."""
        if not self._ranks.stage:
            return None
        self._ranks.receive_into(received := self._zeros(batch, self._earlier_taps + 1))
        return received

    def run(self, batch: Batch, received: torch.Tensor | None) -> Forward:
        if received is None:
            return self._runner.forward(batch)
        tapped, hidden = received[:, : -self._width], received[:, -self._width :]
        forward = self._runner.forward(replace(batch, tokens=np.zeros_like(batch.tokens), features=hidden))
        return _AfterEarlierStages(forward, tapped, has_taps=bool(self._taps))

    def hand_on(self, batch: Batch, forward: Forward | None) -> None:
        """Without `forward`, the step has failed here, and the next stage gets zeros so that it keeps in step."""
        if self._ranks.in_last_stage:
            return
        features = forward.features() if forward else self._zeros(batch, self._earlier_taps + self._taps)
        self._sending.append(self._ranks.send_on(features.to(self._dtype)))
        if len(self._sending) > self._ranks.stages:  # no more steps are in flight, so that one has arrived
            self._sending.popleft().wait()

    def _zeros(self, batch: Batch, parts: int) -> torch.Tensor:
        return torch.zeros(len(batch.tokens), parts * self._width, dtype=self._dtype, device=self._ranks.device)


@dataclass(frozen=True)
class _AfterEarlierStages:
    forward: Forward
    tapped: torch.Tensor
    has_taps: bool

    def sample(self, rows: SampleRows) -> PendingTokens:
        return self.forward.sample(rows)

    def logprobs(self) -> list[Logprobs]:
        return self.forward.logprobs()

    def hidden_states(self) -> Floats:
        return self.forward.hidden_states()

    def features(self) -> Features:
        return torch.cat([self.tapped, self.forward.features()], dim=1) if self.has_taps else self.tapped
