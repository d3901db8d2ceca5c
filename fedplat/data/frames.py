"""Columns that have names, as a pandas frame's do, are matched by those names and never by their places."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fedplat.core.errors import InputError, printable
from fedplat.data.memmap import Array

Names = list[str] | None


def names_of(value: Any) -> Names:
    """None for anything but a frame."""
    columns = getattr(value, "columns", None)
    return None if columns is None else list(map(str, columns))


def in_order(place: str, values: Array, names: Names, wanted: Sequence[str] | None, *, spare: bool = False) -> Array:
    """`values`, whose columns have these `names`, with the `wanted` columns. With `spare`, it may have others too."""
    if names is None or wanted is None or names == list(wanted):
        return values
    places = {name: number for number, name in enumerate(names)}
    if len(places) < len(names) or len(set(wanted)) < len(wanted):
        raise InputError(f"{place}: its columns are in another order, and two have one name. Give each its own.")
    for name in (name for name in wanted if name not in places):
        raise InputError(f"{place}: it has no column {printable(name, 60)!r}, which the other frames have.")
    for name in () if spare else sorted(places.keys() - set(wanted)):
        raise InputError(f"{place}: it has the column {printable(name, 60)!r}, which the other frames do not have.")
    return values[:, [places[name] for name in wanted]]
