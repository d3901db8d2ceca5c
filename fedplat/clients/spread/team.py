"""A run's workers: it starts them, gives them the run, and replaces those that are lost."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from fedplat.clients.spread.links import Answer, InProcessLink, Link, Parcel, WorkerLost
from fedplat.clients.spread.messages import RawWeights
from fedplat.clients.spread.packing import Packed
from fedplat.clients.spread.shares import Shares
from fedplat.clients.spread.worker import Blueprint, Worker
from fedplat.core.errors import FedplatError, InputError
from fedplat.core.version import __version__
from fedplat.core.weights import Weights

log = logging.getLogger("fedplat")
#: How long a run waits for its workers to start. Those that come later join it then.
_START_S = 120.0
#: Once one is ready, it waits as long again for the others, or this long if that is more.
#: Other jobs may hold their CPUs, or their node may have died unnoticed.
_GRACE_S, _POLL_S = 15.0, 0.5
#: A place stays empty once so many workers in a row were lost there before they had finished a job.
_LIVES = 3


class Briefing(Protocol):
    """The run, as workers are to have it."""

    def packed(self) -> Packed: ...

    def has_changed(self, with_data: bool) -> bool:
        """Since it was last packed. It takes longer to tell with the user's data sets."""

    def for_the_driver(self) -> Blueprint: ...


@dataclass(eq=False)
class Member:
    link: Link
    lives: int = _LIVES
    #: The calls that it must have answered before it is given work.
    awaited: list[Answer] = field(default_factory=list)
    #: The jobs whose updates it may drop.
    released: list[int] = field(default_factory=list)


class Team:
    def __init__(self, start: Callable[[], Link], briefing: Briefing) -> None:
        self.shares = Shares[Member]()
        self._start, self._briefing = start, briefing
        self._members: list[Member] = []
        self._stand_in: Member | None = None
        self._models: dict[int, Parcel] = {}
        self._notices: set[str] = set()
        self._bulk = Parcel([])
        self._round = 0
        self._pack()

    def assemble(self, count: int) -> int:
        """Start so many workers, and give the number that are ready. What keeps one from training is raised here."""
        starting, ready, lost = [self._hire(_LIVES) for _ in range(count)], 0, dict[Member, WorkerLost]()
        waited_s, most_s = 0.0, _START_S
        while starting and waited_s < most_s:
            if not starting[0].awaited[0].has_come(_POLL_S):
                waited_s += _POLL_S
            for member in [own for own in starting if own.awaited[0].has_come()]:
                starting.remove(member)
                try:
                    self._wait_for(member)
                except WorkerLost as cause:
                    lost[member] = cause
                else:
                    ready, most_s = ready + 1, min(most_s, waited_s + max(waited_s, _GRACE_S))
        if not (ready or lost):
            raise InputError(f"engine.ray: no worker started within {_START_S:g} s. Other jobs may fill the cluster.")
        if not ready:
            raise InputError(
                f"engine.ray: no worker could start ({next(iter(lost.values()))}). Every node needs fedplat "
                f"{__version__}, and memory for the data."
            )
        for member, how in lost.items():
            self.lose(member, how)
        return ready

    def ready(self) -> list[Member]:
        """Those that can take work now. While there are none, it is a worker within this process."""
        for member in list(self._members):
            if member.awaited and member.awaited[-1].has_come():
                self._admit(member)
        if members := [member for member in self._members if not member.awaited]:
            self._stand_in = None
            return members
        if self._stand_in is None:
            log.warning("No Ray worker is left, so this process trains the clients until one joins.")
            (worker := Worker(0)).adopt(self._briefing.for_the_driver())
            self._stand_in = Member(InProcessLink(worker))
        return [self._stand_in]

    def keep_current(self, round: int) -> None:
        """Between two rounds, a callback may have changed a data set, or a variable that the user's code reads."""
        is_new, self._round = round != self._round, round
        if not self._briefing.has_changed(with_data=is_new):
            return
        self._pack()
        at_work = [member for member in self._members if not member.awaited]
        for member in self._members:
            member.awaited.append(member.link.ask("open", self._code, self._bulk))
        for member in at_work:
            self._admit(member)

    def parcel_of(self, model: Weights) -> Parcel:
        """The same one for as long as that version of the model lasts."""
        if id(model) not in self._models:
            self._models[id(model)] = Parcel(RawWeights.of(model))
            weakref.finalize(model, self._models.pop, id(model), None)
        return self._models[id(model)]

    def receive(self, answer: Answer) -> Any:
        """What a worker's method returned. Its error is raised here, and each notice is logged once for all workers."""
        outcome = answer.get()
        for level, text in outcome.notices:
            if text not in self._notices:
                self._notices.add(text)
                log.log(level, "%s", text)
        if outcome.error is not None:
            raise outcome.error
        return outcome.value

    def note_success(self, member: Member) -> None:
        member.lives = _LIVES

    def lose(self, member: Member, cause: Exception) -> None:
        if member not in self._members:
            return
        self._members.remove(member)
        member.link.close()
        log.warning("A Ray worker was lost, and others take over its clients (%s).", str(cause).rstrip("."))
        if member.lives > 1:
            self._hire(member.lives - 1)

    def close(self) -> None:
        self._models.clear()
        while self._members:
            self._members.pop().link.close()

    def _pack(self) -> None:
        code, bulk = self._briefing.packed()
        self._code = Parcel(code)
        if [own.__array_interface__ for own in bulk] != [own.__array_interface__ for own in self._bulk.value]:
            self._bulk = Parcel(bulk)

    def _hire(self, lives: int) -> Member:
        link = self._start()
        member = Member(link, lives, [link.ask("greet", __version__), link.ask("open", self._code, self._bulk)])
        self._members.append(member)
        return member

    def _wait_for(self, member: Member) -> None:
        for answer in member.awaited:
            self.receive(answer)
        member.awaited = []

    def _admit(self, member: Member) -> None:
        """Once the run is under way, a worker that cannot take it only costs time."""
        try:
            self._wait_for(member)
        except (WorkerLost, FedplatError) as cause:
            self.lose(member, cause)
