"""Turns a client's training into what it uploads, alike in the simulator and on a real client."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fedplat.compression import dense
from fedplat.compression.base import State
from fedplat.compression.quantisers import Floats, Place
from fedplat.compression.sender import VOID, Sender
from fedplat.core.messages import Task, Upload
from fedplat.core.updates import Updates


class Trained(NamedTuple):
    client: int
    delta: Floats
    loss: float
    buffers: dict[str, Tensor]


def each_client(chunk: Updates) -> Iterator[Trained]:
    with torch.no_grad():
        deltas, buffers = chunk.deltas().cpu().numpy(), {name: rows.cpu() for name, rows in chunk.buffers.items()}
    for row, (work, loss) in enumerate(zip(chunk.work, chunk.losses.tolist(), strict=True)):
        yield Trained(work.client, deltas[row], loss, {name: rows[row] for name, rows in buffers.items()})


@dataclass(frozen=True)
class Uploader:
    """Each upload comes with the client's draft: None if its state is to stay as it was."""

    sender: Sender
    seed: int

    def first(self, task: Task, trained: Trained, kept: State) -> tuple[Upload, State | None]:
        place, buffers = Place(self.seed, task.round, task.client), dense.write_buffers(trained.buffers)
        most = None if task.plan.budget_bytes is None else task.plan.budget_bytes - len(buffers)
        draft = self.sender.first(trained.delta, kept, place, task.brief, most) if math.isfinite(trained.loss) else VOID
        return Upload(draft.message + buffers, trained.loss, draft.select_s, draft.residual_norm), draft.state

    def second(self, round: int, client: int, request: bytes, draft: State) -> tuple[Upload, State]:
        again = self.sender.second(draft, Place(self.seed, round, client), request)
        return Upload(again.message, 0.0, None, again.residual_norm), again.state or {}
