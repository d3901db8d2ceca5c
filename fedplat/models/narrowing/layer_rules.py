"""How the layers with weights couple channels. A rule gives the axes of each tensor that its call returned."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from fedplat.core import trees
from fedplat.models.narrowing.axes import Axis, whole
from fedplat.models.narrowing.refusal import CannotNarrow
from fedplat.models.narrowing.trace import Normalised, Trace
from fedplat.models.narrowing.watching import Operation

#: None means that it does not know this form of the call.
Rule = Callable[[Trace, Operation], list[list[Axis]] | None]
_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def _weight_axes(trace: Trace, weight: Tensor) -> list[Axis]:
    axes = trace.axes(weight)
    if id(weight) not in trace.names and not all(axis.is_whole for axis in axes):
        raise CannotNarrow(f"{trace.place} computes its weight from other tensors")
    return axes


def _write(trace: Trace, axis: Axis, bias: Tensor | None) -> Axis:
    trace.written.append(axis)
    return axis if bias is None else trace.join(axis, *trace.axes(bias)[-1:])


def _repeated(axis: Axis, times: int) -> Axis:
    return Axis.of([(axis, 1)] * times)


def _linear(trace: Trace, call: Operation) -> list[list[Axis]] | None:
    inputs, weight = call.argument(0, "input"), call.argument(1, "weight")
    if weight.ndim != 2:
        return None
    (*others, channels), (rows, columns) = trace.axes(inputs), _weight_axes(trace, weight)
    trace.feed(trace.join(channels, columns), weight)
    return [[*others, _write(trace, rows, call.argument(2, "bias"))]]


def _convolution(trace: Trace, call: Operation) -> list[list[Axis]]:
    inputs, weight = call.argument(0, "input"), call.argument(1, "weight")
    groups, (first, second, *kernel) = call.argument(6, "groups", default=1), _weight_axes(trace, weight)
    axes, at = trace.axes(inputs), inputs.ndim - len(kernel) - 1
    for axis in (*kernel, *axes[at + 1 :]):
        axis.keep_whole()
    channels, is_transposed = axes[at], "transpose" in call.name
    if 1 < groups == channels.size:
        # It is depthwise, so each channel has filters of its own.
        second.keep_whole()
        made = Axis.of([(channels, call.outputs[0].shape[at] // groups)])
        trace.join(first, channels if is_transposed else made)
    else:
        # The number of groups stays, and all of them lose the same channels.
        each = Axis(first.size // groups)
        trace.join(first, _repeated(each, groups))
        taken, made = (first, _repeated(second, groups)) if is_transposed else (_repeated(second, groups), first)
        trace.feed(trace.join(channels, taken), weight)
        trace.written.append(made)
    if (bias := call.argument(2, "bias")) is not None:
        trace.join(made, *trace.axes(bias))
    return [[*axes[:at], made, *whole(call.outputs[0].shape[at + 1 :])]]


def _embedding(trace: Trace, call: Operation) -> list[list[Axis]]:
    tokens, channels = _weight_axes(trace, call.argument(1, "weight"))
    tokens.keep_whole()
    trace.block(trace.axes(call.argument(0, "input")), "looks up tokens that are worked out from channels")
    return [[*whole(call.outputs[0].shape[:-1]), _write(trace, channels, None)]]


def _channelwise(trace: Trace, call: Operation, channels: list[Axis]) -> list[list[Axis]]:
    """Every other argument has a value for each of those channels, or one for all."""
    for own in call.inputs[1:]:
        if own.numel() > 1:
            for axis, match in zip(channels, trace.axes(own), strict=True):
                trace.join(axis, match)
    name, layer = trace.layers[-1]
    if isinstance(layer, _NORMS):
        for axis, match in zip(channels, trace.norms.setdefault(name, channels), strict=True):
            trace.join(axis, match)
    return [trace.axes(call.inputs[0])]


def _by_channel(trace: Trace, call: Operation) -> list[list[Axis]]:
    return _channelwise(trace, call, trace.axes(call.inputs[0])[1:2])


def _layer_norm(trace: Trace, call: Operation) -> list[list[Axis]]:
    return _channelwise(trace, call, trace.axes(call.inputs[0])[-len(call.argument(1, "normalized_shape")) :])


def _group_norm(trace: Trace, call: Operation) -> list[list[Axis]]:
    name, layer = trace.layers[-1]
    if (groups := call.argument(1, "num_groups")) > 1:
        owner = name if isinstance(layer, nn.GroupNorm) else None
        trace.group_norms.append(Normalised(trace.axes(call.inputs[0])[1], groups, trace.place, owner))
    return _by_channel(trace, call)


def _gates(trace: Trace, inputs: Axis, hidden: Axis, weights: Sequence[Tensor]) -> None:
    """One recurrent layer in one direction. Its rows are the hidden channels, once for each gate."""
    for weight, taken in zip(weights[:2], (inputs, hidden), strict=True):
        trace.feed(trace.join(taken, _weight_axes(trace, weight)[1]), weight)
    rows = _repeated(_write(trace, hidden, None), len(weights[0]) // hidden.size)
    trace.join(rows, *(trace.axes(weight)[0] for weight in weights))


def _recurrent(trace: Trace, call: Operation) -> list[list[Axis]]:
    # A packed sequence has its batch sizes as the second argument.
    is_packed = not isinstance(call.args[3], bool)
    states, weights, has_biases, depth, _, _, is_bidirectional = call.args[1 + is_packed : 8 + is_packed]
    directions, each = 1 + is_bidirectional, 2 + 2 * has_biases
    if len(weights) != depth * directions * each:
        raise CannotNarrow(f"{trace.place} has a proj_size")
    *others, inputs = trace.axes(call.args[0])
    hidden = trace.join(*(trace.axes(state)[-1] for state in trees.tensors(states)))
    for axis in (*others, *(axis for state in trees.tensors(states) for axis in trace.axes(state)[:-1])):
        axis.keep_whole()
    both = _repeated(hidden, directions)
    for number in range(depth * directions):
        _gates(trace, inputs if number < directions else both, hidden, weights[number * each : (number + 1) * each])
    return [[*others, both], *([*whole(state.shape[:-1]), hidden] for state in call.outputs[1:])]


def _cell(trace: Trace, call: Operation) -> list[list[Axis]]:
    inputs, states = trace.axes(call.args[0]), [trace.axes(state) for state in trees.tensors(call.args[1])]
    batch = trace.join(inputs[0], *(state[0] for state in states))
    hidden = trace.join(*(state[1] for state in states))
    _gates(trace, inputs[1], hidden, trees.tensors(call.args[2:]))
    return [[batch, hidden] for _ in call.outputs]


_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
RULES: dict[str, Rule] = {
    "linear": _linear,
    "embedding": _embedding,
    "embedding_bag": _embedding,
    "group_norm": _group_norm,
    **{f"conv{kind}{dims}d": _convolution for kind in ("", "_transpose") for dims in (1, 2, 3)},
    **dict.fromkeys(("batch_norm", "instance_norm", "prelu"), _by_channel),
    **dict.fromkeys(("layer_norm", "rms_norm"), _layer_norm),
    **dict.fromkeys(_RECURRENT, _recurrent),
    **{f"{name}_cell": _cell for name in _RECURRENT},
}
