"""Asks whoever started a site in a terminal to approve its jobs, and otherwise logs the commands that do so."""

from __future__ import annotations

import logging
import os
import queue
import select
import shlex
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import fedplat
from fedplat.cli import terminal
from fedplat.core.errors import FedplatError

events = logging.getLogger("fedplat.events")


def _has_terminal() -> bool:
    """A process in the background would be stopped for reading from it."""
    with suppress(OSError, ValueError):
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    return False


class Approvals:
    def __init__(self, file: Path, asks: bool) -> None:
        self._file, self._asks, self._seen = file, asks, set[tuple[int, str]]()
        self._waiting = queue.SimpleQueue[dict[str, Any]]()
        threading.Thread(target=self._ask_all, name="approvals", daemon=True).start()

    def add(self, job: dict[str, Any]) -> None:
        if (key := (job["job"], job["note"])) not in self._seen:
            self._seen.add(key)
            commands = (
                f"`fedplat {name} {shlex.quote(str(self._file))} {job['job']}`" for name in ("preview", "approve")
            )
            events.info("%s shows what it would send, and %s lets it run.", *commands, extra={"job": job["job"]})
            self._waiting.put(job)

    def _ask_all(self) -> None:
        while job := self._waiting.get():
            try:
                if self._asks and _has_terminal() and (answer := self._answer(job)) is not None:
                    (fedplat.approve if answer else fedplat.decline)(self._file, job["job"])
            except FedplatError as error:
                events.error("Error: %s", error)

    def _answer(self, job: dict[str, Any]) -> bool | None:
        """None if it is no longer for this terminal to decide."""
        import termios

        # What was typed before the question is no answer to it.
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
        terminal.complain(f"Approve job {job['job']}? Type yes or no.")
        while _has_terminal() and job in fedplat.jobs(self._file):
            if select.select([sys.stdin], [], [], 1.0)[0] and _has_terminal():
                if not (line := os.read(sys.stdin.fileno(), 1024)):
                    return None
                if (word := line.strip().lower()) in (b"y", b"yes", b"n", b"no"):
                    return word.startswith(b"y") if job in fedplat.jobs(self._file) else None
                terminal.complain("Type yes or no.")
        return None
