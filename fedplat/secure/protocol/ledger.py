"""The last sum of each job that a client has put a vector into. Two sums of one round could be subtracted."""

from __future__ import annotations

from pathlib import Path

from fedplat.core.errors import MessageError
from fedplat.core.files import StoredLedger, read_ledger, write_atomically, writing
from fedplat.secure.protocol.messages import Subject

SUMS_FORMAT = 1


class _Stored(StoredLedger):
    format: int = SUMS_FORMAT
    #: By the job's hash.
    last: dict[str, int]


class SumLedger:
    """Without a path it lasts as long as the process."""

    def __init__(self, path: Path | None = None) -> None:
        stored = path and read_ledger(path, _Stored, SUMS_FORMAT, "it is unknown which rounds this client was in")
        self._path, self._last = path, stored.last if stored else {}

    def check(self, subject: Subject) -> None:
        if subject.number <= self._last.get(subject.job.hex(), -1):
            raise MessageError("this client has already sent a masked update for this round, or for a later one")

    def enter(self, subject: Subject) -> None:
        """It is on the disk before the vector leaves."""
        self.check(subject)
        self._last[subject.job.hex()] = subject.number
        if self._path:
            with writing(self._path):
                write_atomically(self._path, _Stored(last=self._last).model_dump_json() + "\n", secret=True)
