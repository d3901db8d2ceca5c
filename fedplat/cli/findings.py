"""Prints what `fedplat inspect` and `fedplat evaluate` found."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fedplat.cli.terminal import say, show_table
from fedplat.core import units
from fedplat.core.errors import printable
from fedplat.reports.tables import TextTable, metrics_text

_MOST_ROWS, _MOST_COLUMNS, _MOST_NAMES = 20, 60, 8


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMES]) + (
        f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    )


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
    return row | {
        "commonest labels": ", ".join(
            f"{name}: {count / client['training']:.0%}" for count, name in counts[:3] if count
        )
    }


def _show(rows: list[dict[str, str]], total: int, names: int) -> None:
    table = TextTable.of(rows, f"... and {total - len(rows):,} more. --json has more." * (total > len(rows)))
    show_table(TextTable(table.columns, table.rows, table.note, names))


def show_inspection(found: dict[str, Any]) -> None:
    known, model = found["preprocessing"], found["model"]
    for line in found["files"][:_MOST_ROWS]:
        say(printable(line))
    counts = (
        (found[f"{part}_samples"], noun)
        for part, noun in (("training", "to train on"), ("held_out", "held out"), ("test", "in the test set"))
    )
    samples = ", ".join(f"{count:,} {noun}" for count, noun in counts if count)
    say(f"{found['client_count']:,} client{'s' * (found['client_count'] > 1)}. Samples: {samples}.")
    into = f" into {_some(known['classes'])}" if known["task"] == "classification" else ""
    say(printable(f"Task: {known['task']}{into}.", 1000))
    say(f"An input is {known['input_type']} of shape {tuple(known['input_shape'])}.")
    if model:
        say(f"Model: {model['kind']}, with {model['trainable_parameters']:,} trainable parameters.")
    if columns := known["columns"]:
        _show(list(map(_column, columns[:_MOST_COLUMNS])), len(columns), 3)
    _show([_client(client, known["classes"]) for client in found["clients"][:_MOST_ROWS]], found["client_count"], 2)
    for warning in found["warnings"]:
        say(f"Warning: {printable(warning, 1000)}")


def show_scores(found: dict[str, Any]) -> None:
    accuracy = "" if found["accuracy"] is None else f"accuracy {units.percent(found['accuracy'])}, "
    say(f"{found['samples']:,} samples: {accuracy}{metrics_text({'loss': found['loss']} | found['metrics'])}")
    if (confusion := found["confusion"]) and len(confusion) <= _MOST_ROWS:
        rows = [[name, *(f"{count:,}" for count in row.values())] for name, row in confusion.items()]
        show_table(TextTable(["true \\ predicted", *confusion], rows))
