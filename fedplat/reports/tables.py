"""Tables of results as text, for the terminal and the report alike."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedplat.core import units
from fedplat.core.run_format import Mode
from fedplat.reports.run import Run, column

_NOT_ENCODED = (Mode.FLOWER_APP, Mode.DRY_RUN)
_MOST_OF_A_KIND, _MOST_GROUPS = 24, 40


@dataclass(frozen=True)
class TextTable:
    columns: list[str]
    rows: list[list[str]]
    note: str = ""
    #: How many of the first columns are words that name the row.
    names: int = 1

    @classmethod
    def of(cls, rows: Sequence[Mapping[Any, str]], note: str = "", names: int = 1) -> TextTable:
        """Leaves out a column that is blank in every row. Where titles may repeat, a key is a pair that ends in one."""
        kept = [key for key in rows[0] if any(row[key] for row in rows)]
        columns = [key[1] if isinstance(key, tuple) else key for key in kept]
        kept_names = sum(key in kept for key in list(rows[0])[:names])
        return cls(columns, [[row[key] for key in kept] for row in rows], note, kept_names)


def shown(value: Any, form: str | Callable[[Any], str]) -> str:
    """A cell in this format, which is blank where there is no value."""
    if value is None:
        return ""
    return form(value) if callable(form) else format(value, form)


def is_real(summary: Mapping[str, Any]) -> bool:
    """Whether the run's clock was measured, and not simulated."""
    return bool(summary["mode"] == Mode.DEPLOYMENT)


def target_of(summary: Mapping[str, Any]) -> tuple[str, float] | None:
    """The run's target, after the name of its metric."""
    value = summary.get("target", summary["target_accuracy"])
    return None if value is None else (summary.get("target_metric", "accuracy"), value)


def target_text(metric: str, value: float) -> str:
    return f"{value * 100:.4g}%" if metric == "accuracy" else f"{metric} {value:.4g}"


def time_to_target(summary: Mapping[str, Any]) -> str:
    if (target := target_of(summary)) is None:
        return ""
    reached = target_text(*target)
    if summary["rounds_to_target"] is None:
        return f"{reached} not reached"
    if summary["time_to_target_s"] is not None:
        reached += f" at {units.duration(summary['time_to_target_s'])}"
    return f"{reached}, round {summary['rounds_to_target']}"


def metrics_text(metrics: Mapping[str, float | None]) -> str:
    """Without those of single classes."""
    return ", ".join(f"{name} {_score(value)}" for name, value in metrics.items() if "/" not in name)


def _score(value: float | None) -> str:
    return units.MISSING if value is None else f"{value:.4g}"


def by_label(metrics: Mapping[str, float | None]) -> TextTable | None:
    rows: dict[str, dict[str, str]] = {}
    for key, value in metrics.items():
        name, slash, label = key.partition("/")
        if slash:
            rows.setdefault(label, {"label": label})[name] = _score(value)
    return TextTable.of(list(rows.values())) if rows else None


def uploaded(summary: Mapping[str, Any]) -> str:
    return units.size(summary["up_bytes"]) + (" (estimated)" if summary["up_bytes_estimated"] else "")


def secure_sums(run: Run) -> str:
    """Empty for a run with no secure aggregation. A private one's records do not say which sums were void."""
    if run.experiment["strategy"].get("secure", {}).get("kind", "none") == "none":
        return ""
    void = [record["void"] for record in run.rounds if record.get("void") is not None]
    return f"on; a void sum in {sum(map(bool, void)):,} of {len(void):,} rounds" if void else "on"


def overview(runs: Mapping[str, Run]) -> TextTable:
    return TextTable.of([_overview_row(name, run) for name, run in runs.items()])


def _overview_row(name: str, run: Run) -> dict[str, str]:
    summary = run.summary
    used = units.MISSING if summary["selected"] is None else f"{summary['aggregated']:,} of {summary['selected']:,}"
    return {
        "run": name,
        "status": summary["status"],
        "rounds": f"{summary['rounds']:,}",
        "accuracy": units.percent(summary["accuracy"]),
        "metrics": metrics_text(summary["metrics"]),
        "epsilon": shown(summary["epsilon"], ".3g"),
        "secure aggregation": secure_sums(run),
        "target": time_to_target(summary),
        "clock": units.duration(summary["clock_s"]) + (" (real)" if is_real(summary) else ""),
        "idle": units.percent(summary["idle_share"]),
        "upload": uploaded(summary),
        "download": units.size(summary["down_bytes"]),
        "updates used": used,
        "engine": "none: a dry run" if summary["mode"] == Mode.DRY_RUN else summary["engine"],
        "wall time": units.duration(summary["wall_s"]),
    }


def compression(runs: Mapping[str, Run]) -> TextTable | None:
    """None unless some run has a codec, a compressed downlink or a transform."""
    rows = [_compression_row(name, run) for name, run in runs.items() if run.summary["mode"] not in _NOT_ENCODED]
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
    answered = summary["selected"] - summary["late"] - summary["dropped"]
    again = sum(column(run, "asked_again"))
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


def traffic(runs: Mapping[str, Run]) -> TextTable | None:
    """None unless some run has tiers."""
    lasts = {name: run.rounds[-1] for name, run in runs.items() if run.rounds}
    if all(last["root_down_bytes"] is None for last in lasts.values()):
        return None
    rows = [
        {
            "run": name,
            "from clients": units.size(last["up_bytes"]),
            "to clients": units.size(last["down_bytes"]),
            "to the root": units.size(last["up_bytes" if last["root_down_bytes"] is None else "root_up_bytes"]),
            "from the root": units.size(last["down_bytes" if last["root_down_bytes"] is None else "root_down_bytes"]),
        }
        for name, last in lasts.items()
    ]
    return TextTable.of(rows, "With no tiers, clients' traffic is the root's.")


def score_groups(scores: Sequence[Mapping[str, Any]]) -> dict[str, list[float]]:
    """Clients' accuracies: all of them, then by cluster and by device."""
    groups: dict[str, list[float]] = defaultdict(list)
    for key, name in (("cluster", "cluster {}"), ("device", "{}")):
        if len(values := sorted({score[key] for score in scores} - {None})) > 1:
            for score in sorted(
                (s for s in scores if s[key] in values[:_MOST_OF_A_KIND]), key=lambda score: score[key]
            ):
                groups[name.format(score[key])].append(score["accuracy"])
    return {"all clients": [score["accuracy"] for score in scores]} | dict(list(groups.items())[:_MOST_GROUPS])


def fairness(scores: Sequence[Mapping[str, Any]]) -> TextTable:
    rows = [
        {
            "group": name,
            "clients": f"{len(values):,}",
            "mean": units.percent(statistics.fmean(values)),
            "worst tenth": units.percent(statistics.fmean(sorted(values)[: math.ceil(len(values) / 10)])),
            "spread": f"{100 * statistics.pstdev(values):.1f} points",
        }
        for name, values in score_groups(scores).items()
    ]
    note = "The spread is a standard deviation. With few held-out samples a client, much of it is chance."
    return TextTable.of(rows, note)
