"""What a step takes beyond the device's times from start-up, learnt while serving."""

import numpy as np

_SMOOTHING = 0.05
_SHARPNESS = 6
"""Both the host's and the device's times vary from step to step, so their mean maximum is a soft one of the means."""
_LEAST_CHANGE = 2e-3
"""One step counts for at most twice the estimate and this many seconds, so that a stall cannot move it far."""


class HostTime:
    """The host prepares a step while the device runs the one before, so the slower of the two sets the pace.

    With a small model and many requests that is the host, and more drafts are then free until the device catches up.
    """

    def __init__(self) -> None:
        self._overlapped = 0.0
        self._added = 0.0

    def paced(self, device_seconds: np.ndarray, overlaps: bool) -> np.ndarray:
        """A step's time, without `added`. `overlaps` is false if the host may wait for the device within a step."""
        if not overlaps:
            return device_seconds
        return (device_seconds**_SHARPNESS + self._overlapped**_SHARPNESS) ** (1 / _SHARPNESS)

    @property
    def added(self) -> float:
        """The time that every round takes on top of that."""
        return self._added

    def observe_host(self, seconds: float) -> None:
        """`seconds` went from one step's result to the launch of the step after the next."""
        seconds = min(max(seconds, 0), 2 * self._overlapped + _LEAST_CHANGE)
        self._overlapped += _SMOOTHING * (seconds - self._overlapped)

    def observe_round(self, predicted: float, seconds: float) -> None:
        added = min(max(seconds - predicted, 0), predicted + 2 * self._added)
        self._added += _SMOOTHING * (added - self._added)
