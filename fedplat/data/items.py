"""One client's entry in data that is passed from Python, as something whose items can be read by number."""

from __future__ import annotations

import copy
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data as torch_data
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from fedplat.core import trees
from fedplat.core.errors import InputError, describe
from fedplat.core.trees import Batch, Tree
from fedplat.data import hugging_face
from fedplat.data.collation import as_tensors, collated, is_image, label_key, split
from fedplat.data.preprocessing import Preprocessing

FORMS = "a pair (inputs, labels), a Dataset or a DataLoader"
Collate = Callable[[list[Any]], Any]
#: Items that are asked for at once, of a data set that can give several.
_FETCHED = 256
_MOST_PARTS = 8


class Collated(NamedTuple):
    """A client's entry, with the function that was passed as `collate`."""

    entry: Any
    collate: Collate

    @classmethod
    def of(cls, entry: Any, collate: Collate | None) -> Any:
        if collate is None or entry is None:
            return entry
        if not callable(collate):
            raise InputError(
                f"collate: found a {type(collate).__name__}, but it should be a function of a list of items."
            )
        if isinstance(entry, str | os.PathLike):
            raise InputError("collate: it goes with a data set from Python, and not with files.")
        return cls(entry, collate)


@dataclass(frozen=True)
class Columns:
    """A pair whose inputs or labels are a dict or a tuple of arrays, or a list of arrays that differ in size."""

    inputs: Tree
    labels: Tree
    count: int

    @classmethod
    def of(cls, place: str, inputs: Any, labels: Any) -> Columns:
        def column(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: column(branch) for key, branch in value.items()}
            if isinstance(value, tuple):
                return tuple(map(column, value))
            own = as_tensors(value.to_numpy() if hasattr(value, "to_numpy") else value)
            if trees.is_tensor(own) and own.ndim:
                return own.clone()
            # In an array, a sample's own nesting is not taken for the column's.
            return np.fromiter(map(as_tensors, own), object)

        sides = (inputs, labels), (labels, inputs)
        pair = [column(list(own) if type(own) is tuple and not is_nested(own, other) else own) for own, other in sides]
        if len(counts := {len(own) for own in trees.leaves(pair)}) != 1:
            raise InputError(
                f"{place}: its arrays have {sorted(counts)} rows, but each should have one for each sample."
            )
        return cls(pair[0], pair[1], counts.pop())

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, rows: Any) -> Batch:
        pair: Batch = trees.zipped(lambda column: column[rows], (self.inputs, self.labels))
        return pair


@dataclass(frozen=True)
class Items:
    #: What errors call it by.
    place: str
    dataset: Any
    collate: Collate | None = None
    #: The one entry of its inputs that is wanted, if they are a dict.
    key: str | None = None
    #: The Hugging Face data set that it reads, if any.
    table: Any = None

    @classmethod
    def of(cls, place: str, entry: Any) -> Items:
        entry, collate = entry if isinstance(entry, Collated) else (entry, None)
        if isinstance(entry, DataLoader):
            entry, collate = _of_loader(place, entry, collate)
        if type(entry) is TensorDataset and len(entry.tensors) > 2 and collate is None:
            entry = Columns(entry.tensors[:-1], entry.tensors[-1], len(entry))
        if is_pair(entry):
            with _Reading(place, InputError):
                entry = Columns.of(place, *entry)
        elif not _is_dataset(entry):
            raise InputError(f"{place}: found a {type(entry).__name__}, but it should be {FORMS}.")
        table = entry
        while isinstance(table, Subset | ConcatDataset):
            table = table.dataset if isinstance(table, Subset) else table.datasets[0]
        return cls(place, entry, collate, table=table if hasattr(table, "column_names") else None)

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset) or not hasattr(self.dataset, "__len__")

    @property
    def is_stacked(self) -> bool:
        """Whether it is tensors in memory, from which a batch is taken in one go."""
        own = self.dataset
        return isinstance(own, Columns) and not self.collate and trees.has_rows((own.inputs, own.labels), len(own))

    def fetch(self, rows: Sequence[int]) -> list[Any]:
        """As a DataLoader does."""
        if getattr(self.dataset, "__getitems__", None):
            return list(self.dataset.__getitems__(list(rows)))
        return [self.dataset[row] for row in rows]

    def each(self) -> Iterator[Any]:
        if self.is_stream:
            return (item for item in self.dataset)
        rows = range(len(self))
        if not getattr(self.dataset, "__getitems__", None):
            return (self.dataset[row] for row in rows)
        return (item for first in rows[::_FETCHED] for item in self.fetch(rows[first : first + _FETCHED]))

    def held(self) -> Items:
        """With its items read once, and kept."""
        if isinstance(self.dataset, Columns):
            return self
        with self.reading():
            return replace(self, dataset=[copy.deepcopy(item) for item in self.each()])

    def sample(self, item: Any) -> Batch:
        """An item's inputs and labels, with no batch dimension."""
        if isinstance(item, Mapping) and hugging_face.is_plain_table(self.table):
            label = label_key(item, self.table.features)
            item = {key: _from_image(value, key == label) if is_image(value) else value for key, value in item.items()}
        return self._split(item)

    def batch(self, items: list[Any]) -> Batch:
        if self.collate is not None:
            return self._split(self.collate(items))
        inputs, labels = zip(*map(self.sample, items), strict=True)
        return collated(self.place, inputs), None if labels[0] is None else collated(self.place, labels, True)

    def rows(self, rows: Sequence[int]) -> Batch:
        if not self.is_stacked:
            return self.batch(self.fetch(rows))
        return self._split(self.dataset[torch.as_tensor(rows, dtype=torch.int64)])

    def lone_key(self) -> str | None:
        """The key of the only input, if items are dicts."""
        first = list(itertools.islice(self.each(), 1))
        found = self.collate(first) if self.collate and first else first[0] if first else None
        if isinstance(found, Mapping) and hugging_face.is_plain_table(self.table):
            found = {key: 0 if is_image(value) else value for key, value in found.items()}
        inputs, _ = split(self.place, found, *self._columns)
        return str(next(iter(inputs))) if isinstance(inputs, Mapping) and len(inputs) == 1 else None

    @property
    def _columns(self) -> tuple[Any, Any]:
        return getattr(self.table, "column_names", None), getattr(self.table, "features", None)

    def _split(self, found: Any) -> Batch:
        inputs, labels = split(self.place, found, *self._columns)
        if isinstance(inputs, Mapping) and (self.key or len(inputs) == 1):
            inputs = inputs[self.key or next(iter(inputs))]
        if self.collate is not None and isinstance(inputs, list) and trees.tensors(inputs):
            # It may be a list of images that are not to be stacked.
            return list(map(as_tensors, inputs)), as_tensors(labels)
        return as_tensors(inputs), as_tensors(labels)

    def reading(self, error: type[Exception] = InputError) -> _Reading:
        return _Reading(self.place, error)


@dataclass
class _Reading:
    """Names the data set in whatever its code raises."""

    place: str
    error: type[Exception]

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, InputError) and not isinstance(error, self.error):
            raise self.error(str(error)) from error
        if isinstance(error, Exception) and not isinstance(error, InputError | MemoryError):
            raise self.error(f"{self.place}: could not read it: {describe(error)}") from error


def is_pair(entry: Any) -> bool:
    """A list of two items is not."""
    if not (isinstance(entry, tuple | list) and len(entry) == 2) or isinstance(entry, Collated):
        return False
    return isinstance(entry, tuple) or not all(isinstance(item, tuple | Mapping) for item in entry)


def is_nested(side: Any, other: Any) -> bool:
    """Whether one side of a pair is several arrays, each with a row for each sample. A tuple may be the samples."""

    def rows(value: Any) -> set[int]:
        return {len(own) if getattr(own, "ndim", 0) else -1 for own in trees.leaves(value)}

    if not (isinstance(side, tuple) and len(side) <= _MOST_PARTS):
        return isinstance(side, Mapping)
    counts = rows(other) | {len(other) if isinstance(other, Sized) else -1}
    return len(own := rows(side)) == 1 and own <= counts - {-1, len(side)}


def with_no_labels(given: Any, known: Preprocessing) -> Any:
    """Inputs alone become a pair: an array, a list of arrays, a dict of arrays, or a tuple of the model's inputs."""
    is_tuple = (
        type(given) is tuple and len(given) == len(known.inputs or ()) and all(hasattr(o, "shape") for o in given)
    )
    is_list = isinstance(given, list) and all(
        hasattr(own, "shape") and not hasattr(own, "column_names") for own in given
    )
    if not (is_tuple or is_list or isinstance(given, Mapping | torch.Tensor | np.ndarray)):
        return given
    first = (
        given if is_list else next(iter(given.values())) if isinstance(given, Mapping) else next(trees.leaves(given))
    )
    return Columns.of("data", given, torch.zeros(len(first)))


def _is_dataset(entry: Any) -> bool:
    """A DataLoader takes anything that has a length and items."""
    if isinstance(entry, Dataset | Columns) or hugging_face.is_table(entry):
        return True
    if isinstance(entry, list):
        return all(isinstance(item, tuple | Mapping | torch.Tensor) for item in entry)
    is_other = isinstance(entry, Sequence | Mapping) or hasattr(entry, "shape")
    return hasattr(entry, "__getitem__") and hasattr(entry, "__len__") and not is_other


def _of_loader(place: str, loader: DataLoader[Any], collate: Collate | None) -> tuple[Any, Collate | None]:
    """Its batch size and its order give way to the experiment's."""
    dataset, sampler = loader.dataset, getattr(loader.batch_sampler, "sampler", loader.batch_sampler)
    if isinstance(sampler, torch_data.SubsetRandomSampler):
        dataset = Subset(dataset, [int(row) for row in sampler.indices])
    elif isinstance(sampler, list | range | np.ndarray) and loader.batch_size:
        dataset = Subset(dataset, [int(row) for row in sampler])
    elif not (
        (isinstance(dataset, IterableDataset) and loader.batch_size)
        or type(sampler) is torch_data.SequentialSampler
        or (type(sampler) is torch_data.RandomSampler and len(sampler) == len(sampler.data_source))
    ):
        found = "no batch size" if sampler is None else f"a {type(sampler).__name__}"
        raise InputError(
            f"{place}: its DataLoader has {found}, but fedplat draws the batches, and takes each sample once in an "
            "epoch. Pass the data set, or a Subset of it. To balance classes, give the loss their weights."
        )
    dataset = TensorDataset(dataset) if isinstance(dataset, torch.Tensor) else dataset
    return dataset, collate or (None if loader.collate_fn is torch_data.default_collate else loader.collate_fn)


def _from_image(image: Any, is_mask: bool) -> torch.Tensor:
    if is_mask:
        return torch.from_numpy(np.array(image, np.int64))
    values = torch.from_numpy(np.asarray(image) / np.float32(255))
    return values[None] if values.ndim == 2 else values.movedim(-1, 0)
