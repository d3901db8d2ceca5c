"""Keeps status.json in a running process's folder up to date, and reads it back.

It is a file and not a route, so that nothing but the Fleet API has to be served.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import psutil
from pydantic import BaseModel, ValidationError

from fedplat.core import run_format
from fedplat.core.errors import InputError, unreadable
from fedplat.core.files import write_atomically
from fedplat.core.status import HubStatus, ServerStatus, SiteStatus

S = TypeVar("S", HubStatus, ServerStatus, SiteStatus)
#: The file is written this often, unless it is so long that that would take more than this share of the time.
_EVERY_S, _SHARE, _LONGEST_S = 0.5, 0.02, 5.0
# A process in another container has a number that means nothing here.
_FRESH_S, _STALE_S = 2.0, 30.0


@contextmanager
def posted(folder: Path, status: Callable[[], BaseModel]) -> Iterator[None]:
    path, stop = folder / run_format.STATUS, threading.Event()

    def keep_writing() -> None:
        while True:
            began_s = time.thread_time()
            # A full disk is for the run's own records to report.
            with suppress(OSError):
                write_atomically(path, status().model_dump_json(indent=2) + "\n", durable=False)
            if stop.wait(min(max(_EVERY_S, (time.thread_time() - began_s) / _SHARE), _LONGEST_S)):
                return

    thread = threading.Thread(target=keep_writing, name="status", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        path.unlink(missing_ok=True)


def read_posted(folder: Path, kind: type[S]) -> S | None:
    """None if there is no such file. Its process may have died since."""
    path = folder / run_format.STATUS
    try:
        found = kind.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise unreadable(path, error) from error
    except ValidationError:
        raise InputError(f"{path} is damaged, or is from another release of fedplat.") from None
    run_format.check_format(found.format, path)
    return found


def is_alive(status: HubStatus | ServerStatus | SiteStatus) -> bool:
    age_s = time.time() - status.written_at
    return age_s <= _FRESH_S or (age_s <= _STALE_S and psutil.pid_exists(status.pid))
