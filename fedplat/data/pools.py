"""Gathers arrays, a client at a time, into one pool. Every source but a table ends here."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedplat.core.errors import InputError, suggest
from fedplat.core.names import natural
from fedplat.data.blocks import Block, Names
from fedplat.data.federated import PartitionedData, Samples, preprocessing_of
from fedplat.data.memmap import Array, Store
from fedplat.data.preprocessing import MOST_CLASSES, LoadOptions, Preprocessing, TaskKind
from fedplat.data.tokenizers import PADDING


def _checked(block: Block) -> Block:
    place, inputs, labels, *_ = block
    if inputs.dtype == object and block.names[0]:
        # A frame whose columns are of several types, such as numbers and flags.
        with suppress(ValueError, TypeError):
            inputs = inputs.astype(np.float32)
    if inputs.dtype.kind not in "fiub":
        raise InputError(f"{place}: its inputs are of the type {inputs.dtype}, but they should be numbers.")
    if inputs.ndim == 0 or (labels is not None and (labels.ndim not in (1, 2) or len(inputs) != len(labels))):
        raise InputError(
            f"{place}: found inputs of shape {inputs.shape} and labels of shape {getattr(labels, 'shape', None)}, "
            "but there should be one label for each input."
        )
    if labels is not None and labels.dtype.kind == "S":
        try:
            block = block._replace(labels=np.char.decode(labels, "utf-8"))
        except UnicodeDecodeError:
            raise InputError(f"{place}: its labels are bytes, and not UTF-8. Save them as str.") from None
    # torch has no arithmetic on wide unsigned types, and reads no foreign byte order.
    wide = inputs.dtype.kind == "u" and inputs.itemsize > 1
    kind = np.float32 if inputs.dtype.kind == "f" else np.int64 if wide else inputs.dtype.newbyteorder("=")
    with np.errstate(over="ignore"):
        return block._replace(inputs=inputs.astype(kind, copy=False))


def _task_of(labels: Array, inputs: Array, wanted: str) -> TaskKind:
    if wanted == "regression":
        return "regression"
    is_sequence = labels.ndim == 2 and labels.shape[1] > 1 and labels.shape[1:] == inputs.shape[1:2]
    is_tokens = is_sequence and labels.dtype.kind in "iu" and inputs.dtype.kind in "iu"
    return "next-token" if wanted == "next-token" or (wanted == "auto" and is_tokens) else "classification"


def _label_numbers(place: str, labels: Array, task: TaskKind, classes: Sequence[str] | None) -> Array:
    """Labels as the loss takes them. Words need `classes`."""
    if task == "regression":
        if labels.dtype.kind not in "fiub" or not np.isfinite(labels).all():
            raise InputError(f"{place}: under regression every label should be a finite number.")
        return labels.astype(np.float32).reshape(len(labels), -1)
    if task == "classification" and labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != (2 if task == "next-token" else 1):
        wanted = "a row of tokens" if task == "next-token" else "one class number"
        raise InputError(f"{place}: found labels of shape {labels.shape}, but there should be {wanted} for each input.")
    if labels.dtype.kind in "US":
        names, places = np.unique(labels.astype(str), return_inverse=True)
        known = {name: number for number, name in enumerate(classes or ())}
        for name in sorted(set(names.tolist()) - known.keys()):
            raise InputError(f"{place}: found the label {name!r}, which is no class. {suggest(name, list(known)[:20])}")
        return np.array([known[name] for name in names.tolist()], np.int64)[places].reshape(labels.shape)
    if labels.dtype.kind not in "fiub":
        raise InputError(f"{place}: its labels are of the type {labels.dtype}, but they should be numbers or words.")
    most = len(classes) if classes else MOST_CLASSES
    with np.errstate(invalid="ignore"):
        is_padding = (labels.astype(float) == PADDING) & (task == "next-token")
        wrong = labels[~is_padding & ~((labels >= 0) & (labels.astype(float) < most) & (labels % 1 == 0))]
    if len(wrong):
        hint = " To predict a number, set task.kind = 'regression'." if labels.dtype.kind == "f" else ""
        span = f"0 to {most - 1}" if classes else "0, 1, 2, ..."
        raise InputError(f"{place}: found the label {wrong[0].item()}, but labels are class numbers: {span}.{hint}")
    return labels.astype(np.int64)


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


def _samples(gathered: _Gathered, task: TaskKind, classes: Sequence[str] | None, full_scale: float | None) -> Samples:
    parts = [(place, _label_numbers(place, labels, task, classes)) for place, labels in _labelled(gathered)]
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
    everything = [labels for part in (train, held) if part for _, labels in _labelled(part)]
    task = _task_of(everything[0], train.inputs, options.task)
    classes = classes or train.blocks[0].classes
    if classes is None and (words := [labels.astype(str) for labels in everything if labels.dtype.kind in "US"]):
        if len(words) < len(everything):
            raise InputError("data: some labels are words and others numbers. Give all in one form.")
        classes = sorted({word for labels in words for word in np.unique(labels).tolist()}, key=natural)
    full_scale = full_scale if train.inputs.dtype == np.uint8 else None
    pool = _samples(train, task, classes, full_scale)
    held_out = _samples(held, task, classes, full_scale) if held else None
    if task == "regression":
        classes = []
    elif classes is None:
        parts = [samples for samples in (pool, held_out) if samples]
        tensors = [part.labels for part in parts] + [part.inputs for part in parts if task == "next-token"]
        classes = [str(number) for number in range(1 + max(int(tensor.max()) for tensor in tensors))]
    owners, names = _owners(train.blocks)
    known = preprocessing_of(pool, classes).with_names(*columns)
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
        if labels is not None and labels.dtype.kind in "iu" and known.task == "classification":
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
    samples = _samples(found, known.task, known.classes, full_scale)
    if known.task == "regression" and samples.labels.shape[1] != known.values:
        raise InputError(f"data: a label has {samples.labels.shape[1]} values, and the model predicts {known.values}.")
    return samples


def as_array(value: Any) -> Array:
    import torch

    if isinstance(value, torch.Tensor):
        return (value.float() if value.is_floating_point() else value).detach().cpu().numpy()
    return np.asarray(value)
