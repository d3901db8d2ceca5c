"""What a client's process keeps across restarts, in one file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from fedplat.clients.state.base import STATE_FORMAT, from_format_1
from fedplat.clients.state.ledger import SiteLedger
from fedplat.core.files import STATE, writing
from fedplat.core.serialization import load_values, save_values
from fedplat.core.weights import Weights
from fedplat.pipeline.base import State

#: A round, and an inner round of it.
Moment = tuple[int, int]


class StateFile:
    """Tensors and plain values in `folder`. What was saved under another `identity` does not apply, and is replaced."""

    def __init__(self, folder: Path, identity: str, device: torch.device) -> None:
        self.folder, self._path, self._identity = folder, folder / STATE, identity
        self.values: dict[str, Any] = {}
        if self._path.exists():
            stored = load_values(self._path, STATE_FORMAT, "client's state", device, [_from_format_1])
            self.values = stored["values"] if stored.get("identity") == identity else {}

    def save(self) -> None:
        with writing(self._path):
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            save_values(self._path, {"identity": self._identity, "values": self.values}, STATE_FORMAT, secret=True)


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    if (job := stored["values"].pop("ledger", None)) is not None:
        job["key"], job["pending"] = job.pop("era"), job.pop("draft", None)
        states = {name: from_format_1(job[name]) for name in ("kept", "before", "pending") if job.get(name)}
        stored["values"]["job"] = job | states
    elif "era" in stored["values"]:
        stored["values"]["key"] = stored["values"].pop("era")
    return stored


class SiteStore:
    """The `StateStore` of one real client, with its copy of the model. It can go back by one round."""

    def __init__(self, file: StateFile) -> None:
        self.file, self.ledger = file, SiteLedger(file.folder)

    @property
    def _job(self) -> dict[str, Any]:
        job: dict[str, Any] = self.file.values.setdefault("job", {})
        return job

    def open(self, key: str) -> None:
        """What was kept under another key is of another run, or of another variant of the model."""
        if self._job.get("key") != key:
            self.file.values["job"] = {"key": key}

    @property
    def last(self) -> Moment:
        """When the latest task was."""
        moment: Moment = self._job.get("at", (0, 0))
        return moment

    @property
    def has_state(self) -> bool:
        """Whether there is, or has been, anything that a restart would lose."""
        return not self._job.keys().isdisjoint(("kept", "pending", "copy"))

    def begin(self, now: Moment) -> None:
        """A server that resumes may run a round again. That starts from what was kept before its first inner round."""
        job, last = self._job, self.last
        if now[0] != last[0]:
            job.pop("before", None)
        elif now < last and "before" in job:
            job["kept"] = job["before"]
        elif now > last:
            job.setdefault("before", job.get("kept", {}))
        if now <= last:
            job.pop("pending", None)
        job["at"] = now

    def kept(self, client: int) -> State:
        state: State = self._job.get("kept", {})
        return state

    def keep(self, client: int, round: int, state: State) -> None:
        self._job["kept"] = state

    def put_pending(self, client: int, state: State) -> None:
        self._job["pending"] = state

    def pending(self) -> State | None:
        state: State | None = self._job.get("pending")
        return state

    def take_pending(self, client: int) -> State | None:
        state: State | None = self._job.pop("pending", None)
        return state

    def model_copy(self) -> Weights | None:
        return Weights(self._job["copy"], {}, self._job["version"]) if "copy" in self._job else None

    def keep_model_copy(self, weights: Weights) -> None:
        self._job.update(copy=weights.vector, version=weights.version)
