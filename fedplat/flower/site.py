"""One client's side of the protocol, behind a long-lived node or a ClientApp alike.

Messages carry numbers and weights. What code runs here, and on what data, is the operator's choice alone.
"""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, fields

from flwr.app import Error, Message, RecordDict

from fedplat.clients.pacing import Withdrawn
from fedplat.clients.worker import DroppedOut, Worker
from fedplat.compression import dense
from fedplat.core import units
from fedplat.core.errors import FedplatError, InputError, MessageError, describe, printable
from fedplat.core.messages import Plan, Task
from fedplat.core.weights import Weights
from fedplat.flower import protocol, terms
from fedplat.flower.internals import ErrorCode
from fedplat.flower.protocol import Farewell, Hello, Introduction, Order, Payload, ProtocolError, Result, Terms

events = logging.getLogger("fedplat.events")


@dataclass(frozen=True)
class Equipment:
    """A worker with a model for some number of classes."""

    classes: int
    worker: Worker
    terms: Terms


class Site:
    def __init__(
        self, equip: Callable[[int], Equipment], classes: int, partition: str | None, long_lived: bool
    ) -> None:
        """`classes` is the client's best guess. One with its own data may not have seen them all."""
        self._equip, self._partition, self._long_lived = equip, partition, long_lived
        self._equipment = equip(classes)
        self.client = self._equipment.worker.client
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
        if kind != protocol.TRAIN:
            raise MessageError("it was sent a kind of message that a fedplat client does not take")
        order, payload = protocol.unpack(message, Order)
        if order.seal != terms.seal(self._introduce(order.classes)):
            return Error(protocol.STRANGER, "it restarted with other data, settings or model")
        plan = Plan(**{field.name: getattr(order, field.name) for field in fields(Plan)})
        task = Task(order.round, self.client, order.version, plan, len(payload))
        weights = dense.decode(payload, self._equipment.worker.first)
        # A large model is not to be held more often than need be.
        del payload
        message.content = RecordDict()
        return self._train(task, weights, began_s, withdrawn)

    def _introduce(self, classes: int) -> Introduction:
        if classes != self._equipment.classes:
            self._equipment = self._equip(classes)
        worker = self._equipment.worker
        return Introduction(
            client=self.client,
            samples=worker.samples,
            max_batch=worker.max_batch,
            device=worker.emulation.name[:200] if worker.emulation else str(worker.local.device),
            partition=self._partition,
            long_lived=self._long_lived,
            terms=self._equipment.terms,
        )

    def _train(self, task: Task, weights: Weights, began_s: float, withdrawn: threading.Event) -> RecordDict:
        worker = self._equipment.worker
        done = worker.perform(task, weights, began_s, withdrawn)
        updates = done.updates
        (work,), loss = updates.work, float(updates.losses[0])
        payload = dense.encode(Weights(updates.deltas()[0], {name: b[0] for name, b in updates.buffers.items()}))
        worker.pace_upload(task.round, len(payload), withdrawn)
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
        )
        return protocol.pack(result, Payload(payload))
