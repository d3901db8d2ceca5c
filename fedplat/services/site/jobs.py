"""What a site keeps of each job that it has been offered, in a folder of that job's own."""

from __future__ import annotations

import logging
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from fedplat.core.errors import printable
from fedplat.core.files import STATE, write_atomically
from fedplat.core.status import JobStatus
from fedplat.deployment.offers import Decision, Offer

events = logging.getLogger("fedplat.events")
Answer = Literal["approved", "declined"]
_JOBS, _RECORD, _ANSWER, _FORMAT = "jobs", "job.json", "answer", 1


class SiteJob(BaseModel):
    format: int = _FORMAT
    offer: Offer
    #: The site's number in it.
    client: int
    description: str = ""
    decision: Decision | None = None
    has_ended: bool = False

    def status(self, state: str | None = None) -> JobStatus:
        decision, offer = self.decision, self.offer
        is_against = decision is not None and decision.verdict != "accepted"
        state = state or ("ended" if self.has_ended and not is_against else decision.verdict if decision else "offered")
        if self.has_ended and state == "waiting":
            state, is_against = "withdrawn", False
        note = ". ".join(filter(None, [self.description, str(decision).partition(": ")[2] * is_against]))
        return JobStatus(job=offer.number, name=printable(offer.name), kind=offer.kind, state=state, note=note)


class SiteJobs:
    """The site writes the records. A person's answer is a file of its own, which a command writes."""

    def __init__(self, state: Path) -> None:
        self._folder = state / _JOBS

    def folder_of(self, job: str) -> Path:
        return self._folder / job

    def get(self, job: str) -> SiteJob | None:
        try:
            found = SiteJob.model_validate_json((self.folder_of(job) / _RECORD).read_bytes())
        except OSError:
            return None
        except ValidationError:
            events.warning("%s is damaged, so that job counts as new.", self.folder_of(job) / _RECORD)
            return None
        return found if found.offer.id == job else None

    def all(self) -> list[SiteJob]:
        """In the order of their numbers."""
        jobs = filter(None, (self.get(folder.name) for folder in self._folder.glob("*-*")))
        return sorted(jobs, key=lambda job: (job.offer.number, not job.has_ended))

    def save(self, job: SiteJob) -> None:
        (folder := self.folder_of(job.offer.id)).mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(folder / _RECORD, job.model_dump_json(indent=1) + "\n", secret=True)
        if job.has_ended:
            # Only training needed it. The site's own model stays.
            (folder / STATE).unlink(missing_ok=True)

    def answer_to(self, job: str) -> Answer | None:
        with suppress(OSError):
            return "approved" if (self.folder_of(job) / _ANSWER).read_bytes() == b"approved" else "declined"
        return None

    def answer(self, job: str, answer: Answer) -> None:
        write_atomically(self.folder_of(job) / _ANSWER, answer, secret=True)
