"""One of a hub's jobs, from when it is first seen in the queue until it ends."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from fedplat.core.status import JobStatus
from fedplat.deployment.offers import MOST_OFFERS, Decision
from fedplat.services.hub.folder import Job, JobState
from fedplat.services.hub.readiness import Standing
from fedplat.services.hub.relay import Ended, Progress
from fedplat.services.hub.sessions import Session
from fedplat.services.processes import JobProcess

_NO_KEY = Decision.against("refused", "", "it has no key and no invitation")
_HAS_TOO_MANY = Decision.against("waiting", "", f"it has {MOST_OFFERS} earlier jobs that have yet to end")


@dataclass(eq=False)
class LiveJob:
    job: Job
    state: JobState
    note: str = ""
    progress: Progress | None = None
    #: Since when a site has been ready for it.
    ready_s: float | None = None
    #: The rest is of its process, while it runs.
    process: JobProcess | None = None
    nodes: dict[int, int] = field(default_factory=dict)
    ended: Ended | None = None
    cancelled_s: float | None = None
    #: Whether it only saves the model, and so needs no sites.
    is_ending: bool = False
    #: How often in a row its process has ended without a word.
    crashes: int = 0

    @property
    def number(self) -> int:
        return self.job.offer.number

    @property
    def id(self) -> str:
        return self.job.offer.id

    def standing(self, sessions: Mapping[str, Session], members: Collection[str]) -> Standing:
        """A refusal is remembered while its site is away."""
        accepted, deciding, away = list[str](), list[str](), list[str]()
        refused, waiting = dict[str, Decision](), dict[str, Decision]()
        for name in self.job.sites:
            session, known = sessions.get(name), self.state.decisions.get(name)
            decision = session.decisions.get(self.id) if session else None
            if session is None and name not in members:
                refused[name] = _NO_KEY
            elif session and session.is_deciding:
                deciding.append(name)
            elif session and decision is None and len(session.decisions) >= MOST_OFFERS:
                waiting[name] = _HAS_TOO_MANY
            elif decision is None:
                refused.update({name: known}) if known and known.verdict == "refused" else away.append(name)
            elif decision.verdict == "accepted":
                accepted.append(name)
            else:
                (refused if decision.verdict == "refused" else waiting)[name] = decision
        self.ready_s = (self.ready_s or time.monotonic()) if accepted or (deciding and self.ready_s) else None
        return Standing(accepted, refused, waiting, deciding, away)

    @property
    def has_waited(self) -> bool:
        return self.ready_s is not None and time.monotonic() > self.ready_s + self.job.wait_s

    def takes(self, site: str) -> bool:
        """Whether the site is at work on it while it runs, or may come to be."""
        return (known := self.state.decisions.get(site)) is None or known.verdict != "refused"

    def status(self, connected: Collection[str]) -> JobStatus:
        job, decisions, progress = self.job, self.state.decisions.copy(), self.progress
        return JobStatus(
            job=self.number,
            name=job.offer.name,
            kind=job.offer.kind,
            state=self.state.state,
            note=self.note,
            round=progress and progress.round,
            rounds=job.rounds if job.offer.kind == "training" else None,
            accuracy=progress and progress.accuracy,
            sites={
                name: str(decisions.get(name, "not asked yet"))
                if name in connected or not self.takes(name)
                else "not connected"
                for name in job.sites
            },
        )
