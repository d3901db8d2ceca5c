"""The sums that a client has put a vector into. Two of one round could be subtracted, and each one spends privacy."""

from __future__ import annotations

from pathlib import Path

from fedplat.core.errors import MessageError
from fedplat.core.files import StoredLedger, read_ledger, write_atomically, writing
from fedplat.secure.protocol.messages import Subject

SUMS_FORMAT = 1


class _Stored(StoredLedger):
    format: int = SUMS_FORMAT
    #: The last sum's number, by the run and the job's hash.
    last: dict[str, int]
    #: How many sums there have been, by the job's hash alone, since a server can begin as many runs as it likes.
    counts: dict[str, int]


class SumLedger:
    """Without a path it lasts as long as the process. Under differential privacy, a job may have `most` sums."""

    def __init__(self, path: Path | None = None, most: int | None = None) -> None:
        stored = path and read_ledger(path, _Stored, SUMS_FORMAT, "it is unknown which rounds this client was in")
        self._path, self._most, self._stored = path, most, stored or _Stored(last={}, counts={})
        #: The id of the run that is asking.
        self.run = ""

    def check(self, subject: Subject) -> None:
        job = subject.job.hex()
        if self._most is not None and (count := self._stored.counts.get(job, 0)) >= self._most:
            raise MessageError(
                f"this client has been in {count} sums of this experiment, which is all that its privacy allows. "
                "To spend as much again, give it a new folder with --state"
            )
        if subject.number <= self._stored.last.get(f"{self.run}:{job}", -1):
            raise MessageError("this client has already sent a masked update for this round, or for a later one")

    def enter(self, subject: Subject) -> None:
        """It is on the disk before the vector leaves."""
        self.check(subject)
        job, stored = subject.job.hex(), self._stored
        stored.last[f"{self.run}:{job}"], stored.counts[job] = subject.number, stored.counts.get(job, 0) + 1
        if self._path:
            with writing(self._path):
                write_atomically(self._path, stored.model_dump_json() + "\n", secret=True)
