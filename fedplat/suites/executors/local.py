"""Spreads jobs over worker processes on this machine.

Each worker is a pool of its own, since a crash fails all of a pool's jobs. Unlike the standard library, loky does not
import the caller's script again, so a script needs no main guard.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

import loky
from loky.backend.context import LokyContext

from fedplat.core.errors import RunError
from fedplat.suites.executors.worker import set_up
from fedplat.suites.jobs import InProcessExecutor, Job, JobResult

# A worker keeps its last data set on purpose, which loky would take for a leak.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
_IN_WORKER = InProcessExecutor()


def _do_in_worker(*job: Any) -> JobResult:
    return _IN_WORKER.do_table(*job)


class _Context(LokyContext):  # type: ignore[misc]
    """Keeps the process that it makes, since a broken pool tells its exit status only in words."""

    def Process(self, **arguments: Any) -> Any:
        self.process = LokyContext.Process(**arguments)
        return self.process


class _Worker:
    def __init__(self) -> None:
        self._context = _Context()
        # Nothing is sent. The worker sees this pipe close, however this process ends.
        self._lifeline = Pipe(duplex=False)
        self._start()

    def _start(self) -> None:
        options = {"initializer": set_up, "initargs": self._lifeline[:1], "env": _ENVIRONMENT | os.environ}
        try:
            self._pool = loky.ProcessPoolExecutor(1, context=self._context, **options)
            # The first task starts the process, which imports torch while the suite is being checked.
            self._pool.submit(os.getpid)
        except OSError as error:
            raise RunError(f"cannot start a process for the runs: {error.strerror}. Try fewer --jobs, or 0.") from error

    def submit(self, job: Job) -> Future[JobResult]:
        task = _do_in_worker, job.experiment.table(), job.folder, job.is_dry
        with suppress(BrokenExecutor):
            return self._pool.submit(*task)  # type: ignore[no-any-return]
        self.stop()
        self._start()
        return self._pool.submit(*task)  # type: ignore[no-any-return]

    def result(self, future: Future[JobResult]) -> JobResult:
        with suppress(BrokenExecutor):
            return future.result()
        self.stop()
        status = self._context.process.exitcode
        hint = ", as when memory runs out. Try fewer --jobs" if status == -9 else ""
        return JobResult(f"its process ended with {'signal' if status < 0 else 'status'} {abs(status)}{hint}.")

    def stop(self) -> None:
        self._pool.shutdown(kill_workers=True)


class LocalExecutor:
    def __init__(self, count: int) -> None:
        self._workers = [_Worker() for _ in range(count)]

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, JobResult]]:
        waiting = deque(jobs[len(self._workers) :])
        running = {worker.submit(job): (worker, job) for worker, job in zip(self._workers, jobs, strict=False)}
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                worker, job = running.pop(future)
                result = worker.result(future)
                if waiting:
                    following = waiting.popleft()
                    running[worker.submit(following)] = worker, following
                yield job, result

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()
