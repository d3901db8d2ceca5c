"""A run folder, opened for reading."""

from __future__ import annotations

import csv
import itertools
import json
import logging
import numbers
import tomllib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedplat.core import run_format
from fedplat.core.errors import InputError, unreadable
from fedplat.core.files import OWN_MODEL, PathLike, user_path
from fedplat.core.run_format import Goal, Mode, Status, Tally
from fedplat.core.text import from_cell

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger("fedplat")

_SETUP_KEYS = (
    "mode",
    "engine",
    "fallback",
    "identity",
    "clients",
    "selectable_clients",
    "samples",
    "class_names",
    "label_counts",
)
_CELL_READERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("round", "client", "samples", "batch_size", "steps"), int),
    **dict.fromkeys(("down_bytes", "up_bytes", "budget_bytes", "staleness", "cluster", "inner", "down_bits"), int),
    **dict.fromkeys(("device", "outcome", "cause", "class"), from_cell),
}


@dataclass(frozen=True)
class Run:
    """A run, finished or not. Its attributes hold what its files of the same names hold."""

    path: Path
    summary: dict[str, Any]
    experiment: dict[str, Any] = field(repr=False)
    setup: dict[str, Any] = field(repr=False)
    rounds: list[dict[str, Any]] = field(repr=False)

    def tasks(self) -> Iterator[dict[str, Any]]:
        """Each row of tasks.csv, with numbers as numbers and None for an empty cell."""
        return self._tasks(run_format.TASK_COLUMNS)

    def _tasks(self, columns: Iterable[str]) -> Iterator[dict[str, Any]]:
        rows = _rows(self.path / run_format.TASKS, columns, "a task's record", run_format.ADDED_TASK_COLUMNS)
        return itertools.takewhile(lambda task: (task["round"] or 0) <= len(self.rounds), rows)

    def client_scores(self) -> list[dict[str, Any]]:
        """Each row of clients.csv; none without `evaluate.holdout`."""
        path = self.path / run_format.SCORES
        return list(_rows(path, run_format.SCORE_COLUMNS, "a client's score")) if path.exists() else []

    def class_scores(self) -> list[dict[str, Any]]:
        """Each row of classes.csv: the final model's accuracy on each class of the test set, if it has those."""
        path = self.path / run_format.CLASS_SCORES
        return list(_rows(path, run_format.CLASS_COLUMNS, "a class's score")) if path.exists() else []

    def speed_groups(self) -> list[dict[str, Any]]:
        """The clients in groups by their measured speed, and then those that were never heard, by the reason.

        Each has its name as `group`, its `clients`, its `data_share`, its `change_share` and its `accuracy`, among
        others. A private run and a baseline have no groups.
        """
        from fedplat.core.population_file import KnownClients
        from fedplat.reports import speed_groups

        if self.experiment.get("baseline", "none") != "none" or self.summary["mode"] == Mode.SITE:
            return []
        path, clients = self.path / run_format.POPULATION, self.experiment["data"]["clients"]
        known, tasks = KnownClients.load(path) if path.exists() else None, self._tasks(speed_groups.COLUMNS)
        scores, clock_s = (self.client_scores(), self.class_scores()), self.summary["clock_s"] or 0.0
        try:
            return speed_groups.speed_groups(tasks, known, self.setup, clients, clock_s, *scores)
        except speed_groups.Stranger as error:
            raise InputError(f"{self.path / run_format.TASKS} is damaged: {error}.") from error

    def clusters(self) -> dict[str, Any] | None:
        """What clusters.json holds; None if the run has no clusters, or has not ended."""
        path = self.path / run_format.CLUSTERS
        return read_versioned(path, ("clusters", "drift", "dendrogram")) if path.exists() else None

    def state_dict(self, cluster: int | None = None, *, client: int | None = None) -> dict[str, Tensor]:
        """The trained model, for `module.load_state_dict`. In the global one, local layers have their first values.

        Args:
            cluster: For the model of one cluster of similar clients, its number.
            client: For the model that one client ends with, its number. That is its own, its cluster's, or else the
                global one.
        """
        if self.summary["mode"] == Mode.FLOWER_APP:
            raise InputError(f"{self.path} is from a Flower app, which saves its own model.")
        if self.summary["mode"] == Mode.DRY_RUN:
            raise InputError(f"{self.path} is from a dry run, which trains no model.")
        if self.summary["status"] == Status.UNFINISHED:
            raise InputError(f"{self.path} has not finished, so it has no model yet. Resume it first.")
        if client is not None:
            if cluster is not None:
                raise InputError("name a client or a cluster, and not both.")
            return self._model_of(client)
        path = self.path / (
            run_format.MODEL if cluster is None else f"{run_format.CLUSTER_MODELS}/{cluster}.safetensors"
        )
        if cluster is not None and not path.exists():
            raise InputError(
                f"{self.path} has no model for cluster {cluster!r}. Only the clustering similar makes any."
            )
        return _tensors(path)

    def _model_of(self, client: int) -> dict[str, Tensor]:
        if self.summary["mode"] == Mode.SITE:
            if client != self.setup["client"]:
                raise InputError(
                    f"client: found {client!r}, but {self.path} has only client {self.setup['client']}'s model."
                )
            return self.state_dict()
        count = self.experiment["data"]["clients"]
        if not (isinstance(client, numbers.Integral) and 0 <= client < count):
            raise InputError(f"client: found {client!r}, but the clients of {self.path} run from 0 to {count - 1}.")
        if self.setup.get("personal") and self.summary["mode"] == Mode.DEPLOYMENT:
            if (launched := self.path / run_format.CLIENTS / str(client) / OWN_MODEL).is_dir():
                return load_run(launched).state_dict()
            raise InputError(
                f"client {client}'s own model stays at its site. There, name the folder {OWN_MODEL} within its state "
                f"folder as the run: by default runs/clients/{client}/{OWN_MODEL}."
            )
        clusters = (self.clusters() or {}).get("clusters", ())
        shared = self.state_dict(
            next((c["cluster"] for c in clusters if "model" in c and client in c["members"]), None)
        )
        if not self.setup.get("personal"):
            return shared
        if self.summary["status"] == Status.DIVERGED:
            raise InputError(f"{self.path} diverged, so it has no clients' own models.")
        if (path := self.path / run_format.own_model_of(client)).exists():
            return shared | _tensors(path)
        means = _tensors(self.path / run_format.MEAN_LAYERS)
        if self.setup["fitted"]:
            log.warning(
                "Client %d kept nothing from the rounds and was not scored, so it gets the global model%s. To fit one "
                "to its samples, resume the run with --set evaluate.clients=%d.",
                client,
                " with the mean of the others' local layers" if means else "",
                count,
            )
        return shared | means


def _tensors(path: Path) -> dict[str, Tensor]:
    import safetensors.torch

    try:
        # The library's order differs from call to call.
        return dict(sorted(safetensors.torch.load(path.read_bytes()).items()))
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path}: {error}. Resuming the run writes it again.") from error


def _rows(path: Path, columns: Iterable[str], noun: str, optional: Collection[str] = ()) -> Iterator[dict[str, Any]]:
    """A column that is `optional` is None where the file lacks it."""
    try:
        with path.open(encoding="utf-8", newline="") as file:
            rows = csv.reader(line for line in file if line.endswith(("\n", "\r")))
            if not (header := next(rows, None)):
                return
            places = dict.fromkeys(optional, len(header)) | {key: place for place, key in enumerate(header)}
            readers = [(key, places[key], _CELL_READERS.get(key, float)) for key in columns]
            for row in filter(None, rows):
                if len(row) != len(header):
                    raise ValueError("it has another number of cells than the header")
                row.append("")
                yield {key: read(row[place]) if row[place] else None for key, place, read in readers}
    except OSError as error:
        raise unreadable(path, error) from error
    except (ValueError, KeyError, csv.Error) as error:
        raise InputError(f"{path}, line {rows.line_num}: this is not {noun} ({error}).") from error


def _parsed(path: Path, parse: Callable[[str], Any]) -> dict[str, Any]:
    try:
        content = parse(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise unreadable(path, error) from error
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged: it holds no table.")
    return content


def read_versioned(path: Path, keys: Iterable[str], known: int = run_format.RUN_FORMAT) -> dict[str, Any]:
    content = _parsed(path, json.loads)
    run_format.check_format(content.get("format"), path, known)
    if missing := [key for key in keys if key not in content]:
        raise InputError(f"{path} is damaged: it has no {missing[0]!r}.")
    return content


def read_setup(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / run_format.SETUP, _SETUP_KEYS)


def read_summary(folder: Path) -> dict[str, Any]:
    keys = [key for key in Tally().summary(Status.FINISHED, "", "", None) if key not in ("target_metric", "target")]
    return read_versioned(folder / run_format.SUMMARY, keys)


def load_run(path: PathLike) -> Run:
    """Open a run folder. For a run that has not ended, the summary covers the rounds so far."""
    folder = user_path(path)
    if (folder / run_format.SUITE).is_file():
        raise InputError(f"{folder} holds a suite, which fedplat.load_suite opens. Its runs.csv lists its run folders.")
    for name in (run_format.SETUP, run_format.ROUNDS):
        if not (folder / name).is_file():
            problem = f"it has no {name}" if folder.is_dir() else "there is no such folder"
            raise InputError(f"{folder} is not a run folder: {problem}. Name a folder that fedplat wrote.")
    setup = read_setup(folder)
    experiment = _parsed(folder / run_format.EXPERIMENT, tomllib.loads)
    rounds = list(run_format.read_rounds(folder / run_format.ROUNDS))
    if (folder / run_format.SUMMARY).exists():
        summary = read_summary(folder)
        if summary["rounds"] != len(rounds):
            raise InputError(
                f"{folder / run_format.ROUNDS} has {len(rounds)} rounds, but the run had {summary['rounds']}."
            )
    else:
        tally = Tally(Goal.of(experiment.get("evaluate", {})) if setup["mode"] != Mode.DRY_RUN else Goal())
        for record in rounds:
            tally.add(record)
        estimated = setup.get("up_bytes_estimated", False)
        summary = tally.summary(Status.UNFINISHED, setup["mode"], setup["engine"], setup["fallback"], estimated)
    return Run(folder, summary, experiment, setup, [record.as_dict() for record in rounds])


def as_run(run: Run | PathLike) -> Run:
    return run if isinstance(run, Run) else load_run(run)


def column(run: Run, key: str) -> list[Any]:
    """One field of each round's record."""
    return [line[key] for line in run.rounds]
