"""One trainable parameter across a chunk of clients, stored dense or factored as its uses allow."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from fedplat.clients.engines.batched.optimizer import Product, StepRule
from fedplat.clients.engines.batched.products import add_rows
from fedplat.clients.engines.batched.weight_forms import DenseWeight, FactoredWeight, factored_rows, first
from fedplat.core.updates import Deltas, DenseDeltas, Measurable
from fedplat.core.work import clip_factor

#: Autograd calls backward only if some input wants a gradient, and a first layer's data does not.
_WANTS_GRADIENT = torch.empty(0, requires_grad=True)


class ChunkParameter:
    """Starts factored if its first use is as a linear layer's weight and few rows are to come.

    Any other use, or more rows than were foreseen, turns it into a full copy for each client.
    """

    def __init__(self, start: Tensor, rule: StepRule, batches_of_first: float, own: Tensor | None = None) -> None:
        """`batches_of_first` is the width of all the chunk's steps together, in widths of its first step.

        With `own`, each client begins at its row of that, which is trained in place. The pull is still toward `start`.
        """
        self._start, self._rule, self._batches = start.contiguous(), rule, batches_of_first
        self._storage: DenseWeight | FactoredWeight | None = None
        if own is not None:
            self._storage = DenseWeight(self._start, rule, own)
        self._leaf: Tensor | None = None
        self.products: list[Product] = []
        #: What it got as a linear layer's bias, which autograd does not follow.
        self._as_bias: Tensor | None = None
        #: The rows that were read of it as an embedding's table, and the errors of those.
        self.lookups: list[tuple[Tensor, Tensor]] = []
        #: What is added to each client's every step. Only a full copy can take that.
        self.push: Tensor | None = None

    @property
    def storage(self) -> DenseWeight | FactoredWeight:
        return self._storage or self._dense()

    def _dense(self) -> DenseWeight:
        if not isinstance(self._storage, DenseWeight):
            self._storage = self._storage.to_dense() if self._storage else DenseWeight(self._start, self._rule)
        return self._storage

    def keep_channels_last(self) -> None:
        """For a convolution's kernels. It has no effect once the parameter has been used."""
        if self._storage is None:
            self._start = self._start.movedim(1, -1).contiguous().movedim(-1, 1)

    def values(self, active: int) -> Tensor:
        """Those of the clients still training, for a use that passes on its own gradient."""
        return first(self._dense().values, active)

    def add_as_bias(self, errors: Tensor) -> None:
        if self._as_bias is None:
            self._as_bias = self._start.new_zeros(errors.shape[0], errors.shape[2])
        add_rows(self._rule.kernels, errors, self._as_bias)

    def look_up(self, rows: Tensor) -> Tensor:
        """These rows of the clients' tables, which lie end to end."""
        vectors: Tensor = _LookUp.apply(rows, _WANTS_GRADIENT, self)  # type: ignore[no-untyped-call]
        return vectors

    def tensor(self, active: int) -> Tensor:
        """The values of the clients still training, for autograd to follow."""
        if self._leaf is None:
            self._leaf = self.values(active).detach().requires_grad_()
        return self._leaf

    def linear(self, inputs: Tensor, bias: ChunkParameter | None) -> Tensor:
        """Each client's (rows, features) of `inputs`, times the transpose of its weight, plus its bias."""
        if self._storage is None and self.push is None and self._rule.is_linear:
            rows = round(inputs.shape[1] * self._batches)
            if rows <= factored_rows(*self._start.shape):
                self._storage = FactoredWeight(self._start, self._rule, rows)
        outputs: Tensor = _Linear.apply(inputs, _WANTS_GRADIENT, self, bias)  # type: ignore[no-untyped-call]
        return outputs

    def step(self, active: int) -> None:
        """Apply what the backward pass left. As in torch.optim, a parameter that it did not reach stays."""
        if self.lookups and self._rule.is_plain and self.push is None:
            # Only the rows that were read change.
            self._add_lookups(self.values(active))
        gradient = self._autograds(active)
        if isinstance(self._storage, FactoredWeight) and self._storage.has_room(self.products):
            if self.products:
                self._storage.step(active, self.products)
        elif self.products or gradient is not None:
            if self.push is not None:
                gradient = self.push[:active] if gradient is None else gradient + self.push[:active]
            self._dense().step(active, self.products, gradient)
        self._leaf, self._as_bias, self.products = None, None, []

    def take_gradient(self, active: int) -> Tensor | None:
        """In place of `step`: all that the backward pass left, with the algorithm's terms, for each client."""
        gradient = self._autograds(active)
        if self.products or gradient is not None:
            values, lr = self.values(active), self._rule.lr[:active].view(-1, *[1] * self._start.ndim)
            whole = self._dense().whole_gradient(active, self.products, gradient)
            if self._leaf is not None and whole is self._leaf.grad:
                # It is changed in place from here on, and autograd may have left the same memory to others.
                whole = whole.clone()
            if self.push is not None:
                whole += self.push[:active]
            pull = self._rule.clipped_pull
            gradient = whole.addcmul_(values - self._start, lr, value=-pull) if pull else whole
        self._leaf, self._as_bias, self.products = None, None, []
        return gradient

    def _add_lookups(self, tables: Tensor) -> None:
        while self.lookups:
            rows, errors = self.lookups.pop()
            tables.view(-1, tables.shape[2]).index_add_(0, rows.flatten(), errors.flatten(0, -2))

    def _autograds(self, active: int) -> Tensor | None:
        gradient = None if self._leaf is None else self._leaf.grad
        if self.lookups:
            gradient = torch.zeros_like(self.values(active)) if gradient is None else gradient.clone()
            self._add_lookups(gradient)
        if self._as_bias is None:
            return gradient
        return self._as_bias if gradient is None else gradient + self._as_bias


def clipped_step(parameters: Iterable[ChunkParameter], lr: Tensor, clip_norm: float) -> None:
    """Step the first clients, one for each of `lr`, with each one's whole gradient scaled down to `clip_norm`."""
    taken = ((parameter, parameter.take_gradient(len(lr))) for parameter in parameters)
    steps = [(parameter, step) for parameter, step in taken if step is not None]
    squares = sum((step.reshape(len(lr), -1).square().sum(1) for _, step in steps), torch.zeros_like(lr))
    # These are steps, which have the rate in them.
    factors = clip_factor(squares.sqrt() / lr.clamp(min=1e-30), clip_norm)
    for parameter, step in steps:
        parameter._dense().step(len(lr), [], step.mul_(factors.view(-1, *[1] * (step.ndim - 1))))


class _Linear(torch.autograd.Function):
    """A linear layer whose backward pass keeps the two factors of the weight's gradient, and not their product."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, _: Tensor, weight: ChunkParameter, bias: ChunkParameter | None) -> Tensor:
        ctx.parameters = weight, bias
        ctx.save_for_backward(inputs)
        return weight.storage.forward(inputs, None if bias is None else bias.values(inputs.shape[0]))

    @staticmethod
    def backward(ctx: Any, errors: Tensor) -> tuple[Tensor | None, None, None, None]:
        (weight, bias), errors = ctx.parameters, errors.contiguous()
        weight.products.append((ctx.saved_tensors[0], errors))
        if bias is not None:
            bias.add_as_bias(errors)
        return (weight.storage.backward(errors) if ctx.needs_input_grad[0] else None), None, None, None


class _LookUp(torch.autograd.Function):
    """An embedding whose backward pass keeps the rows' errors, and forms no gradient of the whole table."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, _: Tensor, table: ChunkParameter) -> Tensor:
        ctx.table, ctx.rows = table, rows
        return torch.embedding(table.values(len(rows)).flatten(0, 1), rows).detach()

    @staticmethod
    def backward(ctx: Any, errors: Tensor) -> tuple[None, None, None]:
        ctx.table.lookups.append((ctx.rows, errors))
        return None, None, None


class ParameterDeltas(Protocol):
    """One parameter's deltas."""

    def bound(self) -> Tensor:
        """For each client, a number that is finite only if its delta is."""

    def weighted_sum(self, weights: Tensor) -> Tensor: ...

    def dense(self) -> Tensor: ...

    def norms(self, rows: Sequence[int], factors: Tensor | None) -> Tensor: ...


def joined(pieces: Sequence[ParameterDeltas], sizes: Sequence[int], losses: Tensor) -> Deltas:
    """`sizes` has an entry for each piece, and `losses` one for each client."""
    return JoinedDeltas(pieces, sizes) if pieces else DenseDeltas(losses.new_zeros(len(losses), 0))


@dataclass
class JoinedDeltas(Measurable):
    """The deltas of each parameter, side by side in the order of the layout."""

    pieces: Sequence[ParameterDeltas]
    sizes: Sequence[int]

    def finite(self) -> Tensor:
        quick = torch.stack([piece.bound() for piece in self.pieces]).isfinite().all(0)
        return quick if quick.all() else DenseDeltas(self.dense()).finite()

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return torch.cat([piece.weighted_sum(weights) for piece in self.pieces])

    def dense(self) -> Tensor:
        return torch.cat([piece.dense() for piece in self.pieces], dim=1)

    @property
    def are_norms_cheap(self) -> bool:
        return all(isinstance(piece, DenseDeltas) for piece in self.pieces)

    def norms(self, rows: Sequence[int], factors: Tensor | None) -> Tensor:
        split = [None] * len(self.pieces) if factors is None else factors.split(list(self.sizes))
        each = [piece.norms(rows, own) for piece, own in zip(self.pieces, split, strict=True)]
        norms: Tensor = torch.stack(each).norm(dim=0)
        return norms
