"""Recurrent layers, a time step at a time. Each step is one product for all clients, each with its own weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedplat.clients.engines.batched.client_tensor import ChunkStep, NotBatchable, PerClient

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
            given = step.linear(values, into, *biases[:1]).unbind(1)
            state, hidden = tuple(part[:, place] for part in firsts), []
            for now in given[:: -1 if backwards else 1]:
                state = _CELLS[func.__name__](now, step.linear(state[0], within, *biases[1:]), state)
                hidden.append(state[0])
            outputs.append(torch.stack(hidden[:: -1 if backwards else 1], 1))
            lasts.append(state)
        values = functional.dropout(torch.cat(outputs, -1), dropout, is_training and layer + 1 < layers)
    finals = (torch.stack(parts, 1) for parts in zip(*lasts, strict=True))
    return tuple(map(PerClient, (values.transpose(1, 1 + batch_first), *finals)))
