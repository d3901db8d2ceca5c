"""Starts a process for each client on this machine, and sees that none outlives the server."""

from __future__ import annotations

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

#: What Python, PyTorch and Flower take in each process, beside the libraries that all share.
PROCESS_BYTES = 330e6
LOG = "client.log"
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
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._log_starts: dict[int, int] = {}

    def start(self, client: int, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        own = self._folder / str(client)
        own.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-P", "-m", "fedplat", "client", *arguments, "--launched"]
        with (own / LOG).open("ab") as log:
            self._log_starts[client] = log.tell()
            # In a session of its own, so that Ctrl-C lets the round end before the clients do.
            self._processes[client] = subprocess.Popen(
                [*command, "--number", str(client), "--state", str(own)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={**os.environ, **environment},
                start_new_session=True,
            )

    def check(self, needed: int) -> None:
        """Do not wait for clients that have died."""
        ended = {
            client: process.returncode for client, process in self._processes.items() if process.poll() is not None
        }
        if ended and len(self._processes) - len(ended) < needed:
            client, status = next(iter(ended.items()))
            log = (self._folder / str(client) / LOG).read_bytes()[self._log_starts[client] :]
            lines = log.decode(errors="replace").strip().splitlines()
            errors = [line.removeprefix("Error: ") for line in lines if line.startswith("Error: ")]
            said = printable((errors or lines or [""])[-1], 1000)
            how = f"was ended by signal {-status}." if status < 0 else f"ended with status {status}."
            raise RunError(f"client {client} {how}" + (f" It said: {said}" if said else ""))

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
