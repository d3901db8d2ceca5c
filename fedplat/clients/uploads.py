"""Turns a client's training into what it uploads, alike in the simulator and on a real client."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedplat.compression import dense
from fedplat.compression.base import State, Whole
from fedplat.compression.quantisers import Floats, Place
from fedplat.core.messages import ANCHOR, Task, Upload
from fedplat.core.updates import Updates
from fedplat.core.weights import CONTROL, Weights
from fedplat.core.work import Work, effective_steps
from fedplat.pipeline.error_feedback import VOID, Sender

_VARIATE, _NEXT_VARIATE, _MODEL = "variate", "next-variate", "model"


class Trained(NamedTuple):
    work: Work
    delta: Floats
    loss: float
    buffers: dict[str, Tensor]


def each_client(chunk: Updates) -> Iterator[Trained]:
    with torch.no_grad():
        deltas, buffers = chunk.deltas().cpu().numpy(), {name: rows.cpu() for name, rows in chunk.buffers.items()}
    for row, (work, loss) in enumerate(zip(chunk.work, chunk.losses.tolist(), strict=True)):
        yield Trained(work, deltas[row], loss, {name: rows[row] for name, rows in buffers.items()})


@dataclass(frozen=True)
class Uploader:
    """Each upload comes with the client's draft: None if its state is to stay as it was."""

    sender: Sender
    seed: int
    momentum: float

    def correction(self, weights: Weights, kept: State) -> Tensor | None:
        """SCAFFOLD's c - c_i."""
        control = weights.buffers.get(CONTROL)
        return (
            control
            if control is None or _VARIATE not in kept
            else control - torch.from_numpy(kept[_VARIATE]).to(control)
        )

    def firsts(
        self, tasks: Sequence[Task], chunk: Updates, kept: Sequence[State], weights: Weights
    ) -> Iterator[tuple[Upload, State | None]]:
        """`first` for each client of a chunk."""
        for task, trained, own in zip(tasks, each_client(chunk), kept, strict=True):
            yield self.first(task, trained, own, weights)

    def _for_model(self, task: Task, kept: State) -> State:
        """What was kept for another cluster's model is void."""
        if int(kept.get(_MODEL, 0)) == task.model:
            return kept
        return {_MODEL: np.array(task.model)} if task.model != ANCHOR and self.sender.codec.keeps_state else {}

    @staticmethod
    def _room(task: Task, beside: bytes) -> int | None:
        return None if task.plan.budget_bytes is None else task.plan.budget_bytes - len(beside)

    def first(self, task: Task, trained: Trained, kept: State, weights: Weights) -> tuple[Upload, State | None]:
        buffers, work, kept = trained.buffers, trained.work, self._for_model(task, kept)
        sender = Sender(Whole(), self.sender.sizes) if task.model == ANCHOR else self.sender
        if CONTROL in weights.buffers:
            # The mean corrected gradient is -delta / (lr x steps). Less the correction, that is the new c_i.
            with np.errstate(all="ignore"):
                mean = -trained.delta / np.float32(work.lr * effective_steps(work.steps, self.momentum) or 1.0)
                change = mean - weights.buffers[CONTROL].cpu().numpy()
                kept = kept | {_NEXT_VARIATE: change + kept.get(_VARIATE, np.float32(0))}
            buffers = buffers | {CONTROL: torch.from_numpy(change)}
        place, beside = Place(self.seed, task.stream, task.client), dense.write_buffers(buffers)
        most = self._room(task, beside)
        draft = sender.first(trained.delta, kept, place, task.brief, most) if math.isfinite(trained.loss) else VOID
        return Upload(draft.message + beside, trained.loss, draft.select_s, draft.residual_norm), draft.state or None

    def settled(self, draft: State, used: bool) -> State:
        """The state that follows a draft. A control variate changes only if the server's did."""
        state = self.sender.settled(draft, used)
        if (variate := state.pop(_NEXT_VARIATE, None)) is not None and used:
            state[_VARIATE] = variate
        return state

    def second(self, round: int, client: int, request: bytes, draft: State) -> tuple[Upload, State]:
        again = self.sender.second(draft, Place(self.seed, round, client), request)
        return Upload(again.message, 0.0, None, again.residual_norm), again.state or {}
