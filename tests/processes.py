"""Real fedplat processes for tests. They are forked from one that has done the slow imports."""

import multiprocessing
import os
import socket
import sys
import time
from pathlib import Path

import fedplat

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.preloaded"])
PATIENCE_S = 120

#: A model that does what the file `order-NAME` says, in the process that was started under that name.
OBEDIENT = """
import os, time
from pathlib import Path
from torch import nn

def order():
    try:
        return Path("order-" + os.environ.get("WHO", "")).read_text()
    except FileNotFoundError:
        return ""

class Net(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)

    def forward(self, inputs):
        if order() == "raise":
            raise ValueError("the sensor is \\x1b[31munplugged")
        if order() == "dawdle":
            time.sleep(0.01)
        while order() == "hold":
            Path("held-" + os.environ["WHO"]).touch()
            time.sleep(0.02)
        return super().forward(inputs.flatten(1))
"""


def _main(arguments, name, environment, prelude):
    from fedplat.cli.main import main

    os.environ.clear()
    os.environ.update(environment, WHO=name)
    log = os.open(f"{name}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    exec(prelude, {})
    sys.argv = ["fedplat", *arguments]
    main()


class Process:
    def __init__(self, name, arguments, prelude=""):
        self.name = name
        Path(f"{name}.log").write_text("")
        self._process = _FORKS.Process(target=_main, args=(list(map(str, arguments)), name, dict(os.environ), prelude))
        self._process.start()
        self.pid = self._process.pid

    @property
    def log(self):
        return Path(f"{self.name}.log").read_text()

    def says(self, text, times=1):
        until(lambda: self.log.count(text) >= times or not self._process.is_alive(), lambda: self.log)
        assert self.log.count(text) >= times, self.log

    def status(self):
        self._process.join(PATIENCE_S)
        assert "Traceback" not in self.log, self.log
        assert self._process.exitcode is not None, self.log
        return self._process.exitcode

    def order(self, text):
        Path(f"held-{self.name}").unlink(missing_ok=True)
        Path(f"order-{self.name}").write_text(text)

    def hold(self):
        """Return once the process is stuck in the middle of a task."""
        self.order("hold")
        until(Path(f"held-{self.name}").exists, lambda: self.log)

    def kill(self):
        self._process.kill()
        self._process.join()


def until(condition, explain=lambda: ""):
    deadline = time.monotonic() + PATIENCE_S
    while not (found := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.02)
    return found


def status_of(folder):
    try:
        return fedplat.status(folder)
    except fedplat.FedplatError:
        return None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
