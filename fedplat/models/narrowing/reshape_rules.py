"""Where channels go when a tensor is reshaped, transposed or indexed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fedplat.core import trees
from fedplat.models.narrowing.axes import Axis, whole
from fedplat.models.narrowing.layer_rules import Rule
from fedplat.models.narrowing.trace import Trace
from fedplat.models.narrowing.watching import Operation

SLICES = "takes a slice of its channels"


def _matching_runs(before: Sequence[int], after: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions that hold the same entries in both shapes. Those of size 1 are in none."""
    old, new = ([dim for dim, size in enumerate(shape) if size > 1] for shape in (before, after))
    while old:
        olds, news = [old.pop(0)], [new.pop(0)]
        while excess := math.prod(before[dim] for dim in olds) - math.prod(after[dim] for dim in news):
            if excess < 0:
                olds.append(old.pop(0))
            else:
                news.append(new.pop(0))
        yield olds, news


def _flattened(axis: Axis, sizes: Sequence[int], at: int) -> Axis:
    """The one dimension that holds those of these sizes, of which number `at` is `axis`."""
    return Axis.of([(axis, math.prod(sizes[at + 1 :]))] * math.prod(sizes[:at]))


def _reshape(trace: Trace, call: Operation) -> list[list[Axis]] | None:
    source, shape = call.inputs[0], call.outputs[0].shape
    if not 0 < source.numel() == shape.numel():
        return None
    before, after = trace.axes(source), whole(shape)
    asked = list(trees.leaves(call.args[1:])) if call.name in ("view", "reshape") else []
    for olds, news in _matching_runs(source.shape, shape):
        places = [at for at, dim in enumerate(olds) if not before[dim].is_whole]
        if len(places) > 1:
            trace.block([before[dim] for dim in olds], "flattens two dimensions of channels into one")
        elif places:
            flat = _flattened(before[olds[places[0]]], [source.shape[dim] for dim in olds], places[0])
            sizes, (part, repeats) = [shape[dim] for dim in news], flat.parts()[0]
            # Of the new dimensions, the channels take the one that they had before, or else the one left open.
            fitting = [
                at for at, size in enumerate(sizes) if (size, math.prod(sizes[at + 1 :])) == (part.size, repeats)
            ]
            left_open = [at for at, dim in enumerate(news) if asked[dim : dim + 1] == [-1]]
            at = (*fitting, *left_open, 0)[0]
            after[news[at]] = Axis(sizes[at])
            trace.join(flat, _flattened(after[news[at]], sizes, at))
    return [after]


def _squeeze(trace: Trace, call: Operation) -> list[list[Axis]] | None:
    axes, dims = trace.axes(call.inputs[0]), call.argument(1, "dim")
    trace.plural += axes if dims is None or not axes else [axes[dim] for dim in trees.leaves(dims)]
    return _reshape(trace, call)


def _transpose(trace: Trace, call: Operation) -> list[list[Axis]]:
    """The same call is made on a tensor whose strides tell its dimensions apart."""
    axes = trace.axes(call.inputs[0])
    probe = torch.empty((2,) * len(axes))
    moved = getattr(probe, call.name)
    moved = moved if isinstance(moved, Tensor) else moved(*call.args[1:], **call.kwargs)
    return [[axes[probe.stride().index(stride)] for stride in moved.stride()]]


def _dims_taken(item: object) -> int:
    if isinstance(item, Tensor) and item.dtype == torch.bool:
        return item.ndim
    return int(item is not None and item is not Ellipsis)


def _index(trace: Trace, call: Operation) -> list[list[Axis]]:
    (source, index), shape = call.args, call.outputs[0].shape
    items = list(index) if isinstance(index, tuple) else [index]
    at = next((at for at, item in enumerate(items) if item is Ellipsis), len(items))
    items[at : at + 1] = [slice(None)] * (source.ndim - sum(map(_dims_taken, items)))
    before = trace.axes(source)
    # None stands for a dimension that has no channels.
    after: list[Axis | None] = []
    for item in items:
        taken, before = before[: _dims_taken(item)], before[_dims_taken(item) :]
        if isinstance(item, slice) and item == slice(None):
            after += taken
            continue
        trace.block(taken, SLICES)
        if item is None or isinstance(item, slice):
            after.append(None)
        elif getattr(item, "ndim", not isinstance(item, int)):
            # Tensors as indices may move the dimensions before them, but not those after.
            moved = [*filter(None, after), *(trace.axes(item) if isinstance(item, Tensor) else ())]
            trace.block(moved, "indexes its channels with a tensor or a list")
            after = []
    after = [*[None] * (len(shape) - len(after)), *after]
    return [[axis or other for axis, other in zip(after, whole(shape), strict=True)]]


RULES: dict[str, Rule] = {
    "squeeze": _squeeze,
    "getitem": _index,
    **dict.fromkeys(("view", "reshape", "flatten", "unflatten", "unsqueeze", "view_as", "reshape_as"), _reshape),
    **dict.fromkeys(
        ("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "T", "mT"), _transpose
    ),
}
