"""One trainable parameter across a chunk of clients, in whichever form its uses allow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedplat.clients.batched.forms import Factored, Product, Stacked, StepRule, factored_rows
from fedplat.core.updates import Deltas


class ChunkParameter:
    """Starts factored if its first use is as a linear layer's weight and few rows are to come.

    Any other use, or more rows than were foreseen, turns it into a full copy for each client.
    """

    def __init__(self, start: Tensor, rule: StepRule, batches_of_first: float) -> None:
        """`batches_of_first` is the width of all the chunk's steps together, in widths of its first step."""
        self._start, self._rule, self._batches = start, rule, batches_of_first
        self._form: Stacked | Factored | None = None
        self._leaf: Tensor | None = None
        self.products: list[Product] = []
        #: What is added to each client's every step. Only a full copy can take that.
        self.push: Tensor | None = None

    @property
    def form(self) -> Stacked | Factored:
        return self._form or self._stacked()

    def _stacked(self) -> Stacked:
        if not isinstance(self._form, Stacked):
            self._form = self._form.to_stacked() if self._form else Stacked(self._start, self._rule)
        return self._form

    def tensor(self, active: int) -> Tensor:
        """The values of the clients still training, for autograd to follow."""
        if self._leaf is None:
            self._leaf = self._stacked().values[:active].detach().requires_grad_()
        return self._leaf

    def linear(self, inputs: Tensor) -> Tensor:
        """Each client's (rows, features) of `inputs`, times the transpose of its weight."""
        if self._form is None and self.push is None and not self._rule.adam:
            rows = round(inputs.shape[1] * self._batches)
            if rows <= factored_rows(*self._start.shape):
                self._form = Factored(self._start, self._rule, rows)
        # Autograd calls backward only if some input wants a gradient, and a first layer's data does not.
        wants_gradient = inputs.new_empty(0, requires_grad=True)
        outputs: Tensor = _Linear.apply(inputs, wants_gradient, self)  # type: ignore[no-untyped-call]
        return outputs

    @torch.no_grad()
    def step(self, active: int) -> None:
        """Apply what the backward pass left. As in torch.optim, a parameter that it did not reach stays."""
        gradient = None if self._leaf is None else self._leaf.grad
        if isinstance(self._form, Factored) and self._form.has_room(self.products):
            if self.products:
                self._form.step(active, self.products)
        elif self.products or gradient is not None:
            if self.push is not None:
                gradient = self.push[:active] if gradient is None else gradient + self.push[:active]
            self._stacked().step(active, self.products, gradient)
        self._leaf, self.products = None, []


class _Linear(torch.autograd.Function):
    """A linear layer whose backward pass keeps the two factors of the weight's gradient, and not their product."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, wants_gradient: Tensor, parameter: ChunkParameter) -> Tensor:
        ctx.parameter = parameter
        ctx.save_for_backward(inputs)
        return parameter.form.forward(inputs)

    @staticmethod
    def backward(ctx: Any, errors: Tensor) -> tuple[Tensor | None, None, None]:
        errors = errors.contiguous()
        ctx.parameter.products.append((ctx.saved_tensors[0].detach(), errors))
        return (ctx.parameter.form.backward(errors) if ctx.needs_input_grad[0] else None), None, None


@dataclass
class JoinedDeltas:
    """The deltas of each parameter, side by side in the order of the layout."""

    pieces: Sequence[Deltas]

    def finite(self) -> Tensor:
        return torch.stack([piece.finite() for piece in self.pieces]).all(0)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return torch.cat([piece.weighted_sum(weights) for piece in self.pieces])

    def dense(self) -> Tensor:
        return torch.cat([piece.dense() for piece in self.pieces], dim=1)
