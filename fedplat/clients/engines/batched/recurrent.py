"""Recurrent layers. recurrent.c does an LSTM's or a GRU's. Otherwise each time step is one product for all clients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fedplat.clients.engines.batched.client_tensor import ChunkStep, NotBatchable, PerClient
from fedplat.clients.engines.batched.dropout import drop
from fedplat.clients.engines.batched.native import Kernels
from fedplat.clients.engines.batched.structures import are_float32, call, per_client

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


class _Layer(torch.autograd.Function):
    """Gives every hidden state, from the first on, and the last cell state. A GRU has only a stand-in for that."""

    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, x: Tensor, hidden: Tensor, cell: Tensor, *parameters: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        (clients, time, batch, _), width = x.shape, hidden.shape[2]
        ctx.parameters = list(map(per_client, parameters))
        ctx.shapes = [own if own is None else own.shape for own in parameters]
        ctx.kernels, ctx.sizes = kernels, (*x.shape, width, gates := ctx.shapes[0][1] // width)
        hiddens, cells = (x.new_empty(clients, time + 1, batch, width) for _ in range(2))
        hiddens[:, 0], cells[:, 0] = hidden, cell
        tensors = x.contiguous(), hiddens, cells, x.new_empty(clients, time, batch, 4 * width)
        fields = (field for own in ctx.parameters for field in (*own, None))
        call(kernels.library.recurrent_forward, *ctx.sizes, *fields, *tensors, *[None] * 4)
        ctx.save_for_backward(*tensors)
        return hiddens, cells[:, -1 if gates == 4 else 0].clone()

    @staticmethod
    def backward(ctx: Any, d_hiddens: Tensor, d_cell: Tensor) -> tuple[Tensor | None, ...]:
        x, wanted = ctx.saved_tensors[0], ctx.needs_input_grad
        gradients = [x.new_empty(shape) if wants else None for shape, wants in zip(ctx.shapes, wanted[4:], strict=True)]
        fields = (field for own, gradient in zip(ctx.parameters, gradients, strict=True) for field in (*own, gradient))
        states = x.new_zeros(d_cell.shape), d_cell.clone(memory_format=torch.contiguous_format)
        errors = torch.empty_like(x) if wanted[1] else None, *states
        call(
            ctx.kernels.library.recurrent_backward,
            *ctx.sizes,
            *fields,
            *ctx.saved_tensors,
            d_hiddens.contiguous(),
            *errors,
        )
        return None, *errors, *gradients


def _run(step: ChunkStep, kind: str, x: Tensor, state: State, parameters: Sequence[Tensor]) -> tuple[Tensor, State]:
    """One layer in one direction: each time step's hidden state, and the last state."""
    into, within, *biases = parameters
    fits = x.shape[3] == into.shape[1] and all(own.shape[1:] == (x.shape[2], within.shape[1]) for own in state)
    if step.kernels and kind in ("lstm", "gru") and fits and are_float32(x, *state, *parameters):
        stacks = (*map(step.stacked, parameters), None, None)[:4]
        hiddens, cell = _Layer.apply(step.kernels, x, state[0], state[-1], *stacks)  # type: ignore[no-untyped-call]
        return hiddens[:, 1:], (hiddens[:, -1], cell)[: len(state)]
    hidden = []
    for now in step.linear(x, into, *biases[:1]).unbind(1):
        state = _CELLS[kind](now, step.linear(state[0], within, *biases[1:]), state)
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
            own, first_state = weights[each * place : each * (place + 1)], tuple(part[:, place] for part in firsts)
            hidden, state = _run(step, func.__name__, values.flip(1) if backwards else values, first_state, own)
            outputs.append(hidden.flip(1) if backwards else hidden)
            lasts.append(state)
        mask = step.mask(dropout * (is_training and layer + 1 < layers))
        values = drop(
            step.kernels, mask, (torch.cat(outputs, -1) if both_ways else outputs[0]).transpose(1, 2)
        ).transpose(1, 2)
    finals = (torch.stack(parts, 1) for parts in zip(*lasts, strict=True))
    return tuple(map(PerClient, (values.transpose(1, 1 + batch_first), *finals)))
