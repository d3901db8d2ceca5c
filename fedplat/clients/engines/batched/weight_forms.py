"""Two ways to store one parameter for a chunk of clients while they train: dense, or factored.

The engine folds -lr into each client's loss, so the "errors" and gradients here are ready-made steps. Clients
are sorted by their number of steps, so those still training are always the first few.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fedplat.clients.engines.batched.optimizer import Product, StepRule
from fedplat.clients.engines.batched.products import product, shared_product
from fedplat.core.updates import DenseDeltas


def first(stack: Tensor, count: int) -> Tensor:
    """In most steps all clients are still training, and a slice would cost more than a small layer's sums."""
    return stack if stack.shape[0] == count else stack[:count]


class DenseWeight:
    """A full copy of the parameter for each client. It lies in memory as `start` does."""

    def __init__(self, start: Tensor, rule: StepRule, values: Tensor | None = None) -> None:
        self._start, self._rule = start, rule
        if values is None:
            shape, strides = (len(rule.rates), *start.shape), (start.numel(), *start.stride())
            values = start.new_empty_strided(shape, strides).copy_(start)
        self.values = values
        self.moments = [torch.empty_like(values) for _ in range(rule.settings.moments)]
        self.steps = 0

    def forward(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        return product(self._rule.kernels, inputs, first(self.values, inputs.shape[0]).mT, bias=bias)

    def backward(self, errors: Tensor) -> Tensor:
        return product(self._rule.kernels, errors, first(self.values, errors.shape[0]))

    def step(self, active: int, products: Sequence[Product], gradient: Tensor | None) -> None:
        rule, values = self._rule, first(self.values, active)
        if rule.is_plain:
            # The gradient goes straight into the weights, and is never stored.
            self.add_products(values, products)
            if gradient is not None:
                values += gradient
            return
        self.steps += 1
        is_fused = rule.kernels and gradient is None and len(products) == 1
        whole = products[0] if is_fused else self.whole_gradient(active, products, gradient)
        rule.take_step(values, [first(moment, active) for moment in self.moments], self._start, self.steps, whole)

    def whole_gradient(self, active: int, products: Sequence[Product], gradient: Tensor | None) -> Tensor:
        """Laid out as the values are. It may be `gradient` itself."""
        values = first(self.values, active)
        if (
            gradient is not None
            and not products
            and (gradient.stride(), gradient.dtype) == (values.stride(), values.dtype)
        ):
            return gradient
        whole = torch.zeros_like(values) if gradient is None else torch.empty_like(values).copy_(gradient)
        self.add_products(whole, products)
        return whole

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
        clients, (outputs, inputs) = len(rule.rates), start.shape
        self._start, self._rule = start, rule
        self._rows = 0
        self._is_ragged = False
        self._inputs = start.new_empty(clients, capacity, inputs)
        self._errors = start.new_empty(clients, capacity, outputs)
        # Column 0 is a, and the rest are c. The velocity has the same form as the change in the weight.
        self._shares = None if rule.is_plain else start.new_zeros(clients, 1 + capacity)
        self._velocity = start.new_zeros(clients, 1 + capacity)

    def has_room(self, products: Sequence[Product]) -> bool:
        return self._rows + sum(inputs.shape[1] for inputs, _ in products) <= self._inputs.shape[1]

    def forward(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        outputs = self._apply(inputs, self._start.mT, self._inputs, self._errors)
        return outputs if bias is None else outputs.add_(bias[:, None])

    def backward(self, errors: Tensor) -> Tensor:
        return self._apply(errors, self._start, self._errors, self._inputs)

    def _apply(self, values: Tensor, shared: Tensor, near: Tensor, far: Tensor) -> Tensor:
        active, rows = values.shape[0], self._rows
        # Detached, since autograd lets nobody change in place a view that a Function returns.
        result = shared_product(self._rule.kernels, values, shared).detach()
        if rows:
            overlap = product(self._rule.kernels, values, near[:active, :rows].mT)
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
                if active < store.shape[0]:
                    store[active:, self._rows : end] = 0
                    self._is_ragged = True
            self._rows = end
        if self._shares is not None:
            rule, shares = self._rule, self._shares[:active]
            lr, decay = rule.rates[:active, None], rule.settings.weight_decay
            velocity = self._velocity[:active].mul_(rule.settings.momentum)
            velocity -= lr * (decay + rule.pull) * shares
            velocity[:, :1] -= lr * decay
            velocity[:, 1 + before : 1 + self._rows] = 1
            shares += velocity

    def to_dense(self) -> DenseWeight:
        dense = DenseWeight(self._start, self._rule, self._expand(self._shares).add_(self._start))
        if dense.moments:
            dense.moments, dense.steps = [self._expand(self._velocity)], 1
        return dense

    def _expand(self, shares: Tensor | None) -> Tensor:
        inputs, errors = self._inputs[:, : self._rows], self._errors[:, : self._rows]
        if shares is None:
            return product(self._rule.kernels, errors.mT, inputs)
        weighted = errors * shares[:, 1 : 1 + self._rows, None]
        return product(self._rule.kernels, weighted.mT, inputs).addcmul_(shares[:, :1, None], self._start)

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
        total = product(self._rule.kernels, errors.mT[None], inputs[None])[0]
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
        if not self._rule.settings.weight_decay:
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
