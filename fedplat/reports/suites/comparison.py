"""Each variant's result in each cell, over seeds and against the baseline."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fedplat.core.errors import InputError
from fedplat.core.files import PathLike, user_path
from fedplat.core.run_format import RoundRecord, Status, Tally
from fedplat.reports.personal import against_alone
from fedplat.reports.suites.estimates import MEASURES, Estimate, Measure, estimate, paired
from fedplat.reports.suites.manifest import FAILED, Cell, Manifest, Trial
from fedplat.reports.tables import target_of

if TYPE_CHECKING:
    import pandas as pd

HETEROGENEITY = ("label_distance", "size_spread", "speed_spread", "link_spread")
_SUMMARY_KEYS = tuple(key for key in Tally().summary(Status.FINISHED, "", "", None) if key not in ("format", "metrics"))
_OWN_COLUMNS = {
    *("variant", "tuned", "seed", "seeds", "purpose", "folder", "error", "reached", "diverged", "failed", "verdict"),
    *(
        "speedup",
        "speedup_low",
        "speedup_high",
        "better_than_alone",
        *HETEROGENEITY,
        *_SUMMARY_KEYS,
        *RoundRecord.__dataclass_fields__,
    ),
    *(key + end for key in MEASURES for end in ("_ci", "_diff", "_diff_ci")),
}


def rank(trials: Sequence[Trial], best_by: str) -> tuple[float, ...]:
    """Lower is better. Runs that missed rank by how often they did, then by their accuracy."""
    measure, accuracies = MEASURES[best_by], [trial.summary.get("best_accuracy") or 0.0 for trial in trials]
    values = Result(list(trials)).values(measure)
    mean = None if (found := estimate(values)) is None else -measure.sign * found.mean
    return values.count(None), sum(not trial.succeeded for trial in trials), mean or 0.0, -statistics.fmean(accuracies)


@dataclass(frozen=True)
class Result:
    """One variant's runs in one cell, in the order of the seeds."""

    trials: list[Trial]

    @property
    def variant(self) -> str:
        return self.trials[0].variant

    @property
    def target(self) -> tuple[str, float] | None:
        return next((target_of(trial.summary) for trial in self.trials if not trial.error), None)

    def count(self, status: str) -> int:
        return sum(trial.summary["status"] == status for trial in self.trials)

    @property
    def reached(self) -> int:
        return sum(trial.summary.get("rounds_to_target") is not None for trial in self.trials)

    def values(self, measure: Measure) -> list[float | None]:
        """A run that diverged keeps only what it had reached before."""
        return [t.summary.get(measure.key) if t.succeeded or measure.is_to_target else None for t in self.trials]

    def mean(self, measure: Measure) -> Estimate | None:
        return estimate(self.values(measure))

    def difference(self, other: Result, measure: Measure, *, ratio: bool = False) -> Estimate | None:
        if measure.is_to_target and self.target != other.target:
            return None
        return paired(self.values(measure), other.values(measure), ratio=ratio)

    def gain(self, other: Result, measure: Measure) -> Estimate | None:
        """How much better it is than `other`: for a cost as the logarithm of a factor, else as a difference."""
        better, worse = (self, other) if measure.sign > 0 else (other, self)
        return better.difference(worse, measure, ratio=measure.is_cost)

    def better_than_alone(self, cell: Iterable[Result]) -> float | None:
        """The share of clients that do, over the seeds. None unless a variant in `cell` has them train alone."""
        alone = [trial.run() for result in cell for trial in result.trials if trial.succeeded and trial.is_alone]
        if not alone or not all(trial.succeeded for trial in self.trials):
            return None
        found = [against_alone(trial.run(), alone) for trial in self.trials]
        mean = estimate([None if one is None else one.better / len(one.pairs) for one in found])
        return None if mean is None else mean.mean

    def verdict(self, other: Result, measure: Measure) -> str:
        """Better or worse if the paired interval leaves out zero; empty if the two cannot be compared."""
        if (gain := self.gain(other, measure)) is None:
            return ""
        return ("better" if gain.mean > 0 else "worse") if gain.is_clear else "unclear"


@dataclass(frozen=True)
class Comparison:
    """A suite's results."""

    path: Path
    _manifest: Manifest = field(repr=False)
    _cells: dict[Cell, dict[str, Result]] = field(repr=False)

    @classmethod
    def of(cls, manifest: Manifest) -> Comparison:
        cells: dict[Cell, dict[str, Result]] = {}
        for trial in manifest.trials:
            if not trial.is_tuning:
                cells.setdefault(trial.cell, {}).setdefault(trial.variant, Result([])).trials.append(trial)
        return cls(manifest.path, manifest, cells)

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """The rows of table.csv: one for each variant in each cell."""
        return [self._row(result, results) for results in self._cells.values() for result in results.values()]

    @cached_property
    def runs(self) -> list[dict[str, Any]]:
        """The rows of runs.csv: one for each run, those for tuning too."""
        return [
            self._names(trial)
            | {"seed": trial.seed, "purpose": "tuning" if trial.is_tuning else "reported"}
            | {key: trial.summary.get(key) for key in _SUMMARY_KEYS}
            | {f"metrics.{name}": trial.summary.get("metrics", {}).get(name) for name in self._metrics}
            | {key: trial.heterogeneity.get(key) for key in HETEROGENEITY}
            | {"error": trial.error, "folder": trial.folder.relative_to(self.path).as_posix()}
            for trial in self._manifest.trials
        ]

    def frame(self, of: Literal["runs", "table", "rounds", "tuning"] = "runs") -> pd.DataFrame:
        """A pandas frame, with a row for each reported run, row of the table, reported round, or run for tuning."""
        import pandas as pd

        if of == "table":
            return pd.DataFrame(self.rows)
        if of == "rounds":
            reported = (trial for trial in self._manifest.trials if not (trial.is_tuning or trial.error))
            return pd.DataFrame(
                self._names(t) | {"seed": t.seed} | _flat(line) for t in reported for line in t.run().rounds
            )
        if of not in ("runs", "tuning"):
            raise InputError(f"frame: found {of!r}, but it should be runs, table, rounds or tuning.")
        wanted = [run for run in self.runs if (run["purpose"] == "tuning") == (of == "tuning")]
        return pd.DataFrame(wanted, columns=list(self.runs[0])).drop(columns="purpose")

    @cached_property
    def _metrics(self) -> list[str]:
        return list({name: None for trial in self._manifest.trials for name in trial.summary.get("metrics", ())})

    def _names(self, trial: Trial) -> dict[str, Any]:
        axes = (f"axes.{axis}" if axis in _OWN_COLUMNS else axis for axis in self._manifest.axes)
        return dict(zip(axes, trial.cell, strict=True)) | {"variant": trial.variant, "tuned": trial.tuned}

    def _row(self, result: Result, cell: dict[str, Result]) -> dict[str, Any]:
        main, baseline = MEASURES[self._manifest.best_by], cell[self._manifest.baseline]
        row = self._names(result.trials[0]) | {
            "seeds": len(result.trials),
            "target_accuracy": result.target[1] if result.target and result.target[0] == "accuracy" else None,
            "target_metric": result.target and result.target[0],
            "target": result.target and result.target[1],
            "reached": result.reached,
            "diverged": result.count(Status.DIVERGED),
            "failed": result.count(FAILED),
            "verdict": "baseline" if result is baseline else result.verdict(baseline, main),
        }
        gain = result.gain(baseline, main) if main.is_cost else None
        speedup, low, high = [math.exp(min(bound, 700)) for bound in gain.bounds()] if gain else [None] * 3
        if gain and gain.margin is None:
            low = high = None
        row |= {"speedup": speedup, "speedup_low": low, "speedup_high": high}
        for key, measure in MEASURES.items():
            row[key], row[f"{key}_ci"] = result.mean(measure) or (None, None)
            row[f"{key}_diff"], row[f"{key}_diff_ci"] = result.difference(baseline, measure) or (None, None)
        for name in self._metrics:
            values = [trial.summary["metrics"].get(name) if trial.succeeded else None for trial in result.trials]
            row[f"metrics.{name}"], row[f"metrics.{name}_ci"] = estimate(values) or (None, None)
        row["better_than_alone"] = result.better_than_alone(cell.values())
        row["epsilon"] = max(trial.summary.get("epsilon") or 0 for trial in result.trials) or None
        row["up_bytes_estimated"] = any(trial.summary.get("up_bytes_estimated") for trial in result.trials)
        return row | heterogeneity(result.trials)


def _flat(line: dict[str, Any]) -> dict[str, Any]:
    metrics = {f"metrics.{name}": value for name, value in (line["metrics"] or {}).items()}
    return {key: value for key, value in line.items() if key != "metrics"} | metrics


def heterogeneity(trials: Sequence[Trial]) -> dict[str, float | None]:
    measured = {key: [v for t in trials if (v := t.heterogeneity.get(key)) is not None] for key in HETEROGENEITY}
    return {key: statistics.fmean(values) if values else None for key, values in measured.items()}


def load_suite(path: PathLike) -> Comparison:
    """Open the folder of a suite that has finished."""
    return Comparison.of(Manifest.load(user_path(path)))
