"""How the functions without weights couple channels."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fedplat.core import trees
from fedplat.models.narrowing.axes import Axis, free, whole
from fedplat.models.narrowing.layer_rules import Rule
from fedplat.models.narrowing.reshape_rules import SLICES
from fedplat.models.narrowing.trace import Trace
from fedplat.models.narrowing.watching import Operation


@functools.cache
def is_pointwise(name: str) -> bool:
    """As PyTorch tags its own operators."""
    operator = getattr(torch.ops.aten, name, None)
    forms = operator.overloads() if operator is not None and hasattr(operator, "overloads") else ()
    return any(torch.Tag.pointwise in getattr(operator, form).tags for form in forms)


def pointwise(trace: Trace, call: Operation) -> list[list[Axis]] | None:
    """The arguments broadcast against each other."""
    shape = call.outputs[0].shape
    if len(call.outputs) > 1 or any(own.ndim > len(shape) for own in call.inputs):
        return None
    after = free(shape)
    for own in call.inputs:
        for axis, match in zip(reversed(trace.axes(own)), reversed(after), strict=False):
            if axis.size == match.size:
                trace.join(axis, match)
    return [after]


def _same(trace: Trace, call: Operation) -> list[list[Axis]]:
    """It treats all channels of its first argument alike."""
    return [trace.axes(call.inputs[0])]


def _filled(trace: Trace, call: Operation) -> list[list[Axis]]:
    return [free(call.outputs[0].shape)]


def _repeat(trace: Trace, call: Operation) -> list[list[Axis]]:
    before, shape = trace.axes(call.inputs[0]), call.outputs[0].shape
    before = [*whole([1] * (len(shape) - len(before))), *before]
    pairs = zip(before, shape, strict=True)
    return [[Axis.of([(axis, 1)] * (size // axis.size)) if axis.size > 1 else Axis(size) for axis, size in pairs]]


def _concatenate(trace: Trace, call: Operation) -> list[list[Axis]]:
    rank = call.outputs[0].ndim
    at = call.argument(1, "dim", "axis", default=0) % rank
    pieces = [trace.axes(own) for own in call.argument(0, "tensors") if own.ndim == rank]
    columns = enumerate(zip(*pieces, strict=True))
    return [[Axis.of((axis, 1) for axis in axes) if dim == at else trace.join(*axes) for dim, axes in columns]]


def _stack(trace: Trace, call: Operation) -> list[list[Axis]]:
    at, pieces = call.argument(1, "dim", "axis", default=0) % call.outputs[0].ndim, call.argument(0, "tensors")
    after = [trace.join(*axes) for axes in zip(*map(trace.axes, pieces), strict=True)]
    return [[*after[:at], *whole([len(pieces)]), *after[at:]]]


def _without(before: list[Axis], dims: Sequence[int], call: Operation) -> list[list[Axis]]:
    """The results keep their channels in the other dimensions. These ones are gone, or have a new size."""
    dims = [dim % max(len(before), 1) for dim in dims]
    return [
        [Axis(own.shape[dim], is_whole=True) if dim in dims else axis for dim, axis in enumerate(before)]
        if own.ndim == len(before)
        else [axis for dim, axis in enumerate(before) if dim not in dims]
        for own in call.outputs
    ]


def _reduce(trace: Trace, call: Operation) -> list[list[Axis]] | None:
    """A statistic over channels is taken over those that are left."""
    if len(call.inputs) > 1:
        return pointwise(trace, call)
    before, dims = trace.axes(call.inputs[0]), call.argument(1 + ("norm" in call.name), "dim", "axis")
    is_of_all = dims is None or isinstance(dims, bool) or dims in ((), [])
    dims = range(len(before)) if is_of_all else list(trees.leaves(dims))
    if call.name.startswith(("std", "var")):
        trace.plural += [before[dim] for dim in dims]
    return _without(before, dims, call)


def _along(trace: Trace, call: Operation, dims: Sequence[int], why: str) -> list[list[Axis]]:
    """It treats each place along those dimensions in its own way."""
    before = trace.axes(call.inputs[0])
    trace.block([*(before[dim] for dim in dims), *(axis for own in call.inputs[1:] for axis in trace.axes(own))], why)
    return _without(before, dims, call)


def _pick(trace: Trace, call: Operation) -> list[list[Axis]] | None:
    dims = call.argument(1 + (call.name in ("chunk", "split", "roll", "repeat_interleave")), "dim", "dims")
    if dims is None and call.name in ("roll", "repeat_interleave"):
        return None
    is_slice = call.name not in ("flip", "roll", "cumsum", "repeat_interleave")
    why = SLICES if is_slice else f"calls {call.name} along its channels"
    return _along(trace, call, list(trees.leaves(dims or 0)), why)


def _pool(trace: Trace, call: Operation) -> list[list[Axis]]:
    count = int(call.name.removesuffix("_with_indices")[-2])
    return _along(trace, call, range(-count, 0), "pools across its channels")


def _interpolate(trace: Trace, call: Operation) -> list[list[Axis]]:
    return _along(trace, call, range(2, call.inputs[0].ndim), "interpolates across its channels")


def _pad(trace: Trace, call: Operation) -> list[list[Axis]]:
    dims = [-1 - at // 2 for at, amount in enumerate(call.argument(1, "pad")) if amount]
    return _along(trace, call, dims, "pads its channels")


def _pack(trace: Trace, call: Operation) -> list[list[Axis]]:
    """Packing a sequence, or padding it again, leaves the channels last."""
    *others, channels = trace.axes(call.inputs[0])
    trace.block(others, "packs a sequence along its channels")
    sequence, lengths = call.outputs
    return [[*whole(sequence.shape[:-1]), channels], whole(lengths.shape)]


def _pixel_shuffle(trace: Trace, call: Operation) -> list[list[Axis]]:
    source: Tensor = call.inputs[0]
    (*others, channels, height, width), shape = trace.axes(source), call.outputs[0].shape
    trace.block((height, width), "shuffles pixels along its channels")
    fewer = Axis(shape[-3])
    trace.join(channels, Axis.of([(fewer, channels.size // fewer.size)]))
    return [[*others, fewer, *whole(shape[-2:])]]


_NAMES: dict[Rule, str] = {
    pointwise: "radd rsub rmul rdiv rtruediv rpow iadd isub imul idiv itruediv truediv multiply divide subtract invert "
    "and or copy masked_fill",
    _same: "to type type_as float double half bool long int cpu contiguous clone detach data requires_grad "
    "relu relu6 leaky_relu elu selu celu gelu silu mish hardswish hardsigmoid hardtanh softplus softsign log_sigmoid "
    "tanhshrink softshrink hardshrink threshold softmax log_softmax softmin normalize "
    "zero zeros_like ones_like full_like empty_like rand_like randn_like",
    _filled: "zeros ones full new_zeros new_ones new_full",
    _repeat: "expand expand_as broadcast_to repeat tile",
    _concatenate: "cat concat concatenate",
    _stack: "stack",
    _reduce: "mean sum amax amin max min std var std_mean var_mean logsumexp norm linalg_vector_norm any all",
    _pick: "chunk split unbind select narrow index_select flip roll cumsum repeat_interleave",
    _interpolate: "interpolate",
    _pad: "pad",
    _pack: "pack_padded_sequence pad_packed_sequence",
    _pixel_shuffle: "pixel_shuffle",
}
RULES: dict[str, Rule] = {
    **{name: rule for rule, names in _NAMES.items() for name in names.split()},
    **{
        f"{kind}_pool{dims}d{ending}": _pool
        for kind in ("max", "avg", "lp", "adaptive_max", "adaptive_avg")
        for dims in (1, 2, 3)
        for ending in ("", "_with_indices")
    },
}
