"""Prints what the commands return: a run, an inspection and scores."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from fedplat.cli.terminal import counted, say, show_table
from fedplat.core import run_format, units
from fedplat.core.errors import printable
from fedplat.reports.group_tables import by_group
from fedplat.reports.run import Run
from fedplat.reports.tables import (
    TextTable,
    by_label,
    is_real,
    metrics_text,
    secure_sums,
    shown,
    time_to_target,
    uploaded,
)

_MOST_ROWS, _MOST_COLUMNS, _MOST_NAMES = 20, 60, 8
#: Reading more tasks than this for the speed groups would hold up the terminal.
_MOST_TASKS = 200_000
_WORST_CLASSES = 3
_ENDINGS = {
    "finished": "Finished after",
    "target": "Stopped at the target after",
    "plateau": "Stopped on a plateau after",
}


def _some(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + rest


def _column(column: dict[str, Any]) -> dict[str, str]:
    if scale := column["scale"]:
        missing = ", some missing" if column["flags_missing"] else ""
        kind, read = "number", f"mean {scale['mean']:.4g}, deviation {scale['deviation']:.4g}{missing}"
    else:
        kind, read = "category" if column["categories"] else "not used", _some(column["categories"])
    return {"column": column["name"], "is": kind, "in the training rows": read}


def _client(client: dict[str, Any], classes: Sequence[str]) -> dict[str, str]:
    row = {"client": str(client["client"]), "name": client["name"] * (client["name"] != str(client["client"]))}
    row |= {"training": f"{client['training']:,}", "held out": f"{client['held_out']:,}" * bool(client["held_out"])}
    counts = sorted(zip(client["label_counts"] or (), classes, strict=False), key=lambda pair: -pair[0])
    shares = (f"{name}: {count / client['training']:.0%}" for count, name in counts[:3] if count)
    return row | {"commonest labels": ", ".join(shares)}


def _show(rows: list[dict[str, str]], total: int, names: int) -> None:
    note = f"... and {total - len(rows):,} more. --json has more." if total > len(rows) else ""
    show_table(TextTable.of(rows, note, names))


def show_inspection(found: dict[str, Any]) -> None:
    preprocessing, model = found["preprocessing"], found["model"]
    for line in found["files"][:_MOST_ROWS]:
        say(printable(line))
    parts = {"training_samples": "to train on", "held_out_samples": "held out", "test_samples": "in the test set"}
    samples = ", ".join(f"{found[key]:,} {use}" for key, use in parts.items() if found[key])
    say(f"{counted(found['client_count'], 'client')}. Samples: {samples}.")
    into = f" into {_some(preprocessing['classes'])}" if preprocessing["task"] == "classification" else ""
    say(printable(f"Task: {preprocessing['task']}{into}.", 1000))
    say(f"An input is {preprocessing['input_type']} of shape {tuple(preprocessing['input_shape'])}.")
    if model:
        say(f"Model: {model['kind']}, with {model['trainable_parameters']:,} trainable parameters.")
    if columns := preprocessing["columns"]:
        _show(list(map(_column, columns[:_MOST_COLUMNS])), len(columns), 3)
    _show(
        [_client(client, preprocessing["classes"]) for client in found["clients"][:_MOST_ROWS]],
        found["client_count"],
        2,
    )
    for warning in found["warnings"]:
        say(f"Warning: {printable(warning, 1000)}")


def show_scores(found: dict[str, Any]) -> None:
    accuracy = "" if found["accuracy"] is None else f"accuracy {units.percent(found['accuracy'])}, "
    say(f"{found['samples']:,} samples: {accuracy}{metrics_text({'loss': found['loss']} | found['metrics'])}")
    if scores := by_label(found["metrics"]):
        show_table(scores)
    if (confusion := found["confusion"]) and len(confusion) <= _MOST_ROWS:
        rows = [[name, *(f"{count:,}" for count in row.values())] for name, row in confusion.items()]
        show_table(TextTable(["true \\ predicted", *confusion], rows))


def show_run(run: Run) -> None:
    summary = run.summary
    lost = ", ".join(f"{summary[key]:,} {key}" for key in ("late", "dropped", "refused") if summary[key])
    clock = "measured" if is_real(summary) else "simulated"
    engine = f" on the {summary['engine']} engine" if summary["mode"] == run_format.Mode.SIMULATION else ""
    lines = {"accuracy": "none, since this is a dry run" if summary["mode"] == run_format.Mode.DRY_RUN else ""}
    if summary["accuracy"] is not None:
        lines["accuracy"] = f"{units.percent(summary['accuracy'])} (best {units.percent(summary['best_accuracy'])})"
    lines["loss"] = shown(summary["loss"], ".4g")
    if summary["client_accuracy"] is not None:
        mean, worst = units.percent(summary["client_accuracy"]), units.percent(summary["worst_tenth"])
        lines["clients"] = f"{mean} on their own samples, worst tenth {worst}"
    classes = sorted(
        (row for row in run.class_scores() if row["accuracy"] is not None), key=lambda row: row["accuracy"]
    )
    named = (f"{printable(row['class'] or '', 30)}: {units.percent(row['accuracy'])}" for row in classes)
    lines["classes"] = f"worst {', '.join(itertools.islice(named, _WORST_CLASSES))}" if classes else ""
    lines["metrics"] = metrics_text(summary["metrics"])
    if summary["epsilon"] is not None:
        lines["privacy"] = f"epsilon {summary['epsilon']:.3g} at delta {run.experiment['privacy']['delta']:g}"
    lines["secure"] = secure_sums(run)
    lines["target"] = time_to_target(summary)
    if summary["selected"] is not None:
        lines |= {
            "clock": f"{units.duration(summary['clock_s'])} {clock}, {units.percent(summary['idle_share'])} idle",
            "updates": f"{summary['aggregated']:,} of {summary['selected']:,} used" + (f" ({lost})" if lost else ""),
            "traffic": f"{uploaded(summary)} up, {units.size(summary['down_bytes'])} down",
            "wall time": f"{units.duration(summary['wall_s'])}{engine}",
        }
    say(f"{_ENDINGS[summary['status']]} round {summary['rounds']:,}.")
    for name, text in lines.items():
        if text:
            say(f"  {name:<10} {text}")
    if (scores := by_label(summary["metrics"])) and len(scores.rows) <= _MOST_ROWS:
        show_table(scores)
    if 0 < (summary["selected"] or 0) <= _MOST_TASKS and len(groups := run.speed_groups()) > 1:
        show_table(by_group(groups))
    page = run.path / run_format.REPORT
    say(f"Report: {page}" if page.exists() else f"Run folder: {run.path}")
