"""A site's hold on the process of the job in hand: it passes on messages, and keeps the process within its limits."""

from __future__ import annotations

import math
import queue
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fedplat.clients.state.ledger import NoisySteps
from fedplat.core import units
from fedplat.deployment.offers import Decision, Offer
from fedplat.flower.protocol.content import Body, Message
from fedplat.services.processes import JobProcess
from fedplat.services.site.settings import SiteFile

WITHDRAW = "withdraw"
_CHECK_S = 0.02
#: A process that takes this long to abandon a task is ended. The next message starts another.
_STUCK_S = 10.0


class Order(NamedTuple):
    offer: Offer
    client: int
    site: SiteFile
    #: For what this job keeps.
    folder: Path


class Work(NamedTuple):
    message: Message
    began_s: float


class Done(NamedTuple):
    #: None if the message was withdrawn, or the job could not be opened.
    body: Body | None
    #: Why the site cannot go on with the job.
    refusal: Decision | None = None
    #: Under privacy for each record: all that the job may take.
    steps: NoisySteps | None = None


class Crashed(Exception):
    """The job's process has ended by itself. The text says how."""


class Worker:
    def __init__(self, order: Order) -> None:
        self.order, self._answers = order, queue.SimpleQueue[object]()
        self._process: JobProcess | None = JobProcess(
            "fedplat.services.site.worker:main", order, order.folder, self._answers.put, order.offer.number
        )

    @property
    def is_open(self) -> bool:
        return self._process is not None

    def close(self) -> str:
        process, self._process = self._process, None
        return process.end() if process else ""

    def ask(self, message: Message, began_s: float, withdrawn: threading.Event) -> Done:
        assert self._process is not None
        process, most_bytes, until_s = self._process, self.order.site.limits.most_bytes, math.inf
        process.channel.send(Work(message, began_s))
        while time.monotonic() < until_s:
            answer = None
            with suppress(queue.Empty):
                answer = self._answers.get(timeout=_CHECK_S)
            if process.memory_bytes() > most_bytes:
                reason = f"the job needs more than {units.size(most_bytes)}"
                return Done(None, Decision.against("refused", "limits.memory_mb", reason))
            if isinstance(answer, Done):
                return answer
            if answer is not None:
                raise Crashed(self.close())
            if withdrawn.is_set() and until_s == math.inf:
                until_s = time.monotonic() + _STUCK_S
                process.channel.send(WITHDRAW)
        self.close()
        return Done(None)
