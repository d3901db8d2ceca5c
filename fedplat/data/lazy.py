"""Samples that are read from the user's data sets each time that they are used."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedplat.core import seeding, trees
from fedplat.core.errors import RunError
from fedplat.core.trees import Batch, Tree
from fedplat.data import tasks
from fedplat.data.collation import main_input
from fedplat.data.federated import Rows, Samples, zero_labels
from fedplat.data.items import Items
from fedplat.data.preprocessing import Preprocessing

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Reader:
    """Several data sets, with their items numbered from the first one's to the last's."""

    sources: Sequence[Items]
    known: Preprocessing
    #: If not, its labels are zeros.
    is_labelled: bool = True

    @cached_property
    def _starts(self) -> NDArray[np.int64]:
        return np.cumsum([0, *map(len, self.sources)])

    def _places(self, numbers: NDArray[np.int64]) -> list[tuple[Items, list[int]]]:
        """Runs of items that are of one data set."""
        owners = np.searchsorted(self._starts, numbers, side="right") - 1
        runs = np.split(np.arange(len(numbers)), np.flatnonzero(np.diff(owners)) + 1)
        return [(self.sources[owners[run[0]]], (numbers[run] - self._starts[owners[run[0]]]).tolist()) for run in runs]

    def batch(self, numbers: NDArray[np.int64]) -> Batch:
        (source, rows), *others = self._places(numbers)
        with source.reading(RunError):
            if others:
                inputs, labels = source.batch([item for own, at in [(source, rows), *others] for item in own.fetch(at)])
            else:
                inputs, labels = source.rows(rows)
            return inputs, self._kept(source.place, inputs, labels) if self.is_labelled else zero_labels(
                self.known, len(numbers)
            )

    def _kept(self, place: str, inputs: Tree, labels: Tree) -> Tree:
        if labels is None:
            return trees.cloned(main_input(inputs))
        if self.known.task == "other":
            return labels
        return torch.from_numpy(
            tasks.as_kept(place, np.asarray(labels), self.known.task, self.known.classes, self.known.void)
        )

    def held(self, numbers: NDArray[np.int64]) -> Reader:
        """Of these items alone, which are read now and kept."""
        places, items = self._places(numbers), []
        for source, rows in places:
            with source.reading():
                items += copy.deepcopy(source.fetch(rows))
        return replace(self, sources=[replace(places[0][0], dataset=items)])


@dataclass(frozen=True, kw_only=True)
class LazySamples(Samples):
    """`inputs` has the number of each one's item, and `labels` its class if that is known, or else -1."""

    is_lazy: ClassVar[bool] = True
    is_mapped: bool = True
    reader: Reader
    #: How many values each sample has; None if all have as many.
    sizes: NDArray[np.int64] | None = None
    #: Whether only some items were read beforehand, whose classes and sizes stand for the others'.
    is_sampled: bool = False
    #: A hash of what was read then.
    digest: bytes = b""
    is_relabelled: bool = False
    #: Which samples have their inputs changed, and how.
    marks: tuple[Tensor, Callable[[Tensor], Tensor]] | None = field(default=None, repr=False)

    def take(self, rows: Rows) -> tuple[Tree, Tree]:
        """It draws from the global generators, so the caller seeds those."""
        rows = torch.as_tensor(rows).cpu()
        inputs, labels = self.reader.batch(self.inputs[rows].numpy())
        if self.marks and (are_marked := self.marks[0][rows]).any() and (main := main_input(inputs)) is not None:
            main[are_marked] = self.marks[1](main[are_marked])
        own = self.labels[rows.to(self.labels.device)]
        return trees.moved(inputs, own.device), own if self.is_relabelled else trees.moved(labels, own.device)

    def subset(self, rows: Rows) -> LazySamples:
        rows = torch.as_tensor(rows, dtype=torch.int64)
        sizes = None if self.sizes is None else self.sizes[rows.numpy()]
        marks = self.marks and (self.marks[0][rows], self.marks[1])
        return replace(self, inputs=self.inputs[rows], labels=self.labels[rows], sizes=sizes, marks=marks)

    def relabelled(self, labels: Tensor) -> LazySamples:
        return replace(self, labels=labels, is_relabelled=True)

    def marked(self, rows: Rows, change: Callable[[Tensor], Tensor]) -> LazySamples:
        are_marked = torch.zeros(len(self), dtype=torch.bool).index_fill_(0, torch.as_tensor(rows), True)
        return replace(self, marks=(are_marked, change))

    def examples(self, rows: Rows) -> LazySamples:
        own = self.subset(rows)
        with seeding.seeded_module(0, "examples", 0, 0, _CPU):
            return replace(own, inputs=torch.arange(len(own)), reader=self.reader.held(own.inputs.numpy()))

    def made_keys(self) -> list[str]:
        """The entries of its inputs that a transform has added to a table's columns."""
        table, names = self.reader.sources[0].table, (form.name for form in self.reader.known.inputs or ())
        return [name for name in names if name and table is not None and name not in table.column_names]

    @cached_property
    def lengths(self) -> NDArray[np.int64] | None:
        return self.sizes

    def content(self) -> list[bytes | memoryview]:
        return [self.digest]

    def under(self, known: Preprocessing) -> LazySamples:
        return replace(self, reader=replace(self.reader, known=known))
