"""Gathers arrays, a client at a time, into one pool. Every source but a table ends here."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedplat.core.errors import InputError
from fedplat.core.names import natural
from fedplat.data import tasks
from fedplat.data.blocks import Block, Names
from fedplat.data.federated import PartitionedData, Samples, preprocessing_of
from fedplat.data.memmap import Array, Store
from fedplat.data.preprocessing import LoadOptions, Preprocessing, TaskKind


def in_torch_type(array: Array) -> Array:
    """torch has no arithmetic on wide unsigned types, and reads no foreign byte order."""
    wide = array.dtype.kind == "u" and array.itemsize > 1
    kind = np.float32 if array.dtype.kind == "f" else np.int64 if wide else array.dtype.newbyteorder("=")
    with np.errstate(over="ignore"):
        return array.astype(kind, copy=False)


def _checked(block: Block) -> Block:
    place, inputs, labels, *_ = block
    if inputs.dtype == object and block.names[0]:
        # A frame whose columns are of several types, such as numbers and flags.
        with suppress(ValueError, TypeError):
            inputs = inputs.astype(np.float32)
    if inputs.dtype.kind not in "fiub":
        raise InputError(f"{place}: its inputs are of the type {inputs.dtype}, but they should be numbers.")
    if inputs.ndim == 0 or (labels is not None and (labels.ndim == 0 or len(inputs) != len(labels))):
        raise InputError(
            f"{place}: found inputs of shape {inputs.shape} and labels of shape {getattr(labels, 'shape', None)}, "
            "but there should be one label for each input."
        )
    if labels is not None and labels.dtype.kind == "S":
        try:
            block = block._replace(labels=np.char.decode(labels, "utf-8"))
        except UnicodeDecodeError:
            raise InputError(f"{place}: its labels are bytes, and not UTF-8. Save them as str.") from None
    return block._replace(inputs=in_torch_type(inputs))


@dataclass
class _Gathered:
    inputs: Array
    #: Each block, with no inputs left in it.
    blocks: list[Block]
    #: Where the first samples came from, and their type and shape.
    first: tuple[str, str]


def _gather(
    blocks: Iterable[Block], memory_mb: float | None, finite: bool, like: _Gathered | None = None
) -> _Gathered | None:
    """None if there are no samples. All inputs must have the type and shape of the first, or of those in `like`."""
    store, kept = Store(memory_mb), list[Block]()
    first = like.first if like else None
    for block in map(_checked, blocks):
        if len(block.inputs):
            form = f"{block.inputs.dtype} of shape {block.inputs.shape[1:]}"
            first = first or (block.place, form)
            if form != first[1]:
                raise InputError(f"{block.place}: its inputs are {form}, but those of {first[0]} are {first[1]}.")
            if finite and not np.isfinite(block.inputs).all():
                before = sum(len(earlier.inputs) for earlier in kept if earlier.place == block.place)
                row = before + int(np.isfinite(block.inputs).reshape(len(block.inputs), -1).all(1).argmin())
                raise InputError(f"{block.place}: sample {row} has a value that is not finite.")
            store.add(block.inputs)
        kept.append(block._replace(inputs=np.empty((len(block.inputs), 0))))
    return _Gathered(store.finish(), kept, first) if first and any(len(block.inputs) for block in kept) else None


def _labelled(gathered: _Gathered) -> list[tuple[str, Array]]:
    for block in gathered.blocks:
        if block.labels is None:
            raise InputError(f"{block.place} has no labels.")
    return [(b.place, b.labels) for b in gathered.blocks if b.labels is not None and len(b.labels)]


def _samples(
    gathered: _Gathered, task: TaskKind, classes: Sequence[str] | None, full_scale: float | None, void: int | None
) -> Samples:
    parts = [(place, tasks.as_kept(place, labels, task, classes, void)) for place, labels in _labelled(gathered)]
    for place, labels in parts:
        if labels.shape[1:] != parts[0][1].shape[1:]:
            raise InputError(f"{place}: its labels have another shape than those of {parts[0][0]}.")
    return Samples.of(gathered.inputs, np.concatenate([labels for _, labels in parts]), full_scale)


def pool_blocks(
    blocks: Iterable[Block],
    test: Iterable[Block] | None,
    options: LoadOptions,
    *,
    classes: Sequence[str] | None = None,
    full_scale: float | None = None,
    memory_mb: float | None = None,
    finite: bool = False,
) -> PartitionedData:
    """Clients are numbered as they come, or by their names if a block has several.

    With `finite`, training samples that are not finite are refused. Otherwise their client's updates are.
    """
    columns: list[Names] = [None, None]

    def matched(block: Block) -> Block:
        """The first frame sets the order."""
        columns[:] = (known or own for known, own in zip(columns, block.names, strict=True))
        return block.ordered(*columns)

    train = _gather(map(matched, blocks), memory_mb, finite)
    if train is None:
        raise InputError("data: no client has any samples.")
    held = None if test is None else _gather(map(matched, test), memory_mb, finite=True, like=train)
    if test is not None and held is None:
        raise InputError("test_data: it should hold at least one sample, and only finite values.")
    labels = [own for part in (train, held) if part for own in _labelled(part)]
    is_whole = train.inputs.dtype.kind in "iu"
    task = tasks.task_of([own for _, own in labels], train.inputs if is_whole else None, options)
    token = max(int(part.inputs.max()) for part in (train, held) if part) if task == "next-token" else 0
    void = tasks.void_of(task, options)
    classes = tasks.classes_of(labels, task, classes or train.blocks[0].classes, token, void)
    full_scale = full_scale if train.inputs.dtype == np.uint8 else None
    pool = _samples(train, task, classes, full_scale, void)
    held_out = _samples(held, task, classes, full_scale, void) if held else None
    owners, names = _owners(train.blocks)
    known = preprocessing_of(pool, classes, task).with_names(*columns).model_copy(update={"void": void})
    return PartitionedData.from_owners(pool, owners, len(names), known, held_out, names)


def _owners(blocks: Sequence[Block]) -> tuple[Array, list[str]]:
    if all(isinstance(block.owner, str) for block in blocks):
        places = {name: number for number, name in enumerate(dict.fromkeys(str(block.owner) for block in blocks))}
        return np.repeat([places[str(b.owner)] for b in blocks], [len(b.inputs) for b in blocks]), list(places)
    keys, inverse = np.unique(np.concatenate([np.asarray(b.owner) for b in blocks]).astype(str), return_inverse=True)
    order = sorted(range(len(keys)), key=lambda place: natural(keys[place]))
    return np.argsort(order)[inverse], keys[order].tolist()


def prepare_samples(
    blocks: Iterable[Block], known: Preprocessing, labelled: bool, memory_mb: float | None = None
) -> Samples:
    """New samples, as a model with this preprocessing takes them. Without `labelled` their labels are zeros."""

    def fitted(block: Block) -> Block:
        block = _checked(block.ordered(known.input_names, known.label_names, spare=True))
        place, inputs, labels, *_ = block
        shape = tuple(known.input_shape)
        largest = np.abs(inputs).max(initial=0)
        if (1, *inputs.shape[1:]) == shape:
            inputs = inputs[:, None]
        elif inputs.ndim == 4 and inputs.shape[1:] != shape == (inputs.shape[3], *inputs.shape[1:3]):
            inputs = np.moveaxis(inputs, 3, 1)
        if is_bytes := known.full_scale is not None and inputs.dtype.kind in "iu" and largest <= 255:
            inputs = inputs.astype(np.uint8, copy=False)
        elif known.full_scale is not None and 2 < largest < np.inf:
            raise InputError(
                f"{place}: its values reach {largest:g}, and the model takes pixels from 0 to 1. Divide them by "
                f"{known.full_scale:g}, or give them as uint8."
            )
        # Classes that are named by numbers go by their names.
        if labels is not None and labels.dtype.kind in "iu" and known.has_class_numbers:
            is_named = set(np.unique(labels).astype(str)) <= set(known.classes)
            block = block._replace(labels=labels.astype(str) if is_named else labels)
        if len(inputs) and inputs.shape[1:] != shape:
            raise InputError(f"{place}: its samples have the shape {inputs.shape[1:]}, and the model takes {shape}.")
        if len(inputs) and inputs.dtype.kind == "f" and known.input_type != "float32":
            raise InputError(f"{place}: its inputs are fractions, and the model takes whole numbers.")
        return block._replace(inputs=inputs if is_bytes else inputs.astype(known.input_type, copy=False))

    if (found := _gather(map(fitted, blocks), memory_mb, finite=True)) is None:
        raise InputError("data: it holds no samples.")
    full_scale = known.full_scale if found.inputs.dtype == np.uint8 else None
    if not labelled:
        return Samples.of(found.inputs, np.zeros(len(found.inputs), np.int64), full_scale)
    samples = _samples(found, known.task, known.classes, full_scale, known.void)
    if known.task == "regression" and samples.labels.shape[1] != known.values:
        raise InputError(f"data: a label has {samples.labels.shape[1]} values, and the model predicts {known.values}.")
    return samples


def as_array(value: Any) -> Array:
    import torch

    if isinstance(value, torch.Tensor):
        return (value.float() if value.is_floating_point() else value).detach().cpu().numpy()
    return np.asarray(value)
