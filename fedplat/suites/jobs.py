"""One run of a suite, as whichever process is given it does it."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from fedplat.config.experiment import Experiment
from fedplat.config.load import Layer, resolve
from fedplat.config.toml_files import Table
from fedplat.core import run_format
from fedplat.core.errors import DivergedError, FedplatError, InputError, describe
from fedplat.core.logs import collected
from fedplat.data.preprocessing import LoadOptions

if TYPE_CHECKING:
    from fedplat.data.federated import FederatedData


@dataclass(frozen=True)
class Job:
    experiment: Experiment
    folder: Path
    is_dry: bool

    @property
    def is_done(self) -> bool:
        """A run that diverged has its summary too, and would only diverge again."""
        return (self.folder / run_format.SUMMARY).is_file()


@dataclass
class JobResult:
    #: Why the run has no result.
    error: str | None = None
    notices: list[str] = field(default_factory=list)


class Executor(Protocol):
    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, JobResult]]:
        """Each job as it ends. Its folder then holds what it wrote."""

    def close(self) -> None: ...


class InProcessExecutor:
    """Runs jobs in this process. It keeps the last data, which the next job of a cell has too."""

    def __init__(self) -> None:
        self._kept: tuple[object, FederatedData] | None = None

    def do(self, job: Job) -> JobResult:
        from fedplat.runner.run import run_experiment
        from fedplat.runner.simulated import DryRun

        def load(seed: int, reading: LoadOptions) -> FederatedData:
            key = job.experiment.data, seed, reading
            if self._kept is None or self._kept[0] != key:
                self._kept = None
                self._kept = key, job.experiment.data.load(seed, reading)
            return self._kept[1]

        problem, backend = None, DryRun() if job.is_dry else None
        with collected(logging.WARNING, alone=True) as notices:
            try:
                run_experiment(job.experiment, job.folder, resume=job.folder.exists(), load_data=load, backend=backend)
            except DivergedError:
                pass
            except (Exception, SystemExit) as error:
                problem = str(error) if isinstance(error, FedplatError) else describe(error)
        return JobResult(problem, [notice.getMessage() for notice in notices])

    def do_table(self, table: Table, folder: Path, is_dry: bool, inputs: Path = Path()) -> JobResult:
        """A job from another process, as a table whose paths lie under `inputs`. Users' classes may not pickle."""
        try:
            return self.do(Job(resolve([Layer.of(table, folder=inputs)]), folder, is_dry))
        except InputError as error:
            return JobResult(str(error))

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, JobResult]]:
        return ((job, self.do(job)) for job in jobs)

    def close(self) -> None:
        self._kept = None
