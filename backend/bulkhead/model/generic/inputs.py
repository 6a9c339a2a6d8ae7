"""Puts a forward pass's inputs on the device."""

import numpy as np
import torch


class InputTensors:
    """For a step that is padded to a bucket, each input goes to the same memory every time, where a graph reads it."""

    def __init__(self, device: torch.device) -> None:
        self.bucket: int | None = None
        """Of the current step."""
        self._device = device
        self._fixed: dict[tuple[str, int], torch.Tensor] = {}

    def indices(self, name: str, values: np.ndarray) -> torch.Tensor:
        on_host = torch.from_numpy(values).long()
        on_host = on_host.pin_memory() if self._device.type == "cuda" else on_host  # or the copy could wait
        return self.rows(name, on_host.to(self._device, non_blocking=True))

    def rows(self, name: str, values: torch.Tensor) -> torch.Tensor:
        """`values` have a row for each token. The padding is zeros."""
        if not self.bucket:
            return values
        if (fixed := self._fixed.get((name, self.bucket))) is None:
            fixed = self._fixed[name, self.bucket] = values.new_empty((self.bucket, *values.shape[1:]))
        fixed[: len(values)] = values
        fixed[len(values) :].zero_()
        return fixed
