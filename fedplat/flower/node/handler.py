"""Greets a server and takes leave of it, and turns whatever goes wrong in between into an error reply."""

from __future__ import annotations

import logging
import threading
from abc import ABC, abstractmethod

from flwr.app import Error, Message, RecordDict

from fedplat.clients.real import DroppedOut
from fedplat.clients.timer import Withdrawn
from fedplat.core.errors import FedplatError, InputError, JobRefused, describe, for_the_server, printable
from fedplat.deployment.job import JobSpec
from fedplat.deployment.site import MissingPreprocessing
from fedplat.flower.internals import ErrorCode
from fedplat.flower.protocol import messages
from fedplat.flower.protocol.messages import Farewell, Introduction, ProtocolError, Request
from fedplat.pipeline.downlink import Stale

events = logging.getLogger("fedplat.events")


def reply_to(message: Message, body: RecordDict | Error) -> Message:
    """Flower would date a reply by this machine's clock, and the server drop it if that is far out."""
    reply = Message(body, reply_to=message)
    reply.metadata.created_at, reply.metadata.ttl = message.metadata.created_at, message.metadata.ttl
    return reply


class Handler(ABC):
    """What a node answers its server with: a client's site, or an edge."""

    noun = "client"

    def __init__(self, number: int) -> None:
        self.client, self.tasks = number, 0
        #: True once the run is over, or the reason that this node cannot take part.
        self.ending: bool | InputError | None = None
        #: Why it could not answer the server's greeting, in more words than the server was told.
        self._failed_greeting: str | None = None

    def answer(self, message: Message, began_s: float, withdrawn: threading.Event) -> Message:
        """Whatever goes wrong becomes an error reply. Only a withdrawn task has none."""
        body: RecordDict | Error
        try:
            body = self._handle(message, began_s, withdrawn)
        except Withdrawn:
            raise
        except ProtocolError as error:
            self.ending = InputError(f"{self.noun} {self.client} cannot work with this server: {error}.")
            body = messages.apology(self.client)
        except Stale as error:
            body = Error(messages.STALE, str(error))
        except DroppedOut:
            events.info("Dropped out of a task, as the emulated device does.")
            body = Error(ErrorCode.UNKNOWN, "its emulated device left")
        except (Exception, SystemExit) as error:
            own_cause = str(error) if isinstance(error, FedplatError) else f"it raised {describe(error)}"
            events.error("A job was refused: %s" if isinstance(error, JobRefused) else "A task failed: %s", own_cause)
            greeting, cause = message.metadata.message_type in (messages.HELLO, messages.SURVEY), for_the_server(error)
            self._failed_greeting = own_cause if greeting else None
            body = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, f"client {self.client}: {cause}" if greeting else cause)
        return reply_to(message, body)

    def _handle(self, message: Message, began_s: float, withdrawn: threading.Event) -> RecordDict | Error:
        kind = message.metadata.message_type
        if kind == messages.HELLO:
            return messages.pack(self._introduce(*messages.unpack(message, JobSpec)))
        if kind == messages.FAREWELL:
            refusal = messages.unpack(message, Farewell)[0].refusal
            refused = InputError(f"the server refused {self.noun} {self.client}: {printable(refusal or '', 600)}.")
            if self._failed_greeting:
                refused = InputError(
                    f"{self.noun} {self.client} cannot take part: {self._failed_greeting.rstrip('.')}."
                )
            self.ending = True if refusal is None else refused
            return RecordDict()
        return self._work(message, began_s, withdrawn)

    def _is_stranger(self, request: Request) -> Error | None:
        """An error has the server greet it again, and so find out whether it can still take part."""
        try:
            is_known = request.seal == self._introduce(request.job, b"").seal()
        except JobRefused as error:
            events.error("A task was refused: %s.", error)
            return Error(messages.STRANGER, str(error))
        except MissingPreprocessing:
            is_known = False
        return None if is_known else Error(messages.STRANGER, "it restarted with other data, settings or model")

    @abstractmethod
    def _introduce(self, job: JobSpec, preprocessing: bytes) -> Introduction: ...

    @abstractmethod
    def _work(self, message: Message, began_s: float, withdrawn: threading.Event) -> RecordDict | Error: ...
