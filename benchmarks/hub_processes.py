"""A hub and its sites as real processes on this machine, started with the commands that users type."""

from __future__ import annotations

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import fedplat

FEDPLAT = [sys.executable, "-m", "fedplat"]
QUIET = {"output": {"report": False}, "engine": {"device": "cpu", "threads": 1}}


def until(condition: Callable[[], object], most_s: float = 600):
    until_s = time.monotonic() + most_s
    while not (found := condition()):
        if time.monotonic() > until_s:
            raise TimeoutError
        time.sleep(0.1)
    return found


def entries(log: Path) -> list[dict]:
    return [json.loads(line) for line in log.read_text().splitlines() if line.endswith('"}')]


class Federation:
    def __init__(self, folder: Path, host: str = "127.0.0.1") -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = f"{host}:{probe.getsockname()[1]}"
        self.folder, self.hub = folder, folder / "hub"
        self.processes: dict[str, psutil.Popen] = {}
        #: What each process is started through, such as `ip netns exec`.
        self.wrappers: dict[str, list[str]] = {}
        self._commands: dict[str, list[str]] = {}

    def start(self, name: str, *arguments: object) -> None:
        """With no arguments, as it was started before."""
        command = self._commands.setdefault(name, [*self.wrappers.get(name, []), *FEDPLAT, *map(str, arguments)])
        with (self.folder / f"{name}.log").open("a") as log:
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            self.processes[name] = psutil.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
            )

    def start_hub(self) -> None:
        self.start("hub", "hub", self.hub, "--address", self.address, "--health", 0, "--metrics", 0)
        until(self.status)

    def site_file(self, name: str) -> Path:
        return self.folder / name / "site.toml"

    def add_sites(self, names: Sequence[str], data: str = "digits", more: str = "") -> None:
        """`more` is added to each site's file."""
        for name, token in fedplat.invite(self.hub, names).items():
            (file := self.site_file(name)).parent.mkdir()
            command = [*self.wrappers.get(name, []), *FEDPLAT, "enrol", token, file, "--data", data, "--auto-approve"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            file.write_text(file.read_text() + more)
            self.start(name, "site", file)
        until(lambda: self.connected() >= len(names))

    def status(self) -> dict | None:
        with suppress(fedplat.FedplatError):
            return fedplat.status(self.hub)

    def connected(self) -> int:
        return sum(site["state"] in ("idle", "working") for site in (self.status() or {"sites": []})["sites"])

    def run(self, experiment: dict, **options) -> fedplat.Run:
        job = fedplat.submit(QUIET | experiment, hub=self.hub, wait=True, **options)
        return fedplat.load_run(self.hub / "runs" / str(job))

    def family(self, name: str) -> list[psutil.Process]:
        return [self.processes[name], *self.processes[name].children(recursive=True)]

    def kill(self, name: str, with_children: bool = True) -> None:
        with suppress(psutil.Error):
            for process in self.family(name) if with_children else [self.processes[name]]:
                with suppress(psutil.Error):
                    process.kill()
        self.processes[name].wait()

    @contextmanager
    def peaks(self, names: Sequence[str]) -> Iterator[dict[str, float]]:
        """The most bytes of each: its largest process's own peak, and the others' shares of theirs."""
        peaks, stop = dict.fromkeys(names, 0.0), threading.Event()

        def follow() -> None:
            while not stop.wait(0.5):
                for name in names:
                    with suppress(psutil.Error, OSError, IndexError):
                        *others, largest = sorted(self.family(name), key=_peak_bytes)
                        shares = sum(other.memory_full_info().pss for other in others)
                        peaks[name] = max(peaks[name], _peak_bytes(largest) + shares)

        (thread := threading.Thread(target=follow)).start()
        try:
            yield peaks
        finally:
            stop.set()
            thread.join()


def _peak_bytes(process: psutil.Process) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0])


@contextmanager
def federation(folder: Path, host: str = "127.0.0.1") -> Iterator[Federation]:
    folder.mkdir(parents=True, exist_ok=True)
    own = Federation(folder, host)
    # So that the processes end with this one.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield own
    finally:
        for name in own.processes:
            own.kill(name)
