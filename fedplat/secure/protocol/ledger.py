"""The last sum of each job that a client has put a vector into. Two sums of one round could be subtracted."""

from __future__ import annotations

from pathlib import Path

from fedplat.core.errors import MessageError
from fedplat.core.files import StoredLedger, read_ledger, write_atomically, writing
from fedplat.secure.protocol.messages import Subject

SUMS_FORMAT = 1


class _Stored(StoredLedger):
    format: int = SUMS_FORMAT
    #: By the run and the job's hash: the last sum's number, and how many sums there have been.
    last: dict[str, tuple[int, int]]


class SumLedger:
    """Without a path it lasts as long as the process. Under differential privacy, a run may have `most` sums."""

    def __init__(self, path: Path | None = None, most: int | None = None) -> None:
        stored = path and read_ledger(path, _Stored, SUMS_FORMAT, "it is unknown which rounds this client was in")
        self._path, self._last = path, stored.last if stored else {}
        self._most = most
        #: The id of the run that is asking.
        self.run = ""

    def _key(self, subject: Subject) -> str:
        return f"{self.run}:{subject.job.hex()}"

    def check(self, subject: Subject) -> None:
        number, count = self._last.get(self._key(subject), (-1, 0))
        if self._most is not None and count >= self._most:
            raise MessageError(f"this client has been in {count} sums, which is all that its privacy allows")
        if subject.number <= number:
            raise MessageError("this client has already sent a masked update for this round, or for a later one")

    def enter(self, subject: Subject) -> None:
        """It is on the disk before the vector leaves."""
        self.check(subject)
        key = self._key(subject)
        self._last[key] = subject.number, self._last.get(key, (-1, 0))[1] + 1
        if self._path:
            with writing(self._path):
                write_atomically(self._path, _Stored(last=self._last).model_dump_json() + "\n", secret=True)
