"""`fedplat status --watch`: shows a status again whenever it changes."""

from __future__ import annotations

import io
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

from fedplat.api.status import NotRunning, Status, read_status
from fedplat.cli.statuses import show_status
from fedplat.cli.terminal import say
from fedplat.core.errors import RunError
from fedplat.core.status import HubJobStatus

_EVERY_S = 0.5
_CLEAR = "\x1b[H\x1b[2J"


class _Screen(io.StringIO):
    """Holds what would be printed. A table is laid out as for the real output."""

    def __init__(self) -> None:
        super().__init__()
        self._is_terminal = sys.stdout.isatty()

    def isatty(self) -> bool:
        return self._is_terminal


def watch(place: Path | None, job: int | None, as_json: bool) -> None:
    """Until a server's run or a hub's job has ended. A hub or a site is followed across its restarts."""
    last, has_ended = None, False
    while not has_ended:
        try:
            status = read_status(place, job)
            text, has_ended = _text(status, as_json), _has_ended(status)
        except RunError as error:
            text, has_ended = f"{str(error)[0].upper()}{str(error)[1:]}", not isinstance(error, NotRunning)
            text = "" if as_json else text
        if text and text != last:
            say(_CLEAR * (sys.stdout.isatty() and not as_json) + (last := text))
        time.sleep(0 if has_ended else _EVERY_S)


def _has_ended(status: Status) -> bool:
    return isinstance(status, HubJobStatus) and status.state not in ("queued", "running")


def _text(status: Status, as_json: bool) -> str:
    if as_json:
        return status.model_dump_json(exclude={"written_at": True, "server": {"written_at"}})
    with redirect_stdout(screen := _Screen()):
        show_status(status)
    return screen.getvalue()
