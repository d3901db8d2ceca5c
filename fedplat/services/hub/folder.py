"""A hub's folder. Commands and the hub talk through it alone, so the public port serves only sites.

hub.toml             the format
keys/                an ordinary folder of keys
jobs/N/job.json      the job as it was submitted, with experiment.toml and a copy of its inputs beside it
jobs/N/state.json    how far it has come; only the hub writes it
jobs/N/cancel        present once it has been cancelled
runs/N/              its run folder
audit.jsonl          the audit log
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedplat.config.toml_files import Document
from fedplat.core.errors import InputError, printable, unreadable
from fedplat.core.files import is_vacant, write_atomically
from fedplat.core.run_format import check_format
from fedplat.deployment import invitations
from fedplat.deployment.audit import AuditLog
from fedplat.deployment.invitations import Token
from fedplat.deployment.keys import Keys
from fedplat.deployment.offers import Decision, Offer

HUB_FORMAT = 1
JOB, KEYS = "job.json", "keys"
_MANIFEST, _STATE, _CANCEL = "hub.toml", "state.json", "cancel"
State = Literal["queued", "running", "finished", "failed", "cancelled"]


class Job(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    format: int = HUB_FORMAT
    offer: Offer
    #: In the order of their numbers as clients.
    sites: list[str] = Field(min_length=1)
    rounds: int
    #: These three are the experiment's [deploy].
    min_clients: int | None = Field(ge=1)
    wait_s: float = Field(gt=0)
    silence_s: float = Field(ge=1)
    #: Within the job's folder: a test set, and the folders of modules that it imports by name.
    test_data: str | None = None
    import_paths: list[str] = []


class JobState(BaseModel):
    state: State = "queued"
    #: Why it failed.
    cause: str = ""
    has_started: bool = False
    decisions: dict[str, Decision] = {}

    @property
    def has_ended(self) -> bool:
        return self.state not in ("queued", "running")


class HubFolder:
    def __init__(self, path: Path) -> None:
        if not self.is_at(path):
            raise InputError(f"{path} is not a hub's folder. Start a hub there with `fedplat hub`, or name another.")
        check_format(Document.read(path / _MANIFEST).table.get("format"), path / _MANIFEST, HUB_FORMAT)
        self.path, self.jobs, self.runs, self.keys = path, path / "jobs", path / "runs", path / KEYS
        self.audit = AuditLog(path)

    @classmethod
    def is_at(cls, path: Path) -> bool:
        return os.path.isfile(path / _MANIFEST)  # noqa: PTH113

    @classmethod
    def create(cls, path: Path) -> HubFolder:
        """The folder may already hold `keys`, whose bundles then work with the hub."""
        if not cls.is_at(path):
            if not is_vacant(path, but=KEYS):
                raise InputError(f"{path} is not empty, and is not a hub's folder. Choose another.")
            try:
                path.mkdir(0o700, parents=True, exist_ok=True)
                write_atomically(path / _MANIFEST, tomli_w.dumps({"format": HUB_FORMAT}))
            except OSError as error:
                raise InputError(f"cannot write to {path}: {error.strerror}. Choose another folder.") from error
        return cls(path)

    def invite(self, names: Sequence[str], days: float = invitations.DAYS) -> dict[str, Token]:
        tokens = invitations.invite(Keys(self.keys), names, days)
        self.audit.add([{"event": "invited", "site": name} for name in tokens])
        return tokens

    def numbers(self, folder: Path | None = None) -> set[int]:
        try:
            names = os.listdir(folder or self.jobs)  # noqa: PTH208
        except FileNotFoundError:
            return set()
        except OSError as error:
            raise unreadable(folder or self.jobs, error) from error
        return {int(name) for name in names if name.isascii() and name.isdecimal() and name[0] != "0"}

    def job_folder(self, number: int) -> Path:
        return self.jobs / str(number)

    def run_folder(self, number: int) -> Path:
        return self.runs / str(number)

    def job(self, number: int) -> Job:
        path = self.job_folder(number) / JOB
        try:
            job = Job.model_validate_json(path.read_bytes())
        except OSError as error:
            raise unreadable(path, error) from error
        except ValidationError as error:
            first = error.errors()[0]
            cause = printable(": ".join([*map(str, first["loc"]), first["msg"].lower()]), 120)
            raise InputError(f"{path} is not a job ({cause}). Add jobs with `fedplat submit`.") from None
        check_format(job.format, path, HUB_FORMAT)
        if job.offer.number != number or len(set(job.sites)) < len(job.sites):
            raise InputError(f"{path} is a copy of another job, or has been changed. Add jobs with `fedplat submit`.")
        return job

    def state(self, number: int) -> JobState:
        try:
            return JobState.model_validate_json((self.job_folder(number) / _STATE).read_bytes())
        except FileNotFoundError:
            return JobState()
        except (OSError, ValidationError):
            return JobState(state="failed", cause=f"{self.job_folder(number) / _STATE} is damaged.")

    def save_state(self, number: int, state: JobState) -> None:
        write_atomically(self.job_folder(number) / _STATE, state.model_dump_json(indent=1) + "\n")

    def is_cancelled(self, number: int) -> bool:
        """Removing a job's folder cancels it too."""
        return (self.job_folder(number) / _CANCEL).exists() or not self.job_folder(number).exists()

    def cancel(self, number: int) -> None:
        write_atomically(self.job_folder(number) / _CANCEL, "")
