"""What a reader gives: blocks of samples. Named columns, as in a pandas frame, are matched by name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from fedplat.core.errors import InputError, printable
from fedplat.data.memmap import Array

Names = list[str] | None


class Block(NamedTuple):
    """Some samples as they were read. `place` is what errors call them by."""

    place: str
    inputs: Array
    #: None in data that is only to be predicted.
    labels: Array | None
    #: Whose they are: one name for all, or one for each.
    owner: str | Array = ""
    #: The names of the columns of its inputs and of its labels, where those came as frames.
    names: tuple[Names, Names] = (None, None)
    #: The classes' names, where the format fixes them.
    classes: Sequence[str] | None = None

    def ordered(self, inputs: Names, labels: Names, *, spare: bool = False) -> Block:
        """With its named columns in these orders."""
        own = None if self.labels is None else _in_order(self.place, self.labels, self.names[1], labels)
        return self._replace(inputs=_in_order(self.place, self.inputs, self.names[0], inputs, spare=spare), labels=own)


def names_of(value: Any) -> Names:
    """None for anything but a frame."""
    columns = getattr(value, "columns", None)
    return None if columns is None else list(map(str, columns))


def _in_order(place: str, values: Array, names: Names, wanted: Sequence[str] | None, *, spare: bool = False) -> Array:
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
