"""Tables of results as text, for the terminal and the report alike."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fedplat.core import units
from fedplat.core.run_format import Mode
from fedplat.reports.run import Run

_NOT_ENCODED = (Mode.FLOWER_APP, Mode.DRY_RUN)


@dataclass(frozen=True)
class TextTable:
    columns: list[str]
    rows: list[list[str]]
    note: str = ""
    #: How many of the first columns are words that name the row.
    names: int = 1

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
    if summary["rounds_to_target"] is None:
        return f"{summary['target_accuracy'] * 100:.4g}% not reached"
    reached = f"{summary['target_accuracy'] * 100:.4g}%"
    if summary["time_to_target_s"] is not None:
        reached += f" at {units.duration(summary['time_to_target_s'])}"
    return f"{reached}, round {summary['rounds_to_target']}"


def metrics_text(metrics: Mapping[str, float | None]) -> str:
    return ", ".join(f"{name} {units.MISSING if value is None else f'{value:.4g}'}" for name, value in metrics.items())


def uploaded(summary: Mapping[str, Any]) -> str:
    return units.size(summary["up_bytes"]) + (" (estimated)" if summary["up_bytes_estimated"] else "")


def _updates_used(summary: Mapping[str, Any]) -> str:
    return units.MISSING if summary["selected"] is None else f"{summary['aggregated']:,} of {summary['selected']:,}"


def overview(runs: Mapping[str, Run]) -> TextTable:
    return TextTable.of(
        [
            {
                "run": name,
                "status": run.summary["status"],
                "rounds": f"{run.summary['rounds']:,}",
                "accuracy": units.percent(run.summary["accuracy"]),
                "metrics": metrics_text(run.summary["metrics"]),
                "epsilon": "" if run.summary["epsilon"] is None else f"{run.summary['epsilon']:.3g}",
                "target": time_to_target(run.summary),
                "clock": units.duration(run.summary["clock_s"]) + (" (real)" if is_real(run.summary) else ""),
                "idle": units.percent(run.summary["idle_share"]),
                "upload": uploaded(run.summary),
                "download": units.size(run.summary["down_bytes"]),
                "updates used": _updates_used(run.summary),
                "engine": "none: a dry run" if run.summary["mode"] == Mode.DRY_RUN else run.summary["engine"],
                "wall time": units.duration(run.summary["wall_s"]),
            }
            for name, run in runs.items()
        ]
    )


def with_records(runs: Mapping[str, Run]) -> dict[str, Run]:
    """Without the private runs that keep no counts, bytes or times."""
    return {name: run for name, run in runs.items() if run.summary["selected"] is not None}


def compression(runs: Mapping[str, Run]) -> TextTable | None:
    """None unless some run has a codec, a compressed downlink or a transform."""
    rows = [
        _compression_row(name, run)
        for name, run in with_records(runs).items()
        if run.summary["mode"] not in _NOT_ENCODED
    ]
    if all((row["codec"], row["downlink"], row["transform"]) == ("dense", "dense", "") for row in rows):
        return None
    return TextTable.of(
        rows,
        "Sizes and selection times are means over tasks, and the rest means over rounds. The union counts the entries "
        "that any client sent, against the k that each aims at.",
    )


def _compression_row(name: str, run: Run) -> dict[str, str]:
    def mean(key: str, form: Callable[[float], str]) -> str:
        values = [line[key] for line in run.rounds if line[key] is not None]
        return form(statistics.fmean(values)) if values else ""

    summary, strategy = run.summary, run.experiment["strategy"]
    answered, again = (
        summary["selected"] - summary["late"] - summary["dropped"],
        sum(r["asked_again"] for r in run.rounds),
    )
    return {
        "run": name,
        "codec": strategy["codec"]["kind"],
        "downlink": strategy["downlink"]["kind"],
        "transform": strategy["transform"]["kind"] if run.setup["factorised"] else "",
        "an upload": units.size(summary["up_bytes"] / answered) if answered else units.MISSING,
        "a download": units.size(summary["down_bytes"] / summary["selected"]) if summary["selected"] else units.MISSING,
        "density": mean("density", lambda density: f"{100 * density:.3g}%"),
        "union / k": mean("union", "{:.2f}".format),
        "residual norm": mean("residual_norm", "{:.3g}".format),
        "selection": mean("select_wall_s", lambda seconds: f"{1e3 * seconds:.2g} ms"),
        "asked again": f"{again:,}" if again else "",
    }
