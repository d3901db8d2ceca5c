"""The seam between the driver and wherever a worker runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

from fedplat.clients.spread.messages import Outcome
from fedplat.clients.spread.worker import Worker


class WorkerLost(Exception):
    """Its process or its machine has gone, with all that it held. The text says how."""


@dataclass(eq=False)
class Parcel:
    """An argument that several workers get, and that goes to each machine only once. A worker is given its `value`."""

    value: Any
    #: What the links know it by, once one has sent it.
    handle: Any = None


class Answer(Protocol):
    def has_come(self, within_s: float = 0.0) -> bool:
        """Whether `get` would not wait."""

    def get(self) -> Outcome:
        """It raises WorkerLost if there will be none."""


class Link(Protocol):
    def ask(self, method: str, *arguments: Any) -> Answer:
        """Call a method of the `Worker`, and do not wait. It takes its calls one at a time, in order."""

    def close(self) -> None:
        """End the worker."""


@dataclass(frozen=True)
class Answered:
    outcome: Outcome

    def has_come(self, within_s: float = 0.0) -> bool:
        return True

    def get(self) -> Outcome:
        return self.outcome


class InProcessLink:
    """To a worker in the driver's own process."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def ask(self, method: str, *arguments: Any) -> Answer:
        return Answered(
            self._worker.call(method, *(one.value if isinstance(one, Parcel) else one for one in arguments))
        )

    def close(self) -> None:
        """The worker goes with the last reference to it."""
