"""The tables of speed groups and of classes, for the terminal and the report alike."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedplat.core import units
from fedplat.reports.tables import TextTable, shown

Rows = Sequence[Mapping[str, Any]]
MOST_CLASSES = 40


def by_group(groups: Rows) -> TextTable:
    rows = [
        {
            "speed group": group["group"],
            "clients": f"{len(group['clients']):,}",
            "typical task": shown(group["task_s"], units.duration),
            "data": units.percent(group["data_share"]),
            "change": shown(group["change_share"], units.percent),
            "updates": shown(group["update_share"], units.percent),
            "accuracy": shown(group["accuracy"], units.percent),
            "from": group["accuracy_from"] or "",
        }
        for group in groups
    ]
    used, measured = (sum(group[key] for group in groups) for key in ("updates", "measured"))
    notes = []
    if groups[0]["change_share"] is None:
        notes += ["This run has no weights and norms of updates, so it shows no share of the change."] * bool(used)
    elif measured < used:
        notes.append(f"The change is estimated from the norms of {measured:,} of the {used:,} updates.")
    if any(group["samples"] is None for group in groups):
        notes.append("The shares of the data leave out the clients whose samples the server never learnt.")
    return TextTable.of(rows, " ".join(notes))


def shown_classes(classes: Rows) -> list[int]:
    """The numbers of those that have an accuracy. Of many, the worst, from the very worst."""
    scored = [number for number, row in enumerate(classes) if row["accuracy"] is not None]
    return (
        scored if len(scored) <= MOST_CLASSES else sorted(scored, key=lambda n: classes[n]["accuracy"])[:MOST_CLASSES]
    )


def holders(groups: Rows) -> dict[str, NDArray[np.float64]]:
    """Each group's share of each class's training samples. It is empty unless there are several, all with labels."""
    if len(groups) < 2 or any(group["samples"] and not group["label_shares"] for group in groups):
        return {}
    held = {g["group"]: g["samples"] * np.array(g["label_shares"]) for g in groups if g["samples"]}
    totals = np.maximum(sum(held.values()), 1e-9)
    return {name: counts / totals for name, counts in held.items()}


def by_class(classes: Rows, groups: Rows) -> TextTable | None:
    numbers, held = shown_classes(classes), holders(groups)
    rows = [
        {
            "class": classes[number]["class"] or "",
            "in the test set": shown(classes[number]["samples"], ","),
            "accuracy": units.percent(classes[number]["accuracy"]),
        }
        | {f"held by {name}": units.percent(shares[number]) for name, shares in held.items()}
        for number in numbers
    ]
    is_cut = len(numbers) < sum(row["accuracy"] is not None for row in classes)
    note = f"These are the {len(numbers)} worst of {len(classes):,} classes. classes.csv has them all." * is_cut
    return TextTable.of(rows, note) if rows else None
