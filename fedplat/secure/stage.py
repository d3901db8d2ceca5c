"""Secure aggregation as the last stage of the update pipeline. This is a client's side, and `receiver` the server's."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import torch

from fedplat.core.context import Context
from fedplat.core.errors import MessageError
from fedplat.core.messages import Task, Upload
from fedplat.core.weights import Weights
from fedplat.pipeline.base import Outgoing, Receiver, Stage, State, entries_under, with_entries_under
from fedplat.secure import buffers, exact, stand_ins
from fedplat.secure.code import Code, Seat, Update
from fedplat.secure.grid import norm_of
from fedplat.secure.protocol.collector import Collector
from fedplat.secure.protocol.graph import Tolerance
from fedplat.secure.protocol.messages import BOX_BYTES, Setup, Step, Subject
from fedplat.secure.protocol.participant import Participant, Trust
from fedplat.secure.protocol.ring import Vector
from fedplat.secure.receiver import SumReceiver

#: A state has the residual, and while a sum lasts, all that is under the prefix.
_RESIDUAL, _OPEN = "secure_residual", "secure_sum."
#: For the clock, in values coded, as timed on an AMD EPYC: a neighbour's keys and shares, and one byte of one mask.
_NEIGHBOUR_EFFORT, _MASK_EFFORT = 12_000, 0.016


@dataclass
class SecureSum(Stage):
    code: Code
    tolerance: Tolerance
    #: A hash of the settings that the clients and the server must share.
    job: bytes
    #: Whether clients may be given different rates.
    is_planned: bool
    #: Gives what a client holds for itself. With None, both sides skip the cryptography.
    trust_of: Callable[[int], Trust] | None
    _participants: dict[int, Participant] = field(default_factory=dict)

    name: ClassVar[str] = "secure"
    encodes: ClassVar[bool] = True

    def subject(self, task: Task, model: Weights) -> Subject:
        """Neighbours go on only if they have the same. A rate of 0 for all but one would single that one out."""
        rate = repr(None if self.is_planned else task.plan.lr).encode()
        return Subject(self.job, (task.round << 16) + task.inner, model_hash(model) + rate)

    def send(self, chunk: Outgoing) -> None:
        """A client holds its update back, and sends its keys. One whose update is not finite sends nothing."""
        updates, write = chunk.updates, chunk.updates.writer()
        changes, losses = (
            buffers.changes(updates.buffers, chunk.start.buffers, len(chunk.tasks)),
            updates.losses.tolist(),
        )
        for row, task in enumerate(chunk.tasks):
            state, delta = chunk.pending[row] or {}, np.empty(len(chunk.start.vector), np.float32)
            write(row, delta)
            if self.code.feedback and _RESIDUAL in state:
                delta += state[_RESIDUAL]
            rest = np.concatenate([[updates.work[row].samples, losses[row]], changes[row]])
            if not (norm_of(delta) < 1e37 and (abs(rest) < exact.LARGEST).all()):
                if not self.code.hides_failures:
                    chunk.pending[row] = None
                    chunk.uploads.append(Upload(b"", 0.0))
                    continue
                delta[:], rest[1:] = 0, 0
            chunk.pending[row] = with_entries_under(_OPEN, state, {"delta": delta, "rest": rest})
            chunk.uploads.append(Upload(self._keys(task, chunk.start), 0.0))

    def _keys(self, task: Task, model: Weights) -> bytes:
        if self.trust_of is None:
            return stand_ins.KEYS
        participant = Participant(task.client, self.trust_of(task.client), self.tolerance, self.subject(task, model))
        self._participants[task.client] = participant
        return participant.keys

    def answer(self, task: Task, pending: State) -> tuple[Upload, State]:
        own = entries_under(_OPEN, pending)

        def contribute(setup: Setup) -> Vector:
            rest, place = own.pop("rest"), setup.cohort.index(task.client)
            seat = Seat(task.stream, place, len(setup.cohort), int(rest[0]), setup.terms)
            vector, left_out = self.code.vector(Update(own.pop("delta"), float(rest[1]), rest[2:]), seat)
            if left_out is not None:
                own["residual"] = np.multiply(left_out, self.code.feedback, out=left_out)
            return vector

        if self.trust_of is None:
            own[str(task.exchange)] = np.frombuffer(task.brief, np.uint8).copy()
            heard = {step.value: own[str(step.value)].tobytes() for step in Step if str(step.value) in own}
            message = stand_ins.answer(task.exchange, heard, self.tolerance, contribute)
        elif participant := self._participants.get(task.client):
            message = participant.answer(task.exchange, task.brief, contribute)
            if task.exchange == Step.UNMASK:
                del self._participants[task.client]
        else:
            raise MessageError("it asks about a secure sum that has ended, or whose secrets were lost in a restart")
        effort = _effort(task, len(message), len(pending.get(_OPEN + "delta", ())))
        is_changed = self.trust_of is None or task.exchange == Step.MASKED
        return Upload(message, 0.0, effort=effort), with_entries_under(_OPEN, pending, own) if is_changed else pending

    def commit(self, pending: State, used: bool) -> State:
        """An update that was not in a sound sum leaves the residual as it was."""
        kept, residual = with_entries_under(_OPEN, pending, {}), pending.get(_OPEN + "residual")
        return kept | {_RESIDUAL: residual} if used and residual is not None else kept

    def receiver(self, context: Context, model: Weights) -> Receiver:
        kind = Collector if self.trust_of else stand_ins.StandInCollector
        return SumReceiver(
            lambda task, describe: kind(self.tolerance, self.subject(task, model), describe), self.code, context, model
        )


class PrivateSum(SecureSum):
    """Its state is the clipping bound, as under central privacy."""

    name: ClassVar[str] = "privacy"
    outlasts_shape: ClassVar[bool] = True


def model_hash(model: Weights) -> bytes:
    digest = hashlib.sha256()
    for tensor in (model.vector, *(model.buffers[name] for name in sorted(model.buffers))):
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def _effort(task: Task, sent: int, values: int) -> float:
    """Each neighbour adds `BOX_BYTES` to the second message, and to the request for the third."""
    if task.exchange == Step.SHARES:
        return sent / BOX_BYTES * _NEIGHBOUR_EFFORT
    return values + (1 + len(task.brief) // BOX_BYTES) * sent * _MASK_EFFORT if task.exchange == Step.MASKED else 0.0
