"""Turns what a client sent into a reply that the round loop can trust, or says why it cannot be."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch

from fedplat.compression import dense
from fedplat.core.errors import MessageError, OutOfRange
from fedplat.core.messages import Reply, Score, Task, Upload
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Work
from fedplat.flower.protocol.content import (
    Body,
    unpack,
)
from fedplat.flower.protocol.messages import Answer, Result, Scores
from fedplat.flower.protocol.stored_delta import StoredDelta


@dataclass(frozen=True)
class Sent:
    """A task, and what the server knew when it left."""

    task: Task
    weights: Weights
    at_s: float
    claimed_samples: int
    counted_samples: int


def read_reply(answer: Body, sent: Sent, now_s: float, max_loss: float) -> tuple[Reply, Result]:
    """The reply, whose upload is still to be decoded, and its header."""
    task = sent.task
    result, payload = unpack(answer, Result)
    _check(result, sent, max_loss)
    work = task.work(sent.counted_samples, result.batch_size, result.steps)
    work.epsilon = result.epsilon
    upload = Upload(payload, math.nan if result.loss is None else result.loss, result.select_s, result.residual_norm)
    return _timed(sent, now_s, work, upload, result.download_s, result.probe_s, result.compute_s), result


def read_follow_up(answer: Body, sent: Sent, now_s: float, work: Work) -> Reply:
    header, payload = unpack(answer, Answer)
    _check_signature(header, sent.task)
    return _timed(sent, now_s, work, Upload(payload, 0.0, None, header.residual_norm), header.download_s, 0.0, 0.0)


def read_scores(answer: Body | None, asked: Collection[int], max_loss: float, tally_size: int) -> dict[int, Score]:
    """The first client's score gets the tallies of them all."""
    (header, payload), scores = unpack(answer, Scores), dict[int, Score]()
    if len(payload) != 8 * tally_size * bool(header.scores) or not (abs(np.frombuffer(payload, "<f8")) < 1e100).all():
        raise MessageError("its metrics are not the experiment's, or are not finite")
    for client, samples, correct, loss_sum in header.scores:
        if client not in asked or correct > samples:
            raise MessageError(f"it claims {correct:,.0f} of {samples:,} for client {client}")
        if loss_sum is None or abs(loss_sum) > max_loss * samples:
            raise MessageError("its loss is above evaluate.max_loss")
        scores[client] = Score(
            samples, correct, loss_sum, np.frombuffer(payload, "<f8") if payload and not scores else None
        )
    return scores


def take_dense(reply: Reply, weights: Weights) -> Updates:
    """Check a dense upload, and take it off the reply, which is kept for longer."""
    upload, reply.upload = reply.upload, None
    assert upload is not None
    vector, buffers = dense.parse(upload.payload, weights)
    delta = StoredDelta(vector, weights.vector)
    if delta.is_finite and not delta.square <= torch.finfo(weights.vector.dtype).max:
        raise OutOfRange("its update is too large to add up")
    rows = {name: buffer[None] for name, buffer in buffers.items()}
    return Updates([reply.work], weights.vector.new_tensor([upload.loss]), rows, delta)


def _timed(
    sent: Sent, now_s: float, work: Work, upload: Upload, download_s: float, probe_s: float, compute_s: float
) -> Reply:
    # The two clocks need not agree, so the upload is whatever the client's own times leave of the server's.
    busy_s, reported_s = now_s - sent.at_s, download_s + probe_s + compute_s
    scale = busy_s / reported_s if reported_s > busy_s else 1.0
    return Reply(
        task=sent.task,
        at_s=now_s,
        work=work,
        download_s=scale * download_s,
        probe_s=scale * probe_s,
        compute_s=scale * compute_s,
        upload_s=max(busy_s - reported_s, 0.0),
        up_bytes=len(upload.payload),
        upload=upload,
    )


def _check_signature(header: Answer, task: Task) -> None:
    if (header.client, header.round) != (task.client, task.round):
        raise MessageError(f"it is signed as client {header.client} in round {header.round}")


def _check(result: Result, sent: Sent, max_loss: float) -> None:
    task = sent.task
    _check_signature(result, task)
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
    if result.loss is not None and abs(result.loss) > max_loss:
        raise OutOfRange(f"its loss of {result.loss:.3g} is above evaluate.max_loss")
