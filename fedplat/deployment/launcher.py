"""Starts a process for each client on this machine, and sees that none outlives the server."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fedplat.core import provenance, units
from fedplat.core.errors import InputError, RunError, printable
from fedplat.core.files import SITE_LOG
from fedplat.core.run_format import STATUS

#: What Python, PyTorch and Flower take in each process, beside the libraries that all share.
PROCESS_BYTES = 330e6
_END_S = 5.0


def free_memory() -> float:
    """What new processes can have, within a container's limit."""
    return min(psutil.virtual_memory().available, provenance.memory_bytes() - psutil.Process().memory_info().rss)


def check_room(clients: int, own_bytes: float = 0.0) -> None:
    """Refuse more clients than fit. `own_bytes` is what each needs for its data and model."""
    each, free = PROCESS_BYTES + own_bytes, free_memory()
    if clients * each > free:
        raise InputError(
            f"data.clients: {clients:,} client processes need about {units.size(clients * each)} of memory, and "
            f"{units.size(free)} is free. Use at most {max(int(free / each), 0):,}, or run the same file with "
            "`fedplat simulate`, which holds thousands of clients in one process."
        )


def exit_with_launcher() -> None:
    """End this process when its standard input closes, as it does however the launcher ends."""

    def watch() -> None:
        with suppress(OSError):
            while os.read(0, 4096):
                pass
        os._exit(1)

    threading.Thread(target=watch, name="launcher", daemon=True).start()


@dataclass(frozen=True)
class _Child:
    role: str
    number: int
    process: subprocess.Popen[bytes]
    log: Path
    #: Where this launch's lines begin in the log.
    log_start: int

    def ending(self) -> str:
        """How it ended, with its last error or else its last line."""
        lines = self.log.read_bytes()[self.log_start :].decode(errors="replace").strip().splitlines()
        errors = [line.removeprefix("Error: ") for line in lines if line.startswith("Error: ")]
        said = printable((errors or lines or [""])[-1], 1000)
        status = self.process.returncode
        how = f"was ended by signal {-status}." if status < 0 else f"ended with status {status}."
        return f"{self.role} {self.number} {how}" + (f" It said: {said}" if said else "")


class Clients:
    """The processes of a launch. Each has a folder: N for a client, and edge-N for an edge."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._children: list[_Child] = []
        #: Whether clients go to another edge when theirs dies.
        self.fail_over = False

    def start(self, role: str, number: int, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        own = self._folder / (str(number) if role == "client" else f"{role}-{number}")
        own.mkdir(parents=True, exist_ok=True)
        (own / STATUS).unlink(missing_ok=True)
        command = [sys.executable, "-P", "-m", "fedplat", role, *arguments, "--launched"]
        with (own / SITE_LOG).open("ab") as log:
            log_start = log.tell()
            # In a session of its own, so that Ctrl-C lets the round end before the clients do.
            process = subprocess.Popen(
                [*command, "--number", str(number), "--state", str(own)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={**os.environ, **environment},
                start_new_session=True,
            )
            self._children.append(_Child(role, number, process, own / SITE_LOG, log_start))

    def address_of(self, edge: int, wait_s: float) -> str:
        """Wait for an edge to listen."""
        path, until_s = self._folder / f"edge-{edge}" / STATUS, time.monotonic() + wait_s
        while not path.exists():
            self.check(0)
            if time.monotonic() > until_s:
                raise RunError(f"edge {edge} did not start within {units.duration(wait_s)}.")
            time.sleep(0.05)
        return str(json.loads(path.read_bytes())["address"])

    def check(self, needed: int) -> None:
        """Do not wait for clients that have died. A dead edge matters unless one client will do or all fail over."""
        ended = [child for child in self._children if child.process.poll() is not None]
        living = Counter(child.role for child in self._children if child.process.returncode is None)
        can_do_without = (needed == 1 or self.fail_over) and living["edge"]
        has_lost_edge = any(child.role == "edge" for child in ended) and not can_do_without
        if ended and (living["client"] < needed or has_lost_edge):
            raise RunError(ended[0].ending())

    def wait(self) -> None:
        """Give the clients a moment to end by themselves."""
        until_s = time.monotonic() + _END_S
        for child in self._children:
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(max(until_s - time.monotonic(), 0))

    def kill(self) -> None:
        for child in self._children:
            with child.process:
                child.process.kill()


@contextmanager
def launched(folder: Path) -> Iterator[Clients]:
    clients = Clients(folder)
    try:
        yield clients
        clients.wait()
    finally:
        clients.kill()
