"""suite.json: what a suite compares, and which run folder holds each of its runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fedplat.core import run_format
from fedplat.core.errors import InputError
from fedplat.core.files import write_json
from fedplat.reports.run import Run, load_run, read_setup, read_summary, read_versioned

FAILED = "failed"
#: A level of each axis.
Cell = tuple[str, ...]
_KEYS = ("name", "description", "axes", "best_by", "baseline", "caveats")


@dataclass(frozen=True)
class Trial:
    cell: Cell
    variant: str
    tuned: str
    seed: int
    #: Whether it served to choose tuned values, and is not reported.
    is_tuning: bool
    folder: Path
    #: Why it has no result.
    error: str | None = None

    @cached_property
    def summary(self) -> dict[str, Any]:
        return {"status": FAILED} if self.error else read_summary(self.folder)

    @property
    def succeeded(self) -> bool:
        return self.summary["status"] not in (FAILED, run_format.Status.DIVERGED)

    @cached_property
    def heterogeneity(self) -> dict[str, float | None]:
        return {} if self.error else dict(read_setup(self.folder).get("heterogeneity", {}))

    @cached_property
    def is_alone(self) -> bool:
        """Whether each client trained alone."""
        return not self.error and read_setup(self.folder)["identity"].get("baseline") == "local"

    def run(self) -> Run:
        return load_run(self.folder)


@dataclass(frozen=True)
class Manifest:
    path: Path
    name: str
    description: str
    axes: dict[str, list[str]]
    best_by: str
    baseline: str
    caveats: list[str]
    trials: Sequence[Trial]

    def title(self, cell: Cell) -> str:
        return ", ".join(f"{axis} = {level}" for axis, level in zip(self.axes, cell, strict=True))

    def save(self) -> None:
        runs = [
            {key: getattr(trial, key) for key in ("cell", "variant", "tuned", "seed", "is_tuning", "error")}
            | {"folder": trial.folder.name}
            for trial in self.trials
        ]
        content = {"format": run_format.SUITE_FORMAT, **{key: getattr(self, key) for key in _KEYS}, "runs": runs}
        write_json(self.path / run_format.SUITE, content)

    @classmethod
    def load(cls, folder: Path) -> Manifest:
        if not (path := folder / run_format.SUITE).is_file():
            raise InputError(f"{folder} is not a suite's folder: it has no {run_format.SUITE}.")
        content = read_versioned(path, (*_KEYS, "runs"), run_format.SUITE_FORMAT)
        if not content["runs"]:
            raise InputError(f"the suite in {folder} has not finished. Run it again with this folder as --out.")
        try:
            trials = [_read_trial(folder, run) for run in content["runs"]]
        except (TypeError, KeyError) as error:
            raise InputError(f"{path} is damaged: its list of runs cannot be read ({error}).") from error
        return cls(folder, **{key: content[key] for key in _KEYS}, trials=trials)


def _read_trial(suite: Path, run: dict[str, Any]) -> Trial:
    folder = suite / run_format.SUITE_RUNS / Path(run["folder"]).name
    fields: dict[str, Any] = run | {"cell": tuple(run["cell"]), "folder": folder}
    return Trial(**fields)
