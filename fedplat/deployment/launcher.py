"""Starts a process for each client on this machine, and sees that none outlives the server."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from fedplat.core import units
from fedplat.core.errors import InputError, RunError, printable
from fedplat.core.files import SITE_LOG
from fedplat.core.run_format import STATUS

#: What Python, PyTorch and Flower take in each process, beside the libraries that all share.
PROCESS_BYTES = 330e6
_CGROUP_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")
_END_S = 5.0


def free_memory() -> float:
    """What new processes can have, within a container's limit."""
    free = float(psutil.virtual_memory().available)
    for limit in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", limit).read_text()) - psutil.Process().memory_info().rss)
    return free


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


class Clients:
    """The processes of a launch: clients by their numbers, and any edges as `edge-N`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._log_starts: dict[str, int] = {}

    def start(self, role: str, number: int, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        name = str(number) if role == "client" else f"{role}-{number}"
        (own := self._folder / name).mkdir(parents=True, exist_ok=True)
        (own / STATUS).unlink(missing_ok=True)
        command = [sys.executable, "-P", "-m", "fedplat", role, *arguments, "--launched"]
        with (own / SITE_LOG).open("ab") as log:
            self._log_starts[name] = log.tell()
            # In a session of its own, so that Ctrl-C lets the round end before the clients do.
            self._processes[name] = subprocess.Popen(
                [*command, "--number", str(number), "--state", str(own)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={**os.environ, **environment},
                start_new_session=True,
            )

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
        """Do not wait for clients that have died. A dead edge matters unless any one client will do."""
        ended = {name: process.returncode for name, process in self._processes.items() if process.poll() is not None}
        living = [name for name in self._processes if name not in ended]
        clients, edges = (sum(name.isdecimal() == wanted for name in living) for wanted in (True, False))
        has_lost_edge = any(not name.isdecimal() for name in ended) and (needed != 1 or not edges)
        if ended and (clients < needed or has_lost_edge):
            name, status = next(iter(ended.items()))
            log = (self._folder / name / SITE_LOG).read_bytes()[self._log_starts[name] :]
            lines = log.decode(errors="replace").strip().splitlines()
            errors = [line.removeprefix("Error: ") for line in lines if line.startswith("Error: ")]
            said = printable((errors or lines or [""])[-1], 1000)
            who = f"client {name}" if name.isdecimal() else name.replace("-", " ")
            how = f"was ended by signal {-status}." if status < 0 else f"ended with status {status}."
            raise RunError(f"{who} {how}" + (f" It said: {said}" if said else ""))

    def wait(self) -> None:
        """Give the clients a moment to end by themselves."""
        until_s = time.monotonic() + _END_S
        for process in self._processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(until_s - time.monotonic(), 0))

    def kill(self) -> None:
        for process in self._processes.values():
            with process:
                process.kill()


@contextmanager
def launched(folder: Path) -> Iterator[Clients]:
    clients = Clients(folder)
    try:
        yield clients
        clients.wait()
    finally:
        clients.kill()
