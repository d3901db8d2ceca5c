"""The stage that keeps a client's residual in step with the narrow model that it trains."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedplat.models.windows import Windows
from fedplat.pipeline.base import Outgoing, Stage
from fedplat.pipeline.error_feedback import RESIDUAL

#: The entry of a state with the width and the shift that its residual is of. Without it, that is the whole model.
_WINDOW, _WHOLE = "window", (1.0, 0)


class MoveResidual(Stage):
    """A residual keeps the entries that the next window holds too. A small device has no room for the others."""

    name: ClassVar[str] = "window"

    def __init__(self, windows: Windows) -> None:
        self._windows = windows

    def send(self, chunk: Outgoing) -> None:
        for row, task in enumerate(chunk.tasks):
            state, now = (
                dict(chunk.pending[row] or {}),
                (task.plan.width, self._windows.shift(task.plan.width, task.round)),
            )
            width, shift = state.pop(_WINDOW, _WHOLE)
            if (before := (float(width), int(shift))) != now and RESIDUAL in state:
                moved = self._moved(torch.as_tensor(state[RESIDUAL]).to(chunk.start.vector), before, now)
                state[RESIDUAL] = moved if isinstance(state[RESIDUAL], Tensor) else moved.cpu().numpy()
            if chunk.pending[row] is not None:
                chunk.pending[row] = state if now == _WHOLE else state | {_WINDOW: np.array(now, float)}

    def _moved(self, residual: Tensor, before: tuple[float, int], now: tuple[float, int]) -> Tensor:
        if before != _WHOLE:
            window = self._windows.at(*before)
            residual = residual.new_zeros(self._windows.size).index_copy_(0, window.held, residual / window.scales)
        if now == _WHOLE:
            return residual
        window = self._windows.at(*now)
        return residual[window.held] * window.scales
