"""Headless Chromium, driven over its debugging pipe."""

import fcntl
import itertools
import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
_QUIET = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --remote-debugging-pipe"
)


class Page:
    def __init__(self, commands, answers):
        self._commands, self._answers, self._numbers, self._rest = commands, answers, itertools.count(1), b""
        self.events, self._session = [], {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Network", "Log"):
            self.call(f"{domain}.enable")

    def _until(self, is_wanted):
        while True:
            while b"\0" not in self._rest:
                more = os.read(self._answers, 1 << 20)
                assert more, "Chromium has ended"
                self._rest += more
            text, _, self._rest = self._rest.partition(b"\0")
            self.events.append(message := json.loads(text))
            if is_wanted(message):
                return message

    def call(self, method, **parameters):
        command = {"id": next(self._numbers), "method": method, "params": parameters} | self._session
        os.write(self._commands, json.dumps(command).encode() + b"\0")
        return self._until(lambda message: message.get("id") == command["id"])["result"]

    def open(self, path):
        self.call("Page.navigate", url=path.resolve().as_uri())
        self._until(lambda message: message.get("method") == "Page.loadEventFired")

    def value(self, script):
        return self.call("Runtime.evaluate", expression=script, returnByValue=True)["result"].get("value")

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]


@contextmanager
def browser():
    (reads, commands), (answers, writes) = os.pipe(), os.pipe()
    theirs = [fcntl.fcntl(pipe, fcntl.F_DUPFD_CLOEXEC, 10) for pipe in (reads, writes)]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = [*_QUIET.split(), f"--user-data-dir={profile}", "--host-resolver-rules=MAP * ~NOTFOUND"]
        flags += ["--no-sandbox"] * (os.geteuid() == 0)
        # Chromium wants the pipes as its descriptors 3 and 4.
        command = ["bash", "-c", f'exec "$@" 3<&{theirs[0]} 4>&{theirs[1]}', "bash", CHROMIUM, *flags]
        process = subprocess.Popen(command, pass_fds=theirs, stderr=subprocess.DEVNULL, start_new_session=True)
        for pipe in (reads, writes, *theirs):
            os.close(pipe)
        try:
            yield Page(commands, answers)
        finally:
            os.killpg(process.pid, 9)
            process.wait()
            os.close(commands)
            os.close(answers)
