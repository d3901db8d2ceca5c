"""Turns a data set's items into a batch, and finds the inputs and the labels in an item or a batch."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedplat.core import trees
from fedplat.core.errors import InputError
from fedplat.core.trees import Tree
from fedplat.data.pools import in_torch_type
from fedplat.data.tokenizers import PADDING

LABELS = ("label", "labels", "y", "target", "fine_label", "targets")
INPUTS = ("image", "img", "inputs", "input", "x", "features", "pixel_values")
#: Beside an image these are its labels. Beside a sequence they would mark its padding.
_MASKS = ("mask", "masks", "segmentation")
_IMAGES = ("image", "img", "pixel_values")


def is_image(value: object) -> bool:
    """Whether it is one of PIL's."""
    return hasattr(value, "getbands")


def as_tensors(value: Any) -> Tree:
    """With copies of its arrays, numbers and lists of numbers as tensors, and floats in float32."""
    if isinstance(value, Mapping):
        return {key: as_tensors(branch) for key, branch in value.items()}
    is_numbers = isinstance(value, tuple) and all(isinstance(branch, numbers.Number) for branch in value)
    is_array = not isinstance(value, Tensor) and (hasattr(value, "__array__") or is_image(value))
    if isinstance(value, list | numbers.Number) or is_numbers or is_array:
        with suppress(ValueError, TypeError, RuntimeError):
            if (array := np.array(value)).dtype.kind in "fiub":
                value = torch.from_numpy(in_torch_type(array))
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))(map(as_tensors, value))
    return value.detach().float() if isinstance(value, Tensor) and value.is_floating_point() else value


def label_key(keys: Collection[str], features: Mapping[str, Any] | None = None) -> str | None:
    """`features` are those of a Hugging Face data set, which marks a column of classes."""
    classed = [key for key in keys if hasattr((features or {}).get(key), "names")]
    masks = _MASKS if any(key in keys for key in _IMAGES) else ()
    return next((key for key in (*LABELS, *classed * (len(classed) == 1), *masks) if key in keys), None)


def main_key(inputs: Mapping[str, Any]) -> str | None:
    """The entry that a module with one input takes, if that is clear."""
    named = [key for key in inputs if key in INPUTS]
    arrays = [key for key, value in inputs.items() if isinstance(value, Tensor) and value.ndim > 1]
    return next((keys[0] for keys in (list(inputs), named, arrays) if len(keys) == 1), None)


def main_input(inputs: Tree) -> Tensor | None:
    """Of a batch: the tensor that gives a builder its `input_shape`, and that augmentation changes."""
    if isinstance(inputs, Mapping):
        key = main_key(inputs) or ("input_ids" if "input_ids" in inputs else None)
        inputs = inputs if key is None else inputs[key]
    return next(iter(trees.tensors(inputs)), None)


def split(
    place: str, found: Any, stored: Collection[str] | None = None, features: Mapping[str, Any] | None = None
) -> tuple[Any, Any]:
    """The inputs of an item or a batch, and its labels if it has any.

    `stored` are the columns of the table that it was made from. What a transform adds goes before those.
    """
    if isinstance(found, tuple | list) and len(found) > 1:
        return found[0] if len(found) == 2 else tuple(found[:-1]), found[-1]
    if not isinstance(found, Mapping):
        return found[0] if isinstance(found, tuple | list) and found else found, getattr(found, "y", None)
    added = [key for key in found if stored is not None and key not in stored]
    key = label_key(added) or label_key(found, features)
    made = [name for name in added if name != key]
    others = {name: value for name, value in found.items() if name != key and name not in LABELS}
    if len(made) == 1 and made[0] in INPUTS:
        others = {name: value for name, value in others.items() if name in made or name not in INPUTS}
    usable = {
        name: value
        for name, value in others.items()
        if not (is_image(value) or isinstance(value, str) or value is None)
        and not (made and name not in made and isinstance(value, list))
    }
    for name in (name for name in others if is_image(others[name]) and not made and (name in INPUTS or not usable)):
        raise InputError(f"{place}: its {name!r} is a PIL image. Have the data set's transform make it a tensor.")
    return usable or others, None if key is None else found[key]


def collated(place: str, values: Sequence[Tree], are_labels: bool = False) -> Tree:
    """One batch. Values of unequal size are padded at their ends: whole labels with -100, and the rest with 0."""

    def stack(*own: Any) -> Any:
        if not all(isinstance(value, Tensor) for value in own):
            return np.array(own) if all(isinstance(value, str | bytes) for value in own) else list(own)
        return joined([value[None] for value in own], padding_of(own[0], are_labels))

    try:
        return trees.zipped(stack, *values)
    except (KeyError, TypeError, ValueError, RuntimeError, IndexError):
        forms = list(dict.fromkeys(map(trees.described, values)))
        raise InputError(
            f"{place}: its items cannot be put in one batch, since one has {forms[0]} and another {forms[-1]}. Give "
            "all one form, or pass a function that joins them as collate=."
        ) from None


def padding_of(like: Tensor, are_labels: bool) -> int:
    return PADDING if are_labels and not like.is_floating_point() else 0


def joined(batches: Sequence[Tensor], padding: float) -> Tensor:
    """One after the other, each padded to the largest size in every other dimension."""
    if all(batch.shape[1:] == batches[0].shape[1:] for batch in batches):
        return torch.cat(list(batches))
    shape = [max(sizes) for sizes in zip(*(batch.shape[1:] for batch in batches), strict=True)]
    # An empty list has become floats, whatever the others hold.
    like = max(batches, key=Tensor.numel)
    kind = torch.int64 if padding < 0 and not like.is_floating_point() else like.dtype
    whole, first = like.new_full((sum(map(len, batches)), *shape), padding, dtype=kind), 0
    for batch in batches:
        whole[(slice(first, first + len(batch)), *map(slice, batch.shape[1:]))] = batch
        first += len(batch)
    return whole


def with_main_input(inputs: Tree, new: Tensor) -> Tree:
    main = main_input(inputs)
    return trees.mapped(lambda tensor: new if tensor is main else tensor, inputs)
