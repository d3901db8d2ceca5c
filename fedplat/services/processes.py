"""Each job runs in a process of its own. So its memory, threads and imports end with it, and its crash costs it alone.

The processes are forked from one that has done the slow imports, and so start at once.
"""

from __future__ import annotations

import logging
import multiprocessing
import multiprocessing.forkserver
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from fedplat.core.logs import logging_to
from fedplat.services.channel import Channel, Closed

_FORKS = multiprocessing.get_context("forkserver")
events = logging.getLogger("fedplat.events")
#: Opens the channel to the parent, given what takes the things that it sends.
Connect = Callable[[Callable[[Any], object]], Channel]


class _Said(NamedTuple):
    level: int
    text: str


def start_forking() -> None:
    """Begin the slow imports, in the background."""
    _FORKS.set_forkserver_preload(["fedplat.services.preloaded"])
    multiprocessing.forkserver.ensure_running()


class JobProcess:
    """It calls `target`, which is named as 'module:name' so that this process need not import it."""

    def __init__(
        self, target: str, order: object, folder: Path, deliver: Callable[[Any], object], job: int | None = None
    ) -> None:
        """`target` is given `order` and a `Connect`. What it logs is logged here, as of `job`."""
        self._deliver, self._job = deliver, job
        ours, theirs = _FORKS.Pipe()
        with theirs:
            self._process = _FORKS.Process(target=_main, args=(target, order, theirs, folder))
            self._process.start()
        self.channel = Channel(ours, folder, self._hear)

    def _hear(self, value: object) -> None:
        if isinstance(value, _Said):
            events.log(value.level, "%s", value.text, extra={"job": self._job})
        else:
            self._deliver(value)

    def memory_bytes(self) -> int:
        with suppress(psutil.Error):
            return psutil.Process(self._process.pid).memory_info().rss
        return 0

    def end(self) -> str:
        """Kill it if it still runs. Says how it ended."""
        self._process.kill()
        self._process.join()
        self.channel.join()
        status = self._process.exitcode or 0
        self._process.close()
        return f"was ended by signal {-status}" if status < 0 else f"ended with status {status}"


class _Relay(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.channel: Channel | None = None
        self._notices: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if self.channel and text not in self._notices:
            self._notices.update([text] * (record.name != events.name))
            self.channel.send(_Said(record.levelno, text))


def _main(target: str, order: object, connection: Connection, folder: Path) -> None:
    from fedplat.core import usercode

    # Ctrl-C reaches the whole group, and is for the parent to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    relay = _Relay()

    def connect(deliver: Callable[[Any], object]) -> Channel:
        # However the parent ends, this process ends with it.
        relay.channel = Channel(
            connection, folder, lambda value: os._exit(1) if type(value) is Closed else deliver(value)
        )
        return relay.channel

    function: Any = usercode.load(target)
    with logging_to(relay):
        function(order, connect)
