"""One client's side of the protocol, behind a long-lived node or a ClientApp alike.

Messages carry numbers and weights. What code runs here, and on what data, is the operator's choice alone.
"""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import NamedTuple

from flwr.app import Error, Message, RecordDict

from fedplat.clients.ledger import Ledger
from fedplat.clients.pacing import Withdrawn
from fedplat.clients.worker import DroppedOut, Worker
from fedplat.compression.downlink import Stale
from fedplat.core import units
from fedplat.core.errors import FedplatError, InputError, MessageError, describe, printable
from fedplat.core.messages import Plan, Task
from fedplat.core.weights import Weights
from fedplat.flower import protocol, terms
from fedplat.flower.internals import ErrorCode
from fedplat.flower.protocol import (
    Answer,
    Farewell,
    Hello,
    Introduction,
    Order,
    Payload,
    ProtocolError,
    Request,
    Result,
    Terms,
)

events = logging.getLogger("fedplat.events")


class Hand(NamedTuple):
    """What trains and encodes one form of the model."""

    worker: Worker
    ledger: Ledger


@dataclass(frozen=True)
class Equipment:
    """A model for some number of classes."""

    classes: int
    whole: Hand
    low_rank: Hand | None
    terms: Terms


class Site:
    def __init__(
        self, equip: Callable[[int], Equipment], classes: int, partition: str | None, long_lived: bool
    ) -> None:
        """`classes` is the client's best guess. One with its own data may not have seen them all."""
        self._equip, self._partition, self._long_lived = equip, partition, long_lived
        self._equipment = equip(classes)
        self.client = self._equipment.whole.worker.client
        self.tasks = 0
        #: True once the run is over, or the reason that this client cannot take part.
        self.ending: bool | InputError | None = None

    def answer(self, message: Message, began_s: float, withdrawn: threading.Event) -> Message:
        """Whatever goes wrong becomes an error reply. Only a withdrawn task has none."""
        body: RecordDict | Error
        try:
            body = self._handle(message, began_s, withdrawn)
        except Withdrawn:
            raise
        except ProtocolError as error:
            self.ending = InputError(f"client {self.client} cannot work with this server: {error}.")
            body = protocol.apology(self.client)
        except Stale as error:
            body = Error(protocol.STALE, str(error))
        except DroppedOut:
            events.info("Dropped out of a task, as the emulated device does.")
            body = Error(ErrorCode.UNKNOWN, "its emulated device left")
        except (Exception, SystemExit) as error:
            cause = str(error) if isinstance(error, FedplatError) else f"it raised {describe(error)}"
            events.error("A task failed: %s", cause)
            greeting = message.metadata.message_type == protocol.HELLO
            body = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, f"client {self.client}: {cause}" if greeting else cause)
        return Message(body, reply_to=message)

    def _handle(self, message: Message, began_s: float, withdrawn: threading.Event) -> RecordDict | Error:
        kind = message.metadata.message_type
        if kind == protocol.HELLO:
            return protocol.pack(self._introduce(protocol.unpack(message, Hello)[0].classes))
        if kind == protocol.FAREWELL:
            refusal = protocol.unpack(message, Farewell)[0].refusal
            refused = InputError(f"the server refused client {self.client}: {printable(refusal or '', 600)}.")
            self.ending = True if refusal is None else refused
            return RecordDict()
        if kind not in (protocol.TRAIN, protocol.AGAIN):
            raise MessageError("it was sent a kind of message that a fedplat client does not take")
        order, payload = protocol.unpack(message, Order if kind == protocol.TRAIN else Request)
        if order.seal != terms.seal(self._introduce(order.classes)):
            return Error(protocol.STRANGER, "it restarted with other data, settings or model")
        if (hand := self._equipment.low_rank if order.factorised else self._equipment.whole) is None:
            raise MessageError("it was sent a factorised model, and its experiment has none")
        if not isinstance(order, Order):
            return self._answer_again(hand, order, payload, began_s, withdrawn)
        plan, brief = (
            Plan(**{field.name: getattr(order, field.name) for field in fields(Plan)}),
            bytes.fromhex(order.brief),
        )
        task = Task(order.round, self.client, order.version, plan, len(payload) + len(brief), brief)
        weights = hand.ledger.receive(order.era, payload, order.version, hand.worker.first)
        # A large model is not to be held more often than need be.
        del payload
        message.content = RecordDict()
        return self._train(hand, order, task, weights, began_s, withdrawn)

    def _introduce(self, classes: int) -> Introduction:
        if classes != self._equipment.classes:
            self._equipment = self._equip(classes)
        worker = self._equipment.whole.worker
        return Introduction(
            client=self.client,
            samples=worker.samples,
            max_batch=worker.max_batch,
            device=worker.emulation.name[:200] if worker.emulation else str(worker.local.device),
            partition=self._partition,
            long_lived=self._long_lived,
            terms=self._equipment.terms,
        )

    def _answer_again(
        self, hand: Hand, request: Request, payload: bytes, began_s: float, withdrawn: threading.Event
    ) -> RecordDict:
        hand.worker.pace_download(request.round, len(payload), withdrawn)
        download_s = time.monotonic() - began_s
        upload = hand.ledger.second(request.era, request.round, self.client, payload)
        hand.worker.pace_upload(request.round, len(upload.payload), withdrawn)
        answer = Answer(
            client=self.client, round=request.round, download_s=download_s, residual_norm=upload.residual_norm
        )
        return protocol.pack(answer, Payload(upload.payload))

    def _train(
        self, hand: Hand, order: Order, task: Task, weights: Weights, began_s: float, withdrawn: threading.Event
    ) -> RecordDict:
        worker, ledger = hand
        correction = ledger.begin(order.era, task, weights, order.used_round)
        done = worker.perform(task, weights, ledger.expected_bytes, began_s, withdrawn, correction)
        upload = ledger.first(order.era, task, weights, done.updates, order.max_loss)
        (work,), loss = done.updates.work, upload.loss
        worker.pace_upload(task.round, len(upload.payload), withdrawn)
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
            loss=max(loss, 0.0) if math.isfinite(loss) else None,
            download_s=done.download_s,
            probe_s=done.probe_s,
            compute_s=done.compute_s,
            select_s=upload.select_s,
            residual_norm=upload.residual_norm,
        )
        return protocol.pack(result, Payload(upload.payload))
