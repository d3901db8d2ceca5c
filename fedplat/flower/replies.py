"""Turns what a client sent into a reply that the round loop can trust, or says why it cannot be."""

from __future__ import annotations

import math
from dataclasses import dataclass

from flwr.app import Message

from fedplat.compression import dense
from fedplat.core.errors import MessageError
from fedplat.core.messages import Reply, Task
from fedplat.core.updates import DenseDeltas, Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Work
from fedplat.flower import protocol
from fedplat.flower.protocol import Result


@dataclass(frozen=True)
class Sent:
    """A task, and what the server knew when it left."""

    task: Task
    weights: Weights
    at_s: float
    claimed_samples: int
    counted_samples: int


def read_reply(answer: Message, sent: Sent, now_s: float, max_loss: float) -> tuple[Reply, Updates, int]:
    """The reply, its update, and the largest batch that the client can take now."""
    task = sent.task
    result, payload = protocol.unpack(answer, Result)
    _check(result, sent, max_loss)
    delta = dense.decode(payload, sent.weights)
    if not delta.vector.dot(delta.vector).isfinite() and delta.vector.isfinite().all():
        raise MessageError("its update is too large to add up")
    work = Work(task.round, task.client, sent.counted_samples, result.batch_size, result.steps, task.plan.lr)
    # The two clocks need not agree, so the upload is whatever the client's own times leave of the server's.
    busy_s, reported_s = now_s - sent.at_s, result.download_s + result.probe_s + result.compute_s
    scale = busy_s / reported_s if reported_s > busy_s else 1.0
    reply = Reply(
        task=task,
        at_s=now_s,
        work=work,
        download_s=scale * result.download_s,
        probe_s=scale * result.probe_s,
        compute_s=scale * result.compute_s,
        upload_s=max(busy_s - reported_s, 0.0),
        up_bytes=len(payload),
    )
    losses = delta.vector.new_tensor([math.nan if result.loss is None else result.loss])
    buffers = {name: buffer[None] for name, buffer in delta.buffers.items()}
    return reply, Updates([work], losses, buffers, DenseDeltas(delta.vector[None])), result.max_batch


def _check(result: Result, sent: Sent, max_loss: float) -> None:
    task = sent.task
    if (result.client, result.round) != (task.client, task.round):
        raise MessageError(f"it is signed as client {result.client} in round {result.round}")
    if result.version != task.version:
        raise MessageError(f"it starts from model version {result.version}, and the task from {task.version}")
    if result.samples != sent.claimed_samples:
        raise MessageError(f"it claims {result.samples:,} samples, and the client joined with {sent.claimed_samples:,}")
    batch, steps = task.plan.fitted(sent.claimed_samples, result.max_batch)
    if result.batch_size != batch or result.steps > steps:
        raise MessageError(
            f"it claims {result.steps:,} steps of {result.batch_size:,}, and the plan allows {steps:,} of {batch:,}"
        )
    # Otherwise one client could end the run as diverged.
    if result.loss is not None and result.loss > max_loss:
        raise MessageError(f"its loss of {result.loss:.3g} is above evaluate.max_loss")
