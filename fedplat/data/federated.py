"""Data as the engines see it: rows of a pool, and which rows each client owns.

It imports torch only once there are samples, since the settings of every source import it.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedplat.core.errors import InputError
from fedplat.core.trees import Tree
from fedplat.data import tasks
from fedplat.data.preprocessing import Form, Preprocessing, TaskKind

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Rows: TypeAlias = "Tensor | NDArray[np.int64]"


@dataclass(frozen=True)
class Samples:
    """Inputs and labels. With `full_scale`, inputs are stored as bytes and divided by it when taken.

    A label is a class's number, a row of tokens, a mask, or any other tensor that the task asks for.
    """

    #: Whether they are read through the user's code each time that they are taken.
    is_lazy: ClassVar[bool] = False
    inputs: Tensor
    labels: Tensor
    full_scale: float | None = None
    #: Whether the inputs are mapped from a file. They then stay there, whatever the device.
    is_mapped: bool = False

    @classmethod
    def of(cls, inputs: NDArray[Any], labels: NDArray[Any], full_scale: float | None = None) -> Samples:
        import torch

        return cls(torch.from_numpy(inputs), torch.from_numpy(labels), full_scale, isinstance(inputs, np.memmap))

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Rows) -> tuple[Tree, Tree]:
        """A copy of some rows, as the model gets them."""
        if isinstance(rows, np.ndarray):
            import torch

            rows = torch.from_numpy(rows)
        inputs = self.inputs.index_select(0, rows.to(self.inputs.device)).to(self.labels.device)
        if self.full_scale is not None:
            inputs = inputs.float().div_(self.full_scale)
        return inputs, self.labels.index_select(0, rows.to(self.labels.device))

    def subset(self, rows: Rows) -> Samples:
        """A copy of some rows as they are stored, so that the rest can be freed."""
        return Samples(self.inputs[rows], self.labels[rows], self.full_scale)

    def examples(self, rows: Rows) -> Samples:
        """Some rows that are the same whenever they are taken, with any non-finite value zeroed."""
        inputs, labels = self.take(rows)
        return Samples(inputs.nan_to_num(0.0, 0.0, 0.0), labels)

    def relabelled(self, labels: Tensor) -> Samples:
        return replace(self, labels=labels)

    def marked(self, rows: Rows, change: Callable[[Tensor], Tensor]) -> Samples:
        """With the inputs of these rows changed."""
        inputs, labels = self.take(np.arange(len(self)))
        inputs[rows] = change(inputs[rows])
        return Samples(inputs, labels)

    def under(self, known: Preprocessing) -> Samples:
        """With labels that are checked against these classes, if they are not read yet."""
        return self

    @cached_property
    def lengths(self) -> NDArray[np.int64] | None:
        """How large each sample is, if they differ. In a row of tokens, a negative one is padding."""
        if self.inputs.ndim != 2 or self.inputs.is_floating_point() or not (self.inputs[:, -1] < 0).any():
            return None
        return np.concatenate([(block >= 0).sum(1).cpu().numpy() for block in self.inputs.split(65536)])

    def content(self) -> list[bytes | memoryview]:
        """What a fingerprint is taken of."""
        return [own.cpu().contiguous().numpy().reshape(-1).data for own in (self.inputs, self.labels)]

    def to(self, device: torch.device) -> Samples:
        return replace(
            self, inputs=self.inputs if self.is_mapped else self.inputs.to(device), labels=self.labels.to(device)
        )


class FederatedData(Protocol):
    @property
    def sizes(self) -> NDArray[np.int64]:
        """Each client's number of training samples."""

    @property
    def class_names(self) -> Sequence[str]: ...

    @property
    def names(self) -> Sequence[str]:
        """What the user's files call each client; empty if they are only numbered."""

    @property
    def preprocessing(self) -> Preprocessing: ...

    @property
    def test(self) -> Samples | None: ...

    @property
    def is_lazy(self) -> bool: ...

    def shards(self, clients: Sequence[int]) -> tuple[Samples, list[NDArray[np.int64]]]:
        """A pool that holds these clients' samples, and each one's rows in it."""

    def fingerprint(self) -> str:
        """A hash that differs if any client's data, or the test set, does."""

    def to(self, device: torch.device) -> FederatedData: ...


@dataclass(frozen=True)
class PartitionedData:
    """One pool in memory. Client i owns the rows `order[starts[i]:starts[i] + sizes[i]]`."""

    pool: Samples
    order: NDArray[np.int64]
    starts: NDArray[np.int64]
    sizes: NDArray[np.int64]
    preprocessing: Preprocessing
    test: Samples | None
    names: Sequence[str] = ()

    @classmethod
    def from_owners(
        cls,
        pool: Samples,
        owners: NDArray[np.int64],
        clients: int,
        known: Preprocessing,
        test: Samples | None = None,
        names: Sequence[str] = (),
    ) -> PartitionedData:
        """A sample whose owner is -1 is nobody's."""
        counts = np.bincount(owners + 1, minlength=clients + 1)
        order, sizes = np.argsort(owners, kind="stable")[counts[0] :], counts[1:]
        return cls(pool, order, np.cumsum(sizes) - sizes, sizes, known, test, names)

    @property
    def class_names(self) -> Sequence[str]:
        return self.preprocessing.classes

    @property
    def is_lazy(self) -> bool:
        return self.pool.is_lazy

    def under(self, known: Preprocessing) -> PartitionedData:
        return replace(
            self, pool=self.pool.under(known), test=self.test and self.test.under(known), preprocessing=known
        )

    def shards(self, clients: Sequence[int]) -> tuple[Samples, list[NDArray[np.int64]]]:
        spans = zip(self.starts[clients].tolist(), self.sizes[clients].tolist(), strict=True)
        return self.pool, [self.order[start : start + size] for start, size in spans]

    def fingerprint(self) -> str:
        known = self.preprocessing.with_names(None, None).model_copy(update={"input_key": None})
        digest = hashlib.sha256(self.order.tobytes() + self.sizes.tobytes() + known.digest().encode())
        for samples in (self.pool, self.test):
            for content in samples.content() if samples is not None else ():
                digest.update(content)
        return digest.hexdigest()

    def to(self, device: torch.device) -> PartitionedData:
        return replace(self, pool=self.pool.to(device), test=self.test and self.test.to(device))


def preprocessing_of(samples: Samples, class_names: Sequence[str], task: TaskKind = "classification") -> Preprocessing:
    """The preprocessing of samples that were taken as they came."""
    inputs, labels = Form.of(samples.inputs), samples.labels
    if 0 in inputs.shape:
        raise InputError(f"data: a sample has the shape {tuple(inputs.shape)}, but should have values.")
    is_spread = tasks.is_spread(labels[:100].numpy(), task)
    return Preprocessing(
        task=task,
        input_shape=inputs.shape,
        input_type="float32" if samples.full_scale else inputs.type,
        full_scale=samples.full_scale,
        classes=list(class_names),
        values=max(labels.shape[1], 1) if task in ("regression", "other") and labels.ndim > 1 else 1,
        label=Form.of(labels) if is_spread or task in ("segmentation", "other") else None,
        is_spread=is_spread,
    )


def single_client_data(
    samples: Samples, client: int, known: Preprocessing, test: Samples | None = None
) -> PartitionedData:
    """Data of which one client has all. Its number decides the order of its samples."""
    return PartitionedData.from_owners(samples, np.full(len(samples), client), client + 1, known, test)


def zeros_like(known: Preprocessing) -> Samples:
    """Four samples to build a model on, where there is no data."""
    if math.prod(known.input_shape) > 10**8:
        raise InputError(f"data.shape: found {known.input_shape}, which is more than 10^8 values in one input.")
    return Samples.of(np.zeros((4, *known.input_shape), known.input_type), zero_labels(known, 4).numpy())


def zero_labels(known: Preprocessing, count: int) -> Tensor:
    import torch

    shape = {"regression": [known.values], "next-token": known.input_shape[:1]}.get(known.task, [])
    label = known.label or Form(shape=shape, type="float32" if known.task == "regression" else "int64")
    return torch.zeros(count, *label.shape, dtype=getattr(torch, label.type))


def shard_of(data: FederatedData, client: int) -> Samples:
    """A copy of one client's samples as they are stored, so that the pool can be freed."""
    pool, (rows,) = data.shards([client])
    return pool.subset(rows)


def example(data: FederatedData, count: int) -> Samples:
    """`count` training samples to try a model on, repeated if there are few."""
    pool, shards = data.shards(np.flatnonzero(data.sizes)[:count].tolist())
    return examples_of(pool, np.concatenate(shards), count)


def examples_of(pool: Samples, rows: NDArray[np.int64], count: int) -> Samples:
    """Of samples that differ in size: the smallest, the largest, and others evenly between."""
    if (lengths := pool.lengths) is not None:
        order = np.argsort(lengths, kind="stable")
        first, *between, last = np.linspace(lengths.min(), lengths.max(), max(count, 2))
        rows = order[np.searchsorted(lengths[order], [first, last, *between])]
    return pool.examples(np.resize(rows, count))


def largest(examples: Samples) -> Samples:
    """As many of the largest of them, which is the one that a model's cost is stated for."""
    lengths = examples.lengths
    return examples if lengths is None else examples.subset(np.full(len(examples), lengths.argmax()))


def has_label_counts(data: FederatedData, most_classes: int) -> bool:
    """Whether `label_counts` has something to tell, at a small cost."""
    return (data.preprocessing.has_class_numbers or not data.is_lazy) and 0 < len(data.class_names) <= most_classes


def label_counts(data: FederatedData, clients: Sequence[int]) -> list[list[int]]:
    """How often each class comes up among each client's samples, tokens or pixels, as far as that is known."""
    pool, shards = data.shards(clients)
    labels, known = pool.labels.cpu().numpy(), data.preprocessing
    if not (classes := len(data.class_names)):
        return [[] for _ in shards]
    if known.is_spread and not pool.is_lazy:
        sums = (labels[rows].sum(0).reshape(classes, -1).sum(1) for rows in shards)
        return [own.round().astype(int).tolist() for own in sums]
    own = (labels[rows].ravel().astype(np.int64, copy=False) for rows in shards)
    return [np.bincount(found[found >= 0], minlength=classes)[:classes].tolist() for found in own]
