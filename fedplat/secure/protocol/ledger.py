"""The last sum of each job that a client has put a vector into. Two sums of one round could be subtracted."""

from __future__ import annotations

from pathlib import Path

from pydantic import BaseModel, ValidationError

from fedplat.core.errors import InputError, MessageError, RunError, unreadable
from fedplat.core.files import write_atomically
from fedplat.core.run_format import check_format
from fedplat.secure.protocol.messages import Subject

SUMS_FORMAT = 1


class _Stored(BaseModel):
    format: int = SUMS_FORMAT
    #: By the job's hash.
    last: dict[str, int]


class SumLedger:
    """Without a path it lasts as long as the process."""

    def __init__(self, path: Path | None = None) -> None:
        self._path, self._last = path, _read(path) if path else {}

    def check(self, subject: Subject) -> None:
        if subject.number <= self._last.get(subject.job.hex(), -1):
            raise MessageError("this client has already sent a masked update for this round, or for a later one")

    def enter(self, subject: Subject) -> None:
        """It is on the disk before the vector leaves."""
        self.check(subject)
        self._last[subject.job.hex()] = subject.number
        if self._path:
            try:
                write_atomically(self._path, _Stored(last=self._last).model_dump_json() + "\n", secret=True)
            except OSError as error:
                raise RunError(f"could not write {self._path}: {error.strerror}.") from error


def _read(path: Path) -> dict[str, int]:
    try:
        stored = _Stored.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise unreadable(path, error) from error
    except ValidationError:
        raise InputError(f"{path} is damaged, so it is unknown which rounds this client was in. Restore it.") from None
    check_format(stored.format, path, SUMS_FORMAT)
    return stored.last
