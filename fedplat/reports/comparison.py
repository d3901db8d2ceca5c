"""One table from a suite's runs: each variant at its best tuned values, averaged over seeds."""

from __future__ import annotations

import csv
import io
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedplat.core import records, units
from fedplat.core.files import as_cell, write_atomically
from fedplat.core.records import Status
from fedplat.reports.run import Run
from fedplat.reports.tables import TextTable

_TO_TARGET = ("time_to_target_s", "rounds_to_target", "up_bytes_to_target")
_ALWAYS = ("accuracy", "idle_share", "clock_s")


@dataclass(frozen=True)
class Trial:
    variant: str
    tuned: str
    seed: int
    run: Run

    @property
    def diverged(self) -> bool:
        return bool(self.run.summary["status"] == Status.DIVERGED)


@dataclass(frozen=True)
class Comparison:
    """A suite's folder, and the rows of its table.csv: one for each variant."""

    path: Path
    rows: list[dict[str, Any]]


def _row(trials: Sequence[Trial]) -> dict[str, Any]:
    """Means over seeds. A mean exists only if every seed has the value, so a miss is never averaged away."""
    row: dict[str, Any] = {
        "variant": trials[0].variant,
        "tuned": trials[0].tuned,
        "seeds": len(trials),
        "target_accuracy": trials[0].run.summary["target_accuracy"],
        "reached": sum(trial.run.summary["rounds_to_target"] is not None for trial in trials),
        "diverged": sum(trial.diverged for trial in trials),
    }
    for key in (*_TO_TARGET, *_ALWAYS):
        values = [None if trial.diverged and key in _ALWAYS else trial.run.summary[key] for trial in trials]
        row[key] = None if None in values else statistics.fmean(v for v in values if v is not None)
    times = [trial.run.summary["time_to_target_s"] for trial in trials]
    return row | {"time_to_target_sd_s": statistics.stdev(times) if len(times) > 1 and None not in times else None}


def _rank(row: dict[str, Any], best_by: str) -> tuple[float, ...]:
    """Lower is better. Values that missed the target rank by how often they reached it, then by accuracy."""
    accuracy = row["accuracy"] or 0.0
    if best_by == "accuracy":
        return row["diverged"], -accuracy
    return -row["reached"], row["diverged"], row[best_by] or 0.0, -accuracy


def compare(trials: Sequence[Trial], best_by: str, baseline: str, folder: Path, description: str) -> Comparison:
    """Write table.csv, runs.csv and the report into `folder`."""
    from fedplat.reports.page import write_report

    groups: dict[str, dict[str, list[Trial]]] = {}
    for trial in trials:
        groups.setdefault(trial.variant, {}).setdefault(trial.tuned, []).append(trial)
    best = {name: min(tuned.values(), key=lambda group: _rank(_row(group), best_by)) for name, tuned in groups.items()}
    rows = [_row(group) for group in best.values()]
    base = _row(best[baseline])
    for row in rows:
        comparable = (
            base["time_to_target_s"] and row["time_to_target_s"] and row["target_accuracy"] == base["target_accuracy"]
        )
        row["speedup"] = base["time_to_target_s"] / row["time_to_target_s"] if comparable else None
    _write_csv(folder / "table.csv", rows)
    _write_csv(
        folder / "runs.csv",
        [
            {
                "variant": t.variant,
                "tuned": t.tuned,
                "seed": t.seed,
                "folder": t.run.path.relative_to(folder).as_posix(),
            }
            | t.run.summary
            for t in trials
        ],
    )
    comparison = Comparison(folder, rows)
    introduction = f"{description} The figures show each variant with seed {trials[0].seed}.".strip()
    write_report(
        {name: group[0].run for name, group in best.items()}, folder / records.REPORT, as_text(comparison), introduction
    )
    return comparison


def _write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows({key: as_cell(v) if isinstance(v, str) else v for key, v in row.items()} for row in rows)
    write_atomically(path, text.getvalue())


def as_text(comparison: Comparison) -> TextTable:
    rows, seeds = comparison.rows, comparison.rows[0]["seeds"]
    targets = {row["target_accuracy"] for row in rows}
    goal = f"{rows[0]['target_accuracy'] * 100:.4g}%" if len(targets) == 1 and None not in targets else "target"

    def cells(row: dict[str, Any]) -> dict[str, str]:
        reached = row["time_to_target_s"] is not None
        time = units.duration(row["time_to_target_s"]) if reached else f"reached in {row['reached']} of {seeds}"
        if row["time_to_target_sd_s"] is not None:
            time = f"{time} ± {units.duration(row['time_to_target_sd_s'])}"
        return {
            "variant": row["variant"],
            "best of": row["tuned"],
            "target": units.percent(row["target_accuracy"]) if len(targets) > 1 else "",
            f"time to {goal}": time if row["target_accuracy"] else "",
            "sooner": f"{row['speedup']:.2f}x" if row["speedup"] else "",
            "rounds": f"{row['rounds_to_target']:.0f}" if reached else "",
            "upload": units.size(row["up_bytes_to_target"]) if reached else "",
            "clock": "" if row["target_accuracy"] else units.duration(row["clock_s"]),
            "idle": units.percent(row["idle_share"]),
            "accuracy": f"{row['diverged']} diverged" if row["diverged"] else units.percent(row["accuracy"]),
        }

    note = "Times are on the simulated clock. " + (
        f"Means of {seeds} seeds; ± is a standard deviation." if seeds > 1 else "One seed."
    )
    return TextTable.of([cells(row) for row in rows], note)
