"""One client's side of the protocol, behind a long-lived node or a ClientApp alike.

Messages carry numbers and weights. What code runs here, and on what data, is the operator's choice alone.
"""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from flwr.app import Error, Message, RecordDict

from fedplat.clients.ledger import Ledger
from fedplat.clients.reporting import Reporter
from fedplat.clients.timer import Worker
from fedplat.compression import dense
from fedplat.core import units
from fedplat.core.errors import MessageError
from fedplat.core.messages import Task
from fedplat.core.weights import Weights
from fedplat.core.work import stream_of
from fedplat.flower.node.handler import Handler
from fedplat.flower.protocol import messages
from fedplat.flower.protocol.messages import (
    Answer,
    EvaluateRequest,
    Hello,
    Introduction,
    Offer,
    Payload,
    Request,
    Result,
    Survey,
    Surveyed,
    Terms,
    TrainRequest,
)

events = logging.getLogger("fedplat.events")
_HEADERS: dict[str, type[Request]] = {
    messages.TRAIN: TrainRequest,
    messages.AGAIN: Request,
    messages.EVALUATE: EvaluateRequest,
}


class Hand(NamedTuple):
    """What trains and encodes one form of the model."""

    worker: Worker
    ledger: Ledger
    reporter: Reporter
    reports_labels: bool

    def label_counts(self, round: int) -> list[float] | None:
        return self.reporter.label_counts([self.worker.client], round)[0] if self.reports_labels else None


@dataclass(frozen=True)
class Equipment:
    """A model for the data as a server described it."""

    whole: Hand
    low_rank: Hand | None
    terms: Terms


#: Given a greeting's header and payload. It is asked for every message, and gives the same while they are.
Equip = Callable[[Hello, bytes], Equipment]


class Site(Handler):
    def __init__(
        self,
        client: int,
        consent: Callable[[Offer, str | None], None],
        equip: Equip,
        summary: Callable[[Survey], bytes],
        partition: str | None,
        long_lived: bool,
    ) -> None:
        """`consent` is given a server's offer and the hash of its preprocessing, and raises to refuse them."""
        super().__init__(client)
        self._consent = consent
        self._equip, self._summary, self._partition, self._long_lived = equip, summary, partition, long_lived

    def _work(self, message: Message, began_s: float, withdrawn: threading.Event) -> RecordDict | Error:
        kind = message.metadata.message_type
        if kind == messages.SURVEY:
            question, _ = messages.unpack(message, Survey)
            self._consent(question.offer, None)
            return messages.pack(Surveyed(client=self.client), Payload(self._summary(question)))
        if kind not in _HEADERS:
            raise MessageError("it was sent a kind of message that a fedplat client does not take")
        order, payload = messages.unpack(message, _HEADERS[kind])
        if error := self._is_stranger(order):
            return error
        equipment = self._equip(order, b"")
        if (hand := equipment.low_rank if order.factorised else equipment.whole) is None:
            raise MessageError("it was sent a factorised model, and its experiment has none")
        if isinstance(order, EvaluateRequest):
            scores = hand.reporter.scores([self.client], dense.decode(payload, hand.worker.first), order.round)
            return messages.pack_scores(scores)
        if not isinstance(order, TrainRequest):
            return self._answer_again(hand, order, payload, began_s, withdrawn)
        plan, brief = order.plan(), bytes.fromhex(order.brief)
        task = Task(
            order.round,
            self.client,
            order.version,
            plan,
            len(payload) + len(brief),
            brief,
            inner=order.inner,
            model=order.model,
        )
        weights = hand.ledger.receive(order.era, payload, order.version, hand.worker.first)
        # A large model is not to be held more often than need be.
        del payload
        message.content = RecordDict()
        return self._train(hand, order, task, weights, began_s, withdrawn)

    def _introduce(self, hello: Hello, preprocessing: bytes) -> Introduction:
        self._consent(hello.offer, hello.preprocessing)
        worker = (equipment := self._equip(hello, preprocessing)).whole.worker
        return Introduction(
            client=self.client,
            samples=worker.samples,
            max_batch=worker.max_batch,
            device=worker.emulation.name[:200] if worker.emulation else str(worker.local.device),
            partition=self._partition,
            long_lived=self._long_lived,
            terms=equipment.terms,
            label_counts=equipment.whole.label_counts(0),
        )

    def _answer_again(
        self, hand: Hand, request: Request, payload: bytes, began_s: float, withdrawn: threading.Event
    ) -> RecordDict:
        hand.worker.pace_download(stream_of(request.round, request.inner), len(payload), withdrawn)
        download_s = time.monotonic() - began_s
        upload = hand.ledger.second(request.era, request.round, request.inner, self.client, payload)
        hand.worker.pace_upload(stream_of(request.round, request.inner), len(upload.payload), withdrawn)
        answer = Answer(
            client=self.client, round=request.round, download_s=download_s, residual_norm=upload.residual_norm
        )
        return messages.pack(answer, Payload(upload.payload))

    def _train(
        self, hand: Hand, order: TrainRequest, task: Task, weights: Weights, began_s: float, withdrawn: threading.Event
    ) -> RecordDict:
        worker, ledger = hand.worker, hand.ledger
        correction = ledger.begin(order.era, task, weights, order.used)
        done = worker.perform(task, weights, ledger.expected_bytes, began_s, withdrawn, correction)
        upload = ledger.first(order.era, task, weights, done.updates, order.max_loss)
        (work,), loss = done.updates.work, upload.loss
        worker.pace_upload(task.stream, len(upload.payload), withdrawn)
        self.tasks += 1
        events.info(
            "Round %d: %d steps of %d in %s, loss %.3g.",
            *(task.round, work.steps, work.batch_size, units.duration(done.compute_s), loss),
        )
        result = Result(
            client=self.client,
            round=task.round,
            version=task.version,
            samples=worker.samples,
            max_batch=worker.max_batch,
            batch_size=work.batch_size,
            steps=work.steps,
            loss=loss if math.isfinite(loss) else None,
            download_s=done.download_s,
            probe_s=done.probe_s,
            compute_s=done.compute_s,
            select_s=upload.select_s,
            label_counts=hand.label_counts(task.round),
            residual_norm=upload.residual_norm,
        )
        return messages.pack(result, Payload(upload.payload))
