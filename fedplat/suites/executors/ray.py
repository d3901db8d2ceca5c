"""Spreads jobs over a Ray cluster. The user's files go out and the run folders come back, so no disk is shared."""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fedplat.config.inputs import files_of, rewritten
from fedplat.config.toml_files import Table
from fedplat.core import ray_cluster, run_format
from fedplat.core.errors import InputError
from fedplat.core.files import LOCK, write_atomically
from fedplat.core.version import __version__
from fedplat.runner.folder import store_experiment
from fedplat.suites.jobs import InProcessExecutor, Job, JobResult

#: Contents by relative path.
Files = dict[str, bytes]
_RETRIES = 3


class RayExecutor:
    def __init__(self, address: str, cpus: float | None, gpus: float, threads: int) -> None:
        """With no `cpus`, a run asks for as many as it has threads, which is at most `threads`."""
        self._connection = ExitStack()
        self._ray: Any = self._connection.enter_context(ray_cluster.joined(address, "--ray"))
        self._cpus, self._gpus = cpus, gpus
        self._sent: dict[str, tuple[str, Any]] = {}
        # Ray would wait for ever with a request that no node can meet.
        nodes = ray_cluster.node_resources(self._ray)
        cpus = threads if cpus is None else cpus
        if not any(own_cpus >= cpus and own_gpus >= gpus for own_cpus, own_gpus in nodes):
            self.close()
            raise InputError(f"--ray: no node has {cpus:g} CPUs and {gpus:g} GPUs. Lower --cpus or --gpus.")

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, JobResult]]:
        remote = self._ray.remote(_run_here)
        waiting = {self._submit(remote, job): job for job in jobs}
        while waiting:
            for done in self._ray.wait(list(waiting), timeout=1)[0]:
                job = waiting.pop(done)
                try:
                    result, files = self._ray.get(done)
                except self._ray.exceptions.RayError as error:
                    cause = (str(error).strip().splitlines() or [""])[-1]
                    yield job, JobResult(f"Ray could not run it ({type(error).__name__}): {cause}")
                else:
                    _receive(job, files)
                    yield job, JobResult(**result)

    def _submit(self, remote: Any, job: Job) -> Any:
        names, bundles = list[str](), list[Any]()

        def carry(key: str, text: str) -> str:
            if text not in self._sent:
                if (found := files_of(key, text)) is None:
                    return text
                folder, files = found
                bundle = self._ray.put({file.relative_to(folder).as_posix(): file.read_bytes() for file in files})
                name, is_file = f"input-{len(self._sent)}", text.startswith(str(folder))
                self._sent[text] = name + text.removeprefix(str(folder)) if is_file else text, (name, bundle)
            there, (name, bundle) = self._sent[text]
            names.append(name)
            bundles.append(bundle)
            return there

        experiment = job.experiment
        table = rewritten(experiment.model_copy(update={"data": experiment.data.located()}).table(), carry)
        cpus = experiment.engine.threads or 1 if self._cpus is None else self._cpus
        options = remote.options(num_cpus=cpus, num_gpus=self._gpus, max_retries=_RETRIES)
        return options.remote(__version__, table, job.is_dry, names, *bundles)

    def close(self) -> None:
        self._connection.close()


def _unpack(files: Files, folder: Path) -> None:
    for name, content in files.items():
        if not (path := (folder / name).resolve()).is_relative_to(folder.resolve()):
            raise InputError(f"the cluster sent a file {name!r}, which lies outside {folder}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content, durable=False, secret=name == run_format.CHECKPOINT)


def _receive(job: Job, files: Files) -> None:
    """The summary comes last, since it marks the run as done."""
    if files:
        shutil.rmtree(job.folder, ignore_errors=True)
        _unpack({name: content for name, content in files.items() if name != run_format.SUMMARY}, job.folder)
        store_experiment(job.folder, job.experiment)
        if run_format.SUMMARY in files:
            write_atomically(job.folder / run_format.SUMMARY, files[run_format.SUMMARY])


def _run_here(version: str, table: Table, is_dry: bool, names: list[str], *bundles: Files) -> tuple[Table, Files]:
    """A job, on a node."""
    if version != __version__:
        return asdict(JobResult(f"a node has fedplat {__version__}, and this machine {version}.")), {}
    with tempfile.TemporaryDirectory(prefix="fedplat-") as scratch:
        out, paths = Path(scratch, "run"), list(sys.path)
        try:
            for name, bundle in zip(names, bundles, strict=True):
                _unpack(bundle, Path(scratch, name))
                sys.path.insert(0, str(Path(scratch, name)))
            result = InProcessExecutor().do_table(table, out, is_dry, Path(scratch))
        finally:
            sys.path[:] = paths
        # Clients' residuals serve only to go on with a run, and can be gigabytes.
        shutil.rmtree(out / run_format.FEEDBACK, ignore_errors=True)
        kept = (path for path in out.rglob("*") if path.is_file() and path.name != LOCK)
        return asdict(result), {path.relative_to(out).as_posix(): path.read_bytes() for path in kept}
