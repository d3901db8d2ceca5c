"""Two ways to store one parameter for a chunk of clients while they train: dense, or factored.

The engine folds -lr into each client's loss, so the "errors" and gradients here are ready-made steps. Clients
are sorted by their number of steps, so those still training are always the first few.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedplat.clients.engines.batched.native import Kernels
from fedplat.clients.engines.batched.products import product
from fedplat.core.updates import DenseDeltas
from fedplat.core.work import Training

#: A linear layer's inputs and the errors at its outputs, each as (clients, rows, features).
Product = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class StepRule:
    """The optimiser for a chunk: a rate for each client, and the settings that all share."""

    lr: Tensor
    momentum: float
    weight_decay: float
    pull: float
    #: Adam's settings and rates. It scales its own steps, so `lr` is then 1.
    adam: tuple[Training, Tensor] | None = None
    kernels: Kernels | None = None
    #: Whether each step's gradients are formed in full before they are applied, as clipping needs.
    is_clipped: bool = False
    #: The pull is then part of the gradient that is clipped, and `pull` is 0.
    clipped_pull: float = 0.0

    @property
    def shrinks(self) -> bool:
        return bool(self.weight_decay or self.pull)


class DenseWeight:
    """A full copy of the parameter for each client."""

    def __init__(self, start: Tensor, rule: StepRule, values: Tensor | None = None) -> None:
        self._start, self._rule = start, rule
        self.values = start.expand(len(rule.lr), *start.shape).clone() if values is None else values
        self.velocity: Tensor | None = None
        self._moments: Tensor | None = None
        self._steps = 0

    def forward(self, inputs: Tensor) -> Tensor:
        return product(self._rule.kernels, inputs, self.values[: len(inputs)].mT)

    def backward(self, errors: Tensor) -> Tensor:
        return product(self._rule.kernels, errors, self.values[: len(errors)])

    def step(self, active: int, products: Sequence[Product], gradient: Tensor | None) -> None:
        rule = self._rule
        target = values = self.values[:active]
        if rule.momentum:
            if self.velocity is None:
                self.velocity = torch.zeros_like(self.values)
            target = self.velocity[:active].mul_(rule.momentum)
        elif rule.adam:
            target = torch.zeros_like(values)
        if rule.pull and target is values and not rule.weight_decay:
            values.lerp_(self._start, (rule.pull * rule.lr[:active]).view(-1, *[1] * self._start.ndim))
        elif rule.shrinks:
            shrink = values * rule.weight_decay
            if rule.pull:
                shrink += (values - self._start).mul_(rule.pull)
            target.addcmul_(shrink, rule.lr[:active].view(-1, *[1] * self._start.ndim), value=-1)
        # The gradient goes straight into the weights, and is never stored.
        self.add_products(target, products)
        if gradient is not None:
            target += gradient
        if rule.momentum:
            values += target
        elif rule.adam:
            settings, lr = rule.adam
            self._steps += 1
            if self._moments is None:
                self._moments = self.values.new_zeros(2, *self.values.shape)
            step = settings.adam_step(self._moments[0, :active], self._moments[1, :active], target, self._steps)
            rates = lr[:active].view(-1, *[1] * self._start.ndim)
            if settings.decoupled_decay:
                values *= 1 - rates * settings.decoupled_decay
            values.addcmul_(step, rates)

    def add_products(self, target: Tensor, products: Sequence[Product]) -> None:
        if len(products) > 2:
            # A recurrent layer has one for each time step.
            products = [(torch.cat([own[0] for own in products], 1), torch.cat([own[1] for own in products], 1))]
        for inputs, errors in products:
            product(self._rule.kernels, errors.mT, inputs, target)

    def finish(self) -> DenseDeltas:
        return DenseDeltas(self.values.sub_(self._start).reshape(len(self.values), -1))


class FactoredWeight:
    """A linear layer's weight as the shared start W0, plus what each client has seen.

    Under SGD a client's weight stays (1 + a) W0 + sum over rows r of c_r error_r input_r'. While the rows are
    few, one large product with W0 and a small correction replace a product with each client's own copy.
    Momentum, weight decay and the proximal pull only change a and c. Without them a = 0 and c = 1.
    """

    def __init__(self, start: Tensor, rule: StepRule, capacity: int) -> None:
        clients, (outputs, inputs) = len(rule.lr), start.shape
        self._start, self._rule = start, rule
        self._rows = 0
        self._is_ragged = False
        self._inputs = start.new_empty(clients, capacity, inputs)
        self._errors = start.new_empty(clients, capacity, outputs)
        # Column 0 is a, and the rest are c. The velocity has the same form as the change in the weight.
        plain = not (rule.momentum or rule.shrinks)
        self._shares = None if plain else start.new_zeros(clients, 1 + capacity)
        self._velocity = start.new_zeros(clients, 1 + capacity)

    def has_room(self, products: Sequence[Product]) -> bool:
        return self._rows + sum(inputs.shape[1] for inputs, _ in products) <= self._inputs.shape[1]

    def forward(self, inputs: Tensor) -> Tensor:
        return self._apply(inputs, self._start.mT, self._inputs, self._errors)

    def backward(self, errors: Tensor) -> Tensor:
        return self._apply(errors, self._start, self._errors, self._inputs)

    def _apply(self, values: Tensor, shared: Tensor, near: Tensor, far: Tensor) -> Tensor:
        active, rows = len(values), self._rows
        result = values.new_empty(active, values.shape[1], shared.shape[1])
        torch.mm(values.flatten(0, 1), shared, out=result.flatten(0, 1))
        if rows:
            overlap = product(self._rule.kernels, values, near[:active, :rows].mT).float()
            if self._shares is not None:
                result.addcmul_(result, self._shares[:active, None, :1])
                overlap *= self._shares[:active, None, 1 : 1 + rows]
            product(self._rule.kernels, overlap, far[:active, :rows], result)
        return result

    def step(self, active: int, products: Sequence[Product]) -> None:
        before = self._rows
        for pair in products:
            end = self._rows + pair[0].shape[1]
            for store, new in zip((self._inputs, self._errors), pair, strict=True):
                store[:active, self._rows : end] = new
                if active < len(store):
                    store[active:, self._rows : end] = 0
                    self._is_ragged = True
            self._rows = end
        if self._shares is not None:
            rule, shares = self._rule, self._shares[:active]
            lr = rule.lr[:active, None]
            velocity = self._velocity[:active].mul_(rule.momentum)
            velocity -= lr * (rule.weight_decay + rule.pull) * shares
            velocity[:, :1] -= lr * rule.weight_decay
            velocity[:, 1 + before : 1 + self._rows] = 1
            shares += velocity

    def to_dense(self) -> DenseWeight:
        dense = DenseWeight(self._start, self._rule, self._expand(self._shares).add_(self._start))
        if self._rule.momentum:
            dense.velocity = self._expand(self._velocity)
        return dense

    def _expand(self, shares: Tensor | None) -> Tensor:
        inputs, errors = self._inputs[:, : self._rows], self._errors[:, : self._rows]
        if shares is None:
            return torch.bmm(errors.mT, inputs)
        weighted = errors * shares[:, 1 : 1 + self._rows, None]
        return torch.bmm(weighted.mT, inputs).addcmul_(shares[:, :1, None], self._start)

    def finish(self) -> FactoredWeight:
        return self

    def bound(self) -> Tensor:
        # No entry of a product exceeds the product of its factors' norms.
        bound: Tensor = torch.linalg.vector_norm(self._inputs[:, : self._rows], dim=(1, 2))
        bound *= torch.linalg.vector_norm(self._errors[:, : self._rows], dim=(1, 2))
        if self._shares is not None:
            bound *= self._shares.abs().amax(1)
        return bound

    def weighted_sum(self, weights: Tensor) -> Tensor:
        shares = weights[:, None] if self._shares is None else weights[:, None] * self._shares[:, 1 : 1 + self._rows]
        errors = (self._errors[:, : self._rows] * shares[:, :, None]).flatten(0, 1)
        inputs = self._inputs[:, : self._rows].flatten(0, 1)
        if self._is_ragged and errors.is_cpu:
            # A client that has finished leaves rows of zeros, and so does padding.
            used = errors.abs().amax(1).nonzero()[:, 0]
            errors, inputs = errors.index_select(0, used), inputs.index_select(0, used)
        total = errors.mT @ inputs
        if self._shares is not None:
            total.addcmul_(self._start, weights @ self._shares[:, 0])
        return total.flatten()

    def dense(self) -> Tensor:
        return self._expand(self._shares).flatten(1)

    def norms(self, rows: Sequence[int], factors: Tensor | None) -> Tensor:
        chosen = torch.tensor(rows, device=self._start.device)
        inputs, errors = (own[:, : self._rows].index_select(0, chosen) for own in (self._inputs, self._errors))
        if self._shares is None:
            return product_norms(errors, inputs, factors)
        shares = self._shares[chosen]
        errors *= shares[:, 1 : 1 + self._rows, None]
        if not self._rule.weight_decay:
            return product_norms(errors, inputs, factors)
        deltas = torch.bmm(errors.mT, inputs).addcmul_(shares[:, :1, None], self._start)
        return DenseDeltas(deltas.flatten(1)).norms(range(len(rows)), factors)


def product_norms(errors: Tensor, inputs: Tensor, factors: Tensor | None) -> Tensor:
    """The norm of each client's errors' x inputs, with each entry times its factor.

    While the rows are few, the overlaps between them give it with less arithmetic than the product takes.
    """
    (clients, rows, outputs), width = errors.shape, inputs.shape[2]
    if factors is not None or rows * (outputs + width) > outputs * width:
        return DenseDeltas(torch.bmm(errors.mT, inputs).flatten(1)).norms(range(clients), factors)
    return torch.bmm(errors, errors.mT).mul_(torch.bmm(inputs, inputs.mT)).sum((1, 2)).clamp_(min=0).sqrt_()


def factored_rows(outputs: int, inputs: int) -> int:
    """The most rows at which the factored form is the faster one. A copy for each client is bound by memory."""
    return int(2.5 * outputs * inputs / (outputs + inputs))
