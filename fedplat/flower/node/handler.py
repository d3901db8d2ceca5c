"""Greets a server and takes leave of it, and turns whatever goes wrong in between into an error reply."""

from __future__ import annotations

import logging
import threading
from abc import abstractmethod
from pathlib import Path

from flwr.app import Error

from fedplat.clients.real import DroppedOut
from fedplat.core.errors import (
    FedplatError,
    InputError,
    JobRefused,
    RuleBroken,
    Withdrawn,
    describe,
    for_the_server,
    printable,
)
from fedplat.deployment.job import JobSpec
from fedplat.deployment.site import MissingPreprocessing
from fedplat.flower.internals import ErrorCode
from fedplat.flower.node.responder import Responder
from fedplat.flower.protocol import messages
from fedplat.flower.protocol.content import (
    STALE,
    STRANGER,
    Body,
    Content,
    Message,
    pack,
    unpack,
)
from fedplat.flower.protocol.messages import Farewell, Introduction, Request
from fedplat.pipeline.downlink import Stale

events = logging.getLogger("fedplat.events")


class Handler(Responder):
    """What a node answers its server with: a client's site, or an edge."""

    def __init__(self, number: int, spool: Path) -> None:
        super().__init__(number, spool)
        self.tasks = 0
        #: The rule of the site's own that the job has broken.
        self.broken: RuleBroken | None = None
        #: Why it could not answer the server's greeting, in more words than the server was told.
        self._failed_greeting: str | None = None

    def answer(self, message: Message, began_s: float, withdrawn: threading.Event) -> Body:
        try:
            return self._handle(message, began_s, withdrawn)
        except Withdrawn:
            raise
        except RuleBroken as error:
            self.broken = RuleBroken(error.rule, error.reason)
            return Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(error))
        except Stale as error:
            return Error(STALE, str(error))
        except DroppedOut:
            events.info("Dropped out of a task, as the emulated device does.")
            return Error(ErrorCode.UNKNOWN, "its emulated device left")
        except (Exception, SystemExit) as error:
            own_cause = str(error) if isinstance(error, FedplatError) else f"it raised {describe(error)}"
            events.error("A job was refused: %s" if isinstance(error, JobRefused) else "A task failed: %s", own_cause)
            greeting, cause = message.kind in (messages.HELLO, messages.SURVEY), for_the_server(error)
            self._failed_greeting = own_cause if greeting else None
            return Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, f"client {self.client}: {cause}" if greeting else cause)

    def _handle(self, message: Message, began_s: float, withdrawn: threading.Event) -> Body:
        kind = message.kind
        if kind == messages.HELLO:
            job, preprocessing = unpack(message.content, JobSpec)
            return pack(self._introduce(job, bytes(preprocessing)))
        if kind == messages.FAREWELL:
            refusal = unpack(message.content, Farewell)[0].refusal
            refused = InputError(f"the server refused {self.noun} {self.client}: {printable(refusal or '', 600)}.")
            if self._failed_greeting:
                refused = InputError(
                    f"{self.noun} {self.client} cannot take part: {self._failed_greeting.rstrip('.')}."
                )
            self.ending = True if refusal is None else refused
            return Content()
        return self._work(message, began_s, withdrawn)

    def _is_stranger(self, request: Request) -> Error | None:
        """An error has the server greet it again, and so find out whether it can still take part."""
        try:
            is_known = request.seal == self._introduce(request.job, b"").seal()
        except RuleBroken:
            raise
        except JobRefused as error:
            events.error("A task was refused: %s.", error)
            return Error(STRANGER, str(error))
        except MissingPreprocessing:
            is_known = False
        return None if is_known else Error(STRANGER, "it restarted with other data, settings or model")

    @abstractmethod
    def _introduce(self, job: JobSpec, preprocessing: bytes) -> Introduction: ...

    @abstractmethod
    def _work(self, message: Message, began_s: float, withdrawn: threading.Event) -> Body: ...
