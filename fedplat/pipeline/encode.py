"""The stage that turns each update into an upload, by a codec with error feedback. `decode` is its server's side."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch

from fedplat.compression import dense
from fedplat.compression.base import Codec
from fedplat.compression.quantisers import Place
from fedplat.compression.wire_codec import Dense
from fedplat.core.context import Context
from fedplat.core.messages import Task, Upload
from fedplat.core.weights import Weights
from fedplat.pipeline.base import Outgoing, Receiver, Stage, State, with_entries_under
from fedplat.pipeline.decode import Decode
from fedplat.pipeline.error_feedback import MEMORY, RESIDUAL, VOID, ErrorFeedback

#: The entry of a state that says which cluster's model its residual is of.
_MODEL = "model"


class Encode(Stage):
    name: ClassVar[str] = "codec"
    encodes: ClassVar[bool] = True

    def __init__(self, codec: Codec, sizes: Sequence[int], seed: int) -> None:
        self.codec, self.sizes, self.seed = codec, sizes, seed
        self._feedback, self._lossless = ErrorFeedback(codec, sizes), ErrorFeedback(Dense(), sizes)

    @torch.no_grad()
    def send(self, chunk: Outgoing) -> None:
        deltas, losses = chunk.updates.deltas().cpu().numpy(), chunk.updates.losses.tolist()
        for row, (task, beside) in enumerate(zip(chunk.tasks, self.buffer_bytes(chunk), strict=True)):
            if not math.isfinite(losses[row]):
                draft = VOID
            elif task.is_lossless:
                draft = self._lossless.compress(deltas[row], {}, self.place(task))
            else:
                state, room = self.for_model(task, chunk.pending[row] or {}), self.room(task, beside)
                draft = self._feedback.compress(deltas[row], state, self.place(task), task.brief, room)
            if draft is VOID or not task.is_lossless:
                chunk.pending[row] = draft.pending
            chunk.uploads.append(Upload(draft.message + beside, losses[row], draft.select_s, draft.residual_norm))

    def answer(self, task: Task, pending: State) -> tuple[Upload, State]:
        draft = self._feedback.compress_again(pending, self.place(task), task.brief)
        return Upload(draft.message, 0.0, None, draft.residual_norm), draft.pending or {}

    def commit(self, pending: State, used: bool) -> State:
        return self._feedback.commit(pending, used)

    def receiver(self, context: Context, model: Weights) -> Receiver:
        return Decode(self.codec, self.sizes, context, model)

    def place(self, task: Task) -> Place:
        return Place(self.seed, task.stream, task.client)

    def for_model(self, task: Task, state: State) -> State:
        """`state`, without what the codec kept for another cluster's model."""
        if int(state.get(_MODEL, 0)) == task.model or not self.codec.keeps_state:
            return state
        rest = {name: array for name, array in with_entries_under(MEMORY, state, {}).items() if name != RESIDUAL}
        return rest | {_MODEL: np.array(task.model)}

    @staticmethod
    def buffer_bytes(chunk: Outgoing) -> list[bytes]:
        """Each client's buffers, which follow its message as they are stored."""
        buffers = {name: rows.cpu() for name, rows in chunk.updates.buffers.items()}
        rows = range(len(chunk.tasks))
        return [dense.write_buffers({name: values[row] for name, values in buffers.items()}) for row in rows]

    @staticmethod
    def room(task: Task, beside: bytes) -> int | None:
        return None if task.plan.budget_bytes is None else task.plan.budget_bytes - len(beside)
