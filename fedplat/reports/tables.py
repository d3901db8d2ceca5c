"""Tables of results as text, for the terminal and the report alike."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedplat.core import units
from fedplat.core.records import Mode
from fedplat.reports.run import Run


@dataclass(frozen=True)
class TextTable:
    """The first column names each row."""

    columns: list[str]
    rows: list[list[str]]
    note: str = ""

    @classmethod
    def of(cls, rows: list[dict[str, str]], note: str = "") -> TextTable:
        """Leaves out a column that is blank in every row."""
        columns = [column for column in rows[0] if any(row[column] for row in rows)]
        return cls(columns, [[row[column] for column in columns] for row in rows], note)


def is_real(summary: Mapping[str, Any]) -> bool:
    """Whether the run's clock was measured, and not simulated."""
    return bool(summary["mode"] == Mode.DEPLOYMENT)


def time_to_target(summary: Mapping[str, Any]) -> str:
    if summary["target_accuracy"] is None:
        return ""
    if summary["time_to_target_s"] is None:
        return f"{summary['target_accuracy'] * 100:.4g}% not reached"
    reached = f"{summary['target_accuracy'] * 100:.4g}% at {units.duration(summary['time_to_target_s'])}"
    return f"{reached}, round {summary['rounds_to_target']}"


def overview(runs: Mapping[str, Run]) -> TextTable:
    return TextTable.of(
        [
            {
                "run": name,
                "status": run.summary["status"],
                "rounds": f"{run.summary['rounds']:,}",
                "accuracy": units.percent(run.summary["accuracy"]),
                "target": time_to_target(run.summary),
                "clock": units.duration(run.summary["clock_s"]) + (" (real)" if is_real(run.summary) else ""),
                "idle": units.percent(run.summary["idle_share"]),
                "upload": units.size(run.summary["up_bytes"]),
                "download": units.size(run.summary["down_bytes"]),
                "updates used": f"{run.summary['aggregated']:,} of {run.summary['selected']:,}",
                "engine": run.summary["engine"],
                "wall time": units.duration(run.summary["wall_s"]),
            }
            for name, run in runs.items()
        ]
    )
