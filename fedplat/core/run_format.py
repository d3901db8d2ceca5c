"""The records in a run folder, which the server writes and reports read."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from enum import StrEnum
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fedplat.core.errors import InputError, UnknownFormat

#: The version of the run folder: every file named below.
RUN_FORMAT = 1

EXPERIMENT = "experiment.toml"
SETUP = "setup.json"
ROUNDS = "rounds.jsonl"
TASKS = "tasks.csv"
SUMMARY = "summary.json"
MODEL = "model.safetensors"
PREPROCESSING = "preprocessing.json"
CHECKPOINT = "checkpoint.safetensors"
REPORT = "report.html"
#: Present while a server runs.
STATUS = "status.json"
#: The logs and state of launched clients.
CLIENTS = "clients"
#: Simulated clients' state.
FEEDBACK = "feedback"
#: Each client's latest score on its held-out samples.
SCORES = "clients.csv"
#: The final model's accuracy on each class of the test set.
CLASS_SCORES = "classes.csv"
#: Every client's samples, whether or not it had a task, and some clients' labels.
POPULATION = "population.safetensors"
#: The clusters' members, and the folder of their models.
CLUSTERS, CLUSTER_MODELS = "clusters.json", "clusters"
#: The folder of simulated clients' own models.
OWN_MODELS = "personal"
#: The local layers for any client that has no file there.
MEAN_LAYERS = f"{OWN_MODELS}/mean.safetensors"
#: What a hub's job found of the sites' tables.
STATISTICS = "statistics.json"
TENSORBOARD = "tensorboard"
#: What marks a suite's folder, its version, and the folder of its runs.
SUITE, SUITE_FORMAT, SUITE_RUNS = "suite.json", 1, "runs"


def own_model_of(client: int) -> str:
    """Its place in a run folder. A folder within has at most a thousand."""
    return f"{OWN_MODELS}/{client // 1000}/{client}.safetensors"


class Mode(StrEnum):
    """Where a run's clients are."""

    SIMULATION = "simulation"
    DEPLOYMENT = "deployment"
    #: A user's own Flower app, on the simulated fleet.
    FLOWER_APP = "flower-app"
    #: The simulator's clock, with no training.
    DRY_RUN = "dry-run"
    #: Not a run, but one real client's own model, which its site keeps in the same form.
    SITE = "site"
    #: A hub's jobs that train nothing: the sites' scores of a finished model, or the statistics of their tables.
    EVALUATION = "evaluation"
    STATISTICS = "statistics"


class Outcome(StrEnum):
    """How a task ended."""

    AGGREGATED = "aggregated"
    UNUSED = "unused"
    REFUSED = "refused"
    LATE = "late"
    DROPPED = "dropped"


class Status(StrEnum):
    """Why a run is not going on."""

    FINISHED = "finished"
    TARGET = "target"
    PLATEAU = "plateau"
    STOPPED = "stopped"
    DIVERGED = "diverged"
    UNFINISHED = "unfinished"


#: What a private run may publish of a round. The rest shows how many clients took part, and has no noise.
PUBLIC = ("round", "lr", "accuracy", "loss", "metrics", "epsilon", "clip")
_NOT_PUBLIC_IN_SUMMARY = (
    *("clock_s", "wall_s", "up_bytes", "down_bytes", "idle_share", "wasted_share", "selected", "aggregated", "late"),
    *("dropped", "refused", "time_to_target_s", "up_bytes_to_target", "down_bytes_to_target"),
)


@dataclass(slots=True, kw_only=True)
class RoundRecord:
    """A line of rounds.jsonl. Times and bytes are cumulative."""

    round: int
    clock_s: float
    wall_s: float
    up_bytes: int
    down_bytes: int
    selected: int
    aggregated: int
    late: int
    dropped: int
    refused: int
    idle_share: float
    lr: float | None
    train_loss: float | None
    accuracy: float | None = None
    loss: float | None = None
    density: float | None = None
    union: float | None = None
    residual_norm: float | None = None
    select_wall_s: float | None = None
    asked_again: int = 0
    staleness: float | None = None
    clusters: int | None = None
    drifted: int = 0
    moved: int = 0
    root_up_bytes: int | None = None
    root_down_bytes: int | None = None
    client_accuracy: float | None = None
    worst_tenth: float | None = None
    client_spread: float | None = None
    busy_s: float = 0.0
    wasted_s: float = 0.0
    epsilon: float | None = None
    #: Only the lines of a private run have it.
    clip: float | None = None
    metrics: dict[str, float | None] | None = None
    #: Under secure aggregation: the bits of each value that was sent, and the share of the round's sums that were void.
    bits: float | None = None
    void: float | None = None
    #: Whether all but the `PUBLIC` values are left out. They are then 0 here, and null in the file.
    is_withheld: bool = False

    @property
    def is_evaluated(self) -> bool:
        return self.accuracy is not None or self.loss is not None

    @classmethod
    def withheld(cls, line: Mapping[str, Any]) -> RoundRecord:
        """The record with only the public values of `line`."""
        counts = ("up_bytes", "down_bytes", "selected", "aggregated", "late", "dropped", "refused")
        blank = dict.fromkeys(counts, 0) | dict.fromkeys(("clock_s", "wall_s", "idle_share"), 0.0)
        public = {key: line.get(key) for key in PUBLIC}
        return _ROUND.validate_python(blank | public | {"train_loss": None, "is_withheld": True})

    def as_dict(self) -> dict[str, Any]:
        """The line's values. JSON has no word for a diverged loss, so that is None."""
        values = [(name, None if self.is_withheld and name not in PUBLIC else getattr(self, name)) for name in _KEYS]
        return {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in values
            if value is not None or name not in ("clip", "bits", "void")
        }


@dataclass(slots=True, kw_only=True)
class TaskRecord:
    """A row of tasks.csv. For a task with no reply, the batch size, steps and epochs are the planned ones."""

    round: int
    client: int
    device: str
    outcome: Outcome
    samples: int
    batch_size: int
    steps: int
    epochs: float
    lr: float | None
    budget_s: float | None
    busy_s: float
    download_s: float | None = None
    probe_s: float | None = None
    compute_s: float | None = None
    upload_s: float | None = None
    second_s: float | None = None
    down_bytes: int = 0
    up_bytes: int = 0
    budget_bytes: int | None = None
    staleness: int | None = None
    cluster: int | None = None
    inner: int = 0
    start_s: float = 0.0
    loss: float | None = None
    cause: str = ""
    width: float = 1.0
    down_bits: int | None = None
    #: The update's share of the weights in the aggregator's sum, and the Euclidean norm of its delta.
    weight: float | None = None
    norm: float | None = None


CLIENT_SCORES = ("client_accuracy", "worst_tenth", "client_spread")
SCORE_COLUMNS = ("client", "device", "cluster", "samples", "accuracy", "loss")
CLASS_COLUMNS = ("class", "samples", "accuracy")
_ROUND, _LINE = TypeAdapter(RoundRecord), TypeAdapter(dict[str, Any])
_KEYS = tuple(field.name for field in fields(RoundRecord) if field.name != "is_withheld")
TASK_COLUMNS = tuple(field.name for field in fields(TaskRecord))
#: Those that a tasks.csv from an earlier release may lack.
ADDED_TASK_COLUMNS = TASK_COLUMNS[TASK_COLUMNS.index("cause") + 1 :]


def mean_of(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def check_format(found: object, path: Path, known: int = RUN_FORMAT) -> None:
    if not isinstance(found, int):
        raise InputError(f"{path} is damaged: it states no format.")
    if found != known:
        raise UnknownFormat(f"{path} has format {found!r}, and this release reads format {known}. Upgrade fedplat.")


def read_rounds(path: Path) -> Iterator[RoundRecord]:
    """The whole lines of a rounds.jsonl. A last line that a crash cut short is left out."""
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if line.endswith(b"\n"):
                try:
                    if b'"selected": null' in line:
                        yield RoundRecord.withheld(_LINE.validate_json(line))
                    else:
                        yield _ROUND.validate_json(line, strict=True)
                except ValidationError as error:
                    first = error.errors()[0]
                    cause = ": ".join([*map(str, first["loc"]), first["msg"].lower()])
                    raise InputError(f"{path}, line {number}: this is not a round's record ({cause}).") from error


@dataclass(frozen=True)
class Goal:
    """What a target and a plateau are about."""

    #: "accuracy", "loss", or a key of a record's metrics.
    metric: str = "accuracy"
    target: float | None = None
    is_lower_better: bool = False

    @classmethod
    def of(cls, table: Mapping[str, Any]) -> Goal:
        """From the settings of [evaluate], as they are stored."""
        metric, is_lower = table.get("metric", "accuracy"), table.get("lower_is_better")
        target = next((own for key in ("target", "target_accuracy") if isinstance(own := table.get(key), float)), None)
        return cls(metric, target, is_lower if isinstance(is_lower, bool) else metric in ("loss", "rmse", "mae"))

    def merit(self, record: RoundRecord) -> float | None:
        """The metric's value, with the sign that makes more of it better."""
        value = ({"accuracy": record.accuracy, "loss": record.loss} | (record.metrics or {})).get(self.metric)
        return -value if value is not None and self.is_lower_better else value

    def is_reached(self, record: RoundRecord) -> bool:
        if self.target is None or (merit := self.merit(record)) is None:
            return False
        return merit >= (-self.target if self.is_lower_better else self.target)


@dataclass
class Tally:
    """The summary of a run, folded from its rounds."""

    goal: Goal = Goal()
    last: RoundRecord | None = None
    last_evaluated: RoundRecord | None = None
    at_target: RoundRecord | None = None
    best_accuracy: float | None = None
    idle_sum: float = 0.0
    selected: int = 0
    aggregated: int = 0
    late: int = 0
    dropped: int = 0
    refused: int = 0
    is_withheld: bool = False

    def add(self, record: RoundRecord) -> None:
        self.last = record
        self.is_withheld |= record.is_withheld
        self.idle_sum += record.idle_share
        self.selected += record.selected
        self.aggregated += record.aggregated
        self.late += record.late
        self.dropped += record.dropped
        self.refused += record.refused
        if record.is_evaluated:
            self.last_evaluated = record
        if record.accuracy is not None:
            self.best_accuracy = max(record.accuracy, self.best_accuracy or 0.0)
        if self.at_target is None and self.goal.is_reached(record):
            self.at_target = record

    def summary(
        self, status: Status, mode: str, engine: str, fallback: str | None, estimated: bool = False
    ) -> dict[str, Any]:
        last, evaluated, reached = self.last, self.last_evaluated, self.at_target
        return {
            "format": RUN_FORMAT,
            "status": status.value,
            "mode": str(mode),
            "engine": engine,
            "fallback": fallback,
            "rounds": last.round if last else 0,
            "accuracy": evaluated.accuracy if evaluated else None,
            "best_accuracy": self.best_accuracy,
            "loss": evaluated.as_dict()["loss"] if evaluated else None,
            **{key: getattr(evaluated, key, None) for key in CLIENT_SCORES},
            "metrics": evaluated.metrics or {} if evaluated else {},
            "epsilon": last.as_dict()["epsilon"] if last else None,
            "clock_s": last.clock_s if last else 0.0,
            "wall_s": last.wall_s if last else 0.0,
            "up_bytes": last.up_bytes if last else 0,
            "down_bytes": last.down_bytes if last else 0,
            "up_bytes_estimated": estimated,
            "idle_share": self.idle_sum / last.round if last else 0.0,
            "wasted_share": last.wasted_s / last.busy_s if last and last.busy_s else 0.0,
            "selected": self.selected,
            "aggregated": self.aggregated,
            "late": self.late,
            "dropped": self.dropped,
            "refused": self.refused,
            "target_metric": self.goal.metric,
            "target": self.goal.target,
            "target_accuracy": self.goal.target if self.goal.metric == "accuracy" else None,
            "rounds_to_target": reached.round if reached else None,
            "time_to_target_s": reached.clock_s if reached else None,
            "up_bytes_to_target": reached.up_bytes if reached else None,
            "down_bytes_to_target": reached.down_bytes if reached else None,
        } | dict.fromkeys(_NOT_PUBLIC_IN_SUMMARY if self.is_withheld else ())
