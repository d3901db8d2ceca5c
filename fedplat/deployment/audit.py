"""An audit log: a JSON Lines file that is only appended to, in which each entry holds the hash of the one before.

An entry's `hash` is the SHA-256 of its own line without that last field. Several processes may add to one log.
"""

from __future__ import annotations

import datetime
import hashlib
import json
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from filelock import FileLock

from fedplat.core.errors import InputError, RunError, unreadable

AUDIT, AUDIT_FORMAT = "audit.jsonl", 1
Entry = dict[str, Any]
#: The event that follows what a crash or a full disk left of a line, and holds its hash.
RECOVERED = "recovered"
_FIRST: Entry = {"n": 0, "hash": "0" * 64}
_HASH_FIELD = b', "hash": "'
_TAIL_BYTES = 2**12


class Damaged(RunError):
    """An audit log is not as it was written."""


def _hashed(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _entry_of(line: bytes) -> Entry | None:
    """None unless its hash is right."""
    body, _, rest = line.rstrip(b"\r\n").rpartition(_HASH_FIELD)
    try:
        entry = json.loads(line) if rest == f'{_hashed(body + b"}")}"}}'.encode() else None
    except ValueError:
        return None
    is_sound = isinstance(entry, dict) and isinstance(entry.get("n"), int) and {"event", "time", "prev"} <= set(entry)
    return entry if is_sound else None


class AuditLog:
    def __init__(self, folder: Path) -> None:
        self.path = folder / AUDIT
        self._locks = threading.Lock(), FileLock(folder / f".{AUDIT}.lock")

    def note(self, event: str, **facts: object) -> str:
        return self.add([{"event": event, **facts}])

    def add(self, entries: Sequence[Mapping[str, object]]) -> str:
        """They are on the disk when this returns. Gives the hash of the last."""
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        try:
            with self._locks[0], self._locks[1], open(self.path, "a+b", opener=_private) as file:
                last, torn, lines = self._ending(file)
                repairs = [{"event": RECOVERED, "bytes": len(torn), "sha256": _hashed(torn)}] if torn else []
                number, previous = last["n"], str(last["hash"])
                for entry in (*repairs, *entries):
                    stated = {"format": AUDIT_FORMAT} if (number := number + 1) == 1 else {}
                    body = json.dumps({"n": number, "time": now, **stated, **entry, "prev": previous}).encode()
                    previous = _hashed(body)
                    lines += body[:-1] + _HASH_FIELD + previous.encode() + b'"}\n'
                file.write(lines)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise RunError(f"cannot write to the audit log {self.path}: {error.strerror}.") from error
        return previous

    def _ending(self, file: IO[bytes]) -> tuple[Entry, bytes, bytearray]:
        """The last entry, what a crash left after it, and what ends the last line."""
        size, length = file.seek(0, os.SEEK_END), _TAIL_BYTES
        while True:
            file.seek(max(size - length, 0))
            lines = file.read().splitlines(keepends=True)[length < size :]
            place = next((place for place in reversed(range(len(lines))) if _entry_of(lines[place])), -1)
            if place >= 0 or length >= size:
                break
            length *= 16
        is_open, torn = bool(lines) and not lines[-1].endswith(b"\n"), b"".join(lines[place + 1 :])
        if torn and not is_open:
            raise Damaged(f"the last line of {self.path} has been changed. Restore the file, or move it aside.")
        return (_entry_of(lines[place]) if place >= 0 else None) or _FIRST, torn, bytearray(b"\n" * is_open)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def read_audit(path: Path) -> Iterator[Entry]:
    """Each entry, once it is checked. A last line that is still being written, or was cut by a crash, is left out."""
    last, torn, first_torn = _FIRST, b"", 0
    try:
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if (entry := _entry_of(line)) is None:
                    torn, first_torn = torn + line, first_torn if torn else number
                    continue
                if torn and (entry["event"], entry.get("sha256")) != (RECOVERED, _hashed(torn[:-1])):
                    break
                if entry.get("format", AUDIT_FORMAT) != AUDIT_FORMAT:
                    raise InputError(f"{path} has a format that this release does not read. Upgrade fedplat.")
                if (entry["n"], entry["prev"]) != (last["n"] + 1, last["hash"]):
                    raise Damaged(
                        f"{path}, line {number}: it does not follow entry {last['n']:,}. An entry has been removed, "
                        "added, moved or rewritten there."
                    )
                last, torn = entry, b""
                yield entry
            else:
                torn = torn if torn.endswith(b"\n") else b""
    except OSError as error:
        raise unreadable(path, error) from error
    if torn:
        raise Damaged(f"{path}, line {first_torn}: it has been changed since it was written, or is no entry.")
