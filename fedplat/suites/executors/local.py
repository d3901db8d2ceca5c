"""Spreads jobs over processes on this machine. They talk in lines of JSON, and end when their parent does.

A pool from the standard library would pickle, import the caller's script again, and lose every job to one crash.
"""

from __future__ import annotations

import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from fedplat.config.load import Layer, resolve
from fedplat.core.errors import InputError
from fedplat.suites.jobs import Ending, Job, Runner


class _Worker:
    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        paths = os.pathsep.join(path or str(Path.cwd()) for path in sys.path)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"OPENBLAS_NUM_THREADS": "1"} | os.environ | {"PYTHONPATH": paths},
            # Ctrl-C is for the parent, which then ends its workers.
            start_new_session=True,
        )

    def do(self, job: Job) -> Ending:
        if self._process.poll() is not None:
            self.stop()
            self._start()
        process = self._process
        assert process.stdin is not None
        assert process.stdout is not None
        with suppress(OSError, ValueError):
            process.stdin.write(json.dumps([job.experiment.table(), str(job.folder), job.is_dry]).encode() + b"\n")
            process.stdin.flush()
            return Ending(**json.loads(process.stdout.readline()))
        status = process.wait()
        hint = ", as when memory runs out. Try fewer --jobs" if status == -9 else ""
        return Ending(f"its process ended with {'signal' if status < 0 else 'status'} {abs(status)}{hint}.")

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            with suppress(OSError):
                assert pipe is not None
                pipe.close()


class Processes:
    def __init__(self, count: int) -> None:
        self._workers, self._closed = [_Worker() for _ in range(count)], threading.Event()

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Ending]]:
        waiting, ended = queue.SimpleQueue[Job](), queue.SimpleQueue[tuple[Job, Ending]]()

        def serve(worker: _Worker) -> None:
            with suppress(queue.Empty):
                while not self._closed.is_set():
                    job = waiting.get_nowait()
                    try:
                        ended.put((job, worker.do(job)))
                    except OSError as error:
                        ended.put((job, Ending(f"no process could be started for it: {error.strerror}.")))

        for job in jobs:
            waiting.put(job)
        for worker in self._workers:
            threading.Thread(target=serve, args=(worker,), daemon=True).start()
        return (ended.get() for _ in jobs)

    def close(self) -> None:
        self._closed.set()
        for worker in self._workers:
            worker.stop()


def _work() -> None:
    # The pipes move aside, so that a user's code can print.
    orders, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    lines = queue.SimpleQueue[bytes]()

    def listen() -> None:
        for line in orders:
            lines.put(line)
        # The parent was killed. Its successor will want this run's folder at once.
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    import fedplat.runner.run  # noqa: F401  (while the parent is still checking the suite)

    runner = Runner()
    while True:
        table, folder, is_dry = json.loads(lines.get())
        try:
            ending = runner.do(Job(resolve([Layer.of(table)]), Path(folder), is_dry))
        except InputError as error:
            ending = Ending(str(error))
        sys.stdout.flush()
        answers.write(json.dumps(asdict(ending)).encode() + b"\n")
        answers.flush()


if __name__ == "__main__":
    _work()
