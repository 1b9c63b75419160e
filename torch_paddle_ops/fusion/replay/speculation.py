"""Launches a module's last recording before its guards run, so that the GPU does not wait for them.

This is limited to a recording that writes only its own memory, and cannot fail. If the guards or
the policy then choose otherwise, its outputs are never read.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .recording import Recording

MIN_STREAK = 2  # consecutive calls on one recording; each wrong prediction doubles it


class Predictor:
    """Of one module's next recording."""

    def __init__(self) -> None:
        self._recording: Any = lambda: None
        self._argument_indices: list[int] = []  # of the recording's copied inputs
        self._streak, self._min_streak = 0, MIN_STREAK
        self._is_unconfirmed = False

    def launch(self, args: Sequence[Any]) -> Any:
        """Returns a token for Recording.run_forward, or None if nothing was launched."""
        if self._is_unconfirmed:
            self._streak, self._min_streak, self._is_unconfirmed = 0, 2 * self._min_streak, False
        recording = self._recording() if self._streak >= self._min_streak else None
        if recording is None or any(index >= len(args) for index in self._argument_indices):
            return None
        token = recording.launch_early([args[index] for index in self._argument_indices])
        self._is_unconfirmed = token is not None
        return token

    def record_replay(self, recording: Recording, args: Sequence[Any], inputs: Any) -> None:
        if recording is self._recording():
            self._streak, self._is_unconfirmed = self._streak + 1, False
            return
        positions = {id(x): index for index, x in enumerate(args) if type(x) is Tensor}
        indices: list[Any] = [positions.get(id(inputs[index])) for index in recording.graph.copied]
        self._streak, self._argument_indices = 1, indices
        is_safe = recording.is_pure and None not in indices
        self._recording = weakref.ref(recording) if is_safe else lambda: None
