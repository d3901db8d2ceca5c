"""Recurrent layers. recurrent.c does an LSTM's or a GRU's time steps. Else each is one product for all clients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fedplat.clients.engines.batched.client_tensor import ChunkStep, NotBatchable, PerClient
from fedplat.clients.engines.batched.dropout import drop
from fedplat.clients.engines.batched.parameters import WANTS_GRADIENT
from fedplat.clients.engines.batched.structures import are_float32, call, packed, per_client

#: The hidden state, and an LSTM's cell state, each as (clients, batch, width).
State = tuple[Tensor, ...]


def _lstm(given: Tensor, held: Tensor, state: State) -> State:
    enter, forget, candidate, leave = (given + held).chunk(4, -1)
    cell = forget.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell


def _gru(given: Tensor, held: Tensor, state: State) -> State:
    (given_reset, given_keep, given_new), (held_reset, held_keep, held_new) = given.chunk(3, -1), held.chunk(3, -1)
    candidate = (given_new + (given_reset + held_reset).sigmoid() * held_new).tanh()
    return (candidate.lerp(state[0], (given_keep + held_keep).sigmoid()),)


_CELLS: dict[str, Callable[[Tensor, Tensor, State], State]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda given, held, state: ((given + held).tanh(),),
    "rnn_relu": lambda given, held, state: ((given + held).relu(),),
}


class _Steps(torch.autograd.Function):
    """Gives every hidden state, from the first on, and the last cell state. A GRU's `cell` is only passed through."""

    @staticmethod
    def forward(
        ctx: Any, given: Tensor, hidden: Tensor, cell: Tensor, _: Tensor, step: ChunkStep, within: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        assert step.kernels is not None
        (clients, time, batch, outputs), width = given.shape, hidden.shape[2]
        ctx.parameters = [step.parameters.get(id(tensor)) for tensor in within]
        stacks = [
            own.values(clients) if own else step.stacked(t) for own, t in zip(ctx.parameters, within, strict=True)
        ]
        (weights, w_client), (biases, b_client) = map(per_client, (*stacks, None)[:2])
        hiddens, cells = (given.new_empty(clients, time + 1, batch, width) for _ in range(2))
        hiddens[:, 0], cells[:, 0], kept = hidden, cell, given.new_empty(clients, time, batch, 4 * width)
        ctx.sizes, ctx.kernels = (clients, time, batch, width, outputs // width, w_client, b_client), step.kernels
        tensors = given.contiguous(), weights, biases, hiddens, cells, kept
        call(step.kernels.library.recurrent_forward, *ctx.sizes, *tensors, *[None] * 5)
        ctx.save_for_backward(*tensors[1:])
        return hiddens, cells[:, -1].clone() if outputs == 4 * width else cell.clone()

    @staticmethod
    def backward(ctx: Any, d_hiddens: Tensor, d_cell: Tensor) -> tuple[Tensor | None, ...]:
        (clients, time, batch, width, gates, _, _), hiddens = ctx.sizes, ctx.saved_tensors[2]
        d_given, d_state = hiddens.new_empty(clients, time, batch, gates * width), hiddens.new_zeros(d_cell.shape)
        d_held = d_given if gates == 4 else torch.empty_like(d_given)
        errors = d_hiddens.contiguous(), d_given, d_held, d_state, d_cell.clone(memory_format=torch.contiguous_format)
        ctx.kernels.library.recurrent_backward(packed(*ctx.sizes, None, *ctx.saved_tensors, *errors))
        weight, bias = (*ctx.parameters, None)[:2]
        if weight:
            weight.products.append((hiddens[:, :-1].flatten(1, 2).contiguous(), d_held.flatten(1, 2)))
        if bias:
            bias.add_as_bias(d_held.flatten(1, 2))
        return d_given, d_state, errors[-1], None, None, None


def _run(step: ChunkStep, kind: str, given: Tensor, state: State, within: Sequence[Tensor]) -> tuple[Tensor, State]:
    """Each time step's hidden state, and the last state. `within` has the weight that reads the state, and any bias."""
    is_plain = all(id(tensor) in step.parameters or step.is_frozen(tensor) for tensor in within)
    if step.kernels and kind in ("lstm", "gru") and is_plain and are_float32(given, *state, *within):
        hiddens, cell = _Steps.apply(given, state[0], state[-1], WANTS_GRADIENT, step, within)  # type: ignore[no-untyped-call]
        return hiddens[:, 1:], (hiddens[:, -1], cell)[: len(state)]
    hidden = []
    for now in given.unbind(1):
        state = _CELLS[kind](now, step.linear(state[0], *within), state)
        hidden.append(state[0])
    return torch.stack(hidden, 1), state


def recurrent(
    step: ChunkStep, func: Callable[..., Any], input: Tensor, first: Any, weights: Sequence[Tensor], *options: Any
) -> Any:
    if not isinstance(weights, list | tuple):
        raise NotBatchable("it takes a packed sequence")
    has_biases, layers, dropout, is_training, both_ways, batch_first = options
    each = len(weights) // (layers * (1 + both_ways))
    if each != 2 + 2 * has_biases:
        raise NotBatchable("it has a projection")
    firsts = [step.stacked(part) for part in (first if func.__name__ == "lstm" else [first])]
    # As (clients, time, batch, features).
    values, lasts = step.stacked(input).transpose(1, 1 + batch_first), list[State]()
    for layer in range(layers):
        outputs = []
        for backwards in range(1 + both_ways):
            place = len(lasts)
            into, within, *biases = weights[each * place : each * (place + 1)]
            given = step.linear(values.flip(1) if backwards else values, into, *biases[:1])
            first_state = tuple(part[:, place] for part in firsts)
            hidden, state = _run(step, func.__name__, given, first_state, (within, *biases[1:]))
            outputs.append(hidden.flip(1) if backwards else hidden)
            lasts.append(state)
        mask = step.mask(dropout * (is_training and layer + 1 < layers))
        values = drop(
            step.kernels, mask, (torch.cat(outputs, -1) if both_ways else outputs[0]).transpose(1, 2)
        ).transpose(1, 2)
    finals = (torch.stack(parts, 1) for parts in zip(*lasts, strict=True))
    return tuple(map(PerClient, (values.transpose(1, 1 + batch_first), *finals)))
