"""Reads data sets once before the run, for their task, their classes and the sizes of their samples."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedplat.core import seeding, trees
from fedplat.core.errors import InputError
from fedplat.core.trees import Batch, Tree
from fedplat.data import tasks
from fedplat.data.collation import main_input
from fedplat.data.federated import Samples, preprocessing_of
from fedplat.data.items import Items
from fedplat.data.lazy import LazySamples, Reader
from fedplat.data.memmap import Array
from fedplat.data.preprocessing import Form, LoadOptions, Preprocessing, TaskKind

log = logging.getLogger("fedplat")
_CPU = torch.device("cpu")
#: Of labels such as masks, so many bytes are kept to judge the task by.
_LABEL_BYTES = 50e6
_LEAST_READ, _PROBED = 4, 4


def _bytes(batch: Batch) -> int:
    return sum(tensor.nbytes for tensor in trees.tensors(batch))


def _hashed(batch: Batch) -> bytes:
    digest = hashlib.sha256()
    for tensor in trees.tensors(batch):
        digest.update((tensor.to_dense().cpu().contiguous().numpy()).tobytes())
    return digest.digest()


def _first(source: Items, seed: int) -> list[Batch]:
    with seeding.seeded_module(seed, "probe", 0, 0, _CPU), source.reading():
        return [source.rows([row]) for row in range(min(len(source), _PROBED))]


def repeats(source: Items, seeds: tuple[int, int]) -> bool:
    """Whether its first items are the same when they are read under each of the seeds."""
    one, other = (list(map(_hashed, _first(source, seed))) for seed in seeds)
    return one == other


def estimated_bytes(sources: Sequence[Items]) -> float:
    probed = _first(next(source for source in sources if len(source)), 0)
    return float(np.mean(list(map(_bytes, probed)))) * sum(map(len, sources))


@dataclass
class Scan:
    sources: Sequence[Items]
    #: The batch with the most values for one sample.
    largest: Batch = (None, None)
    #: Batches of labels, each with the name of its data set. Of large ones only the first, and any with a new class.
    labels: list[tuple[str, Array]] = field(default_factory=list)
    #: For each data set, the labels that are a single value, and the sizes, of the items that were read.
    singles: list[list[Array]] = field(default_factory=list)
    sizes: list[list[int]] = field(default_factory=list)
    highest_token: int = 0
    is_ragged: bool = False
    is_sampled: bool = False
    digest: Any = field(default_factory=hashlib.sha256)
    _form: Tree = None
    _most: int = 0
    _kept_bytes: int = 0
    _top_label: int = 0

    @classmethod
    def of(cls, sources: Sequence[Items], seed: int, options: LoadOptions) -> Scan:
        """Of more than fits in memory it reads as much as would fit, spread evenly over every data set."""
        scan, first = cls(sources), next(source for source in sources if len(source))
        share = 1.0 if options.needs_classes else min(1.0, options.cache_bytes / max(estimated_bytes(sources), 1))
        if not (is_repeatable := repeats(first, (0, 0))):
            log.warning(
                "%s draws from a generator of its own, so this run cannot be repeated exactly. fedplat seeds the "
                "global generators of torch, NumPy and Python.",
                first.place,
            )
        with seeding.seeded_module(seed, "data", 0, 0, _CPU):
            for source in sources:
                count = (
                    len(source) if source.is_stacked else min(len(source), max(int(share * len(source)), _LEAST_READ))
                )
                scan.is_sampled |= count < len(source)
                scan.singles.append([])
                scan.sizes.append([])
                with source.reading():
                    for batch, own in _batches(source, _spread(count, len(source))):
                        scan._add(source.place, batch, own, is_repeatable)
        return scan

    def _add(self, place: str, batch: Batch, count: int, is_hashed: bool) -> None:
        inputs, labels = batch
        if self.largest[0] is None:
            self.largest, self._form = _head(batch, count), _form(batch)
        if _form(batch, shapes=False) != _form(self.largest, shapes=False):
            found, first = trees.described(_head(batch, count)), trees.described(self.largest)
            raise InputError(f"{place}: a sample and its label are {found}, but those of the first one are {first}.")
        size = trees.size(inputs) // count
        self.is_ragged |= _form(batch) != self._form or self._most not in (0, size)
        if size > self._most:
            self.largest, self._most = _head(batch, count), size
        self.sizes[-1] += [size] * count
        if is_hashed:
            self.digest.update(_hashed(batch))
        if (main := main_input(inputs)) is not None and not main.is_floating_point() and main.numel():
            self.highest_token = max(self.highest_token, int(main.max()))
        if isinstance(labels, Tensor | np.ndarray) and labels.shape[:1] == (count,):
            # A tensor that is kept from each item would keep the memory around it from being used again.
            own = np.asarray(labels).copy()
            if own.size == count:
                self.singles[-1].append(own.reshape(-1))
            top = own.max(initial=0, where=own != tasks.VOID) if own.dtype.kind in "iu" else 0
            if self._kept_bytes < _LABEL_BYTES or own.size == count or top > self._top_label:
                self.labels.append((place, own))
                self._kept_bytes, self._top_label = self._kept_bytes + own.nbytes, max(self._top_label, top)

    def task(self, options: LoadOptions) -> TaskKind:
        inputs, labels = self.largest
        if not self.labels:
            if options.task not in ("auto", "other"):
                found = "no labels" if labels is None else f"the labels {trees.described(labels)}"
                raise InputError(f"task.kind: found {options.task!r}, and a batch has {found}. Use 'other'.")
            return "other"
        main, own = main_input(inputs), np.asarray(labels)
        tokens = None if main is None or main.is_floating_point() else main.numpy()
        return tasks.task_of([own, *(part for _, part in self.labels)], tokens, options)

    def form(self, task: TaskKind, classes: Sequence[str], void: int | None) -> Preprocessing:
        inputs, labels = self.largest
        main = main_input(inputs)
        if task != "other":
            labels = torch.from_numpy(tasks.as_kept(self.sources[0].place, np.asarray(labels), task, classes, void))
        entries = inputs if isinstance(inputs, Mapping) else dict(enumerate(inputs)) if type(inputs) is tuple else {}
        is_flat = all(isinstance(part, Tensor) and part.shape[:1] == (1,) for part in entries.values())
        parts = [Form.of(part, name) for name, part in entries.items()] if is_flat else []
        main = torch.zeros(1) if main is None or not main.numel() else main
        known = preprocessing_of(Samples(main, labels if isinstance(labels, Tensor) else main), classes, task)
        return known.model_copy(
            update={"inputs": None if inputs is main else parts, "is_ragged": self.is_ragged, "void": void}
        )

    def samples(self, known: Preprocessing, is_labelled: bool = True) -> LazySamples:
        """An item that was not read is taken to be like the last one before it that was."""
        counts = list(map(len, self.sources))
        classes = np.full(sum(counts), -1)
        if is_labelled and known.has_class_numbers:
            classes = np.concatenate(
                [
                    _filled(tasks.as_kept(source.place, np.concatenate(own), known.task, known.classes), len(source))
                    for source, own in zip(self.sources, self.singles, strict=True)
                    if own
                ]
            )
        sizes = np.concatenate([_filled(np.array(own, np.int64), n) for own, n in zip(self.sizes, counts, strict=True)])
        return LazySamples(
            torch.arange(len(classes)),
            torch.from_numpy(classes),
            reader=Reader(self.sources, known, is_labelled),
            sizes=sizes if self.is_ragged else None,
            is_sampled=self.is_sampled,
            digest=self.digest.digest(),
        )


def _spread(count: int, total: int) -> Array:
    return np.linspace(0, total - 1, count).round().astype(int)


def _filled(read: Array, total: int) -> Array:
    return np.repeat(read, np.diff(_spread(len(read), total), append=total))


def _batches(source: Items, rows: Array) -> Iterator[tuple[Batch, int]]:
    """Each with its number of samples. Unless they are in memory, one sample at a time."""
    step = 4096 if source.is_stacked else 1
    for first in range(0, len(rows), step):
        yield source.rows(own := rows[first : first + step].tolist()), len(own)


def _head(batch: Batch, count: int) -> Batch:
    return batch if count == 1 else trees.mapped(lambda tensor: tensor[:1].clone(), batch)


def _form(batch: Batch, shapes: bool = True) -> Tree:
    """An empty list has no type to speak of, so types are left to the module."""
    return trees.zipped(
        lambda leaf: (leaf.shape[1:] if shapes else leaf.ndim) if isinstance(leaf, Tensor) else type(leaf), batch
    )


def pooled_lazily(
    sources: Sequence[Items], test: Sequence[Items], seed: int, options: LoadOptions, classes: Sequence[str] | None
) -> tuple[LazySamples, LazySamples | None, Preprocessing]:
    """The training samples, the test set if there is one, and their form."""
    scans = [
        Scan.of(sources, seed, options),
        *([Scan.of(test, seed, replace(options, needs_classes=False))] if test else []),
    ]
    train, held = scans[0], scans[-1]
    if _form(train.largest, shapes=False) != _form(held.largest, shapes=False):
        found, first = (trees.described(scan.largest) for scan in (held, train))
        raise InputError(f"test_data: a sample and its label are {found}, but those of the clients are {first}.")
    task, labels = train.task(options), [part for scan in scans for part in scan.labels]
    tokens = max(scan.highest_token for scan in scans)
    void = tasks.void_of(task, options)
    known = train.form(task, tasks.classes_of(labels, task, classes, tokens, void), void)
    return train.samples(known), held.samples(known) if test else None, known
