"""Keeps guided drafts from starving a GPU.

Each draft token needs a mask. With 256 streams on two cores, drafting for all of them left the device idle for two
thirds of the time, and gave fewer tokens than no drafts. So only as many draft as the guide helpers have time for.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_DECREASE, _INCREASE = 0.05, 0.01
_GOLDEN_RATIO = 0.6180339887


class StepTimes(NamedTuple):
    """The seconds of one overlapped step, and those of them that the host spent waiting."""

    total: float
    for_masks: float
    for_device: float


class DraftThrottle:
    def __init__(self) -> None:
        self._share = 1.0

    def record(self, times: StepTimes) -> None:
        device_was_idle = times.for_device < times.total / 20
        if device_was_idle and times.for_masks > times.total / 3:
            self._share = max(0.0, self._share - _DECREASE)
        else:
            self._share = min(1.0, self._share + _INCREASE)

    def allows(self, arrivals: NDArray[np.int64]) -> NDArray[np.bool_]:
        """The same sequences from step to step, since a late draft builds on the one before it."""
        return arrivals * _GOLDEN_RATIO % 1 < self._share
