"""Spreads jobs over worker processes on this machine.

Each worker is a pool of its own, since a crash fails all of a pool's jobs. Unlike the standard library, loky does not
import the caller's script again, so a script needs no main guard.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, Pipe
from typing import Any

import loky.backend.resource_tracker
from loky.backend.context import LokyContext

from fedplat.core.errors import RunError
from fedplat.suites.jobs import InProcessExecutor, Job, JobResult

# A worker keeps its last data set on purpose, which loky would take for a leak.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
_IN_WORKER = InProcessExecutor()


@contextmanager
def _starting_workers() -> Iterator[None]:
    """Sets what a worker must have from its first moment, and so has to inherit."""
    with ExitStack() as undo:
        # Without this, a user's random.py in the current folder would hide the standard library's.
        if "PYTHONSAFEPATH" not in os.environ:
            os.environ["PYTHONSAFEPATH"] = "1"
            undo.callback(os.environ.pop, "PYTHONSAFEPATH")
        # Ctrl-C is for the parent, which then ends its workers. A tracker unblocks it as it starts, so they go first.
        if sys.platform != "win32":
            loky.backend.resource_tracker.ensure_running()
            resource_tracker.ensure_running()
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, blocked)
        yield


def _set_up_worker(lifeline: Connection) -> None:
    def exit_with_parent() -> None:
        # A suite that is started again will want this run's folder at once.
        lifeline.poll(None)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    os.environ.pop("PYTHONSAFEPATH", None)
    # What a user's code prints must not mix with the output of --json.
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    import fedplat.runner.run  # noqa: F401  (while the parent is still checking the suite)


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
        options = {"initializer": _set_up_worker, "initargs": self._lifeline[:1], "env": _ENVIRONMENT | os.environ}
        try:
            with _starting_workers():
                self._pool = loky.ProcessPoolExecutor(1, context=self._context, **options)
                self._pool.submit(os.getpid)  # The first task starts the process.
        except OSError as error:
            raise RunError(f"cannot start a worker: {error.strerror}. Try fewer --jobs, or 0.") from error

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
