"""The stage that turns each update into an upload, by a codec with error feedback. `decode` is its server's side."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from fedplat.compression import dense
from fedplat.compression.base import Codec
from fedplat.compression.loops import PORTABLE, Loops
from fedplat.compression.quantisers import Place
from fedplat.compression.wire_codec import Dense
from fedplat.core.context import Context
from fedplat.core.messages import Task, Upload
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.pipeline import device_sums, sums
from fedplat.pipeline.base import Outgoing, Receiver, Stage, State, with_entries_under
from fedplat.pipeline.decode import Decode
from fedplat.pipeline.error_feedback import MEMORY, RESIDUAL, VOID, Draft, ErrorFeedback
from fedplat.pipeline.sums import Sum
from fedplat.pipeline.vector_pool import VectorPool

#: The entry of a state that says which cluster's model its residual is of.
_MODEL = "model"
_ACCELERATORS = ("cuda",)


class Encode(Stage):
    name: ClassVar[str] = "codec"
    encodes: ClassVar[bool] = True

    def __init__(
        self, codec: Codec, sizes: Sequence[int], seed: int, loops: Loops = PORTABLE, is_simulated: bool = False
    ) -> None:
        """Only simulated clients are so many that they need a pool, and only their store can hold a GPU's tensors."""
        self.codec, self.sizes, self.seed, self._loops = codec, sizes, seed, loops
        self._feedback, self._lossless = ErrorFeedback(codec, sizes, loops), ErrorFeedback(Dense(), sizes, loops)
        self._empty = VectorPool(sum(sizes)).empty if is_simulated else lambda: np.empty(sum(sizes), np.float32)
        self._may_stay_on_device = is_simulated and sum(sizes) > 0 and device_sums.takes(codec)

    def send(self, chunk: Outgoing) -> None:
        tasks, losses, buffers = chunk.tasks, chunk.updates.losses.tolist(), self.buffer_bytes(chunk)
        states = [
            {} if task.is_lossless else self.for_model(task, state or {})
            for task, state in zip(tasks, chunk.pending, strict=True)
        ]

        def draft_of(row: int, update: Sum) -> Draft:
            task = tasks[row]
            if not math.isfinite(losses[row]):
                return VOID
            if task.is_lossless:
                return self._lossless.compress_sum(update, {}, self.place(task))
            room = self.room(task, buffers[row])
            return self._feedback.compress_sum(update, states[row], self.place(task), task.brief, room)

        @torch.no_grad()
        def drafts_of(rows: range, part: Updates) -> list[Draft]:
            residuals = [states[row].get(RESIDUAL) for row in rows]
            return list(map(draft_of, rows, self._sums(part, residuals, [tasks[row] for row in rows])))

        drafts = chunk.updates.map_parts(drafts_of, side_by_side=self.codec.is_thread_safe)
        for row, draft in enumerate(itertools.chain(*drafts)):
            if draft is VOID or not tasks[row].is_lossless:
                chunk.pending[row] = draft.pending
            chunk.uploads.append(Upload(draft.message + buffers[row], losses[row], draft.select_s, draft.residual_norm))

    def _sums(self, part: Updates, residuals: Sequence[Any], tasks: Sequence[Task]) -> Iterator[Sum]:
        factor, is_lossless = self._feedback.factor, any(task.is_lossless for task in tasks)
        if self._may_stay_on_device and part.losses.device.type in _ACCELERATORS and not is_lossless:
            return device_sums.on_device(part, residuals, factor, self.codec, list(map(self.place, tasks)))
        return sums.on_host(part, residuals, factor, self._loops, self._empty)

    def answer(self, task: Task, pending: State) -> tuple[Upload, State]:
        draft = self._feedback.compress_again(pending, self.place(task), task.brief)
        return Upload(draft.message, 0.0, None, draft.residual_norm), draft.pending or {}

    def commit(self, pending: State, used: bool) -> State:
        return self._feedback.commit(pending, used)

    def receiver(self, context: Context, model: Weights) -> Receiver:
        return Decode(self.codec, self.sizes, context, model, self._loops)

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
