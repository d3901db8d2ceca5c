"""Trains a chunk of clients in one call of mlp_kernel.c, which holds no lock on Python meanwhile."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fedplat.clients.engines.base import Batches, LocalTraining, OwnValues
from fedplat.clients.engines.batched.delta_writer import product_writer
from fedplat.clients.engines.batched.mlp_detect import LinearNames
from fedplat.clients.engines.batched.native import Kernels
from fedplat.clients.engines.batched.optimizer import rule_fields
from fedplat.clients.engines.batched.parameters import ParameterDeltas, joined
from fedplat.clients.engines.batched.products import product
from fedplat.clients.engines.batched.structures import packed
from fedplat.clients.engines.batched.weight_forms import factored_rows, product_norms
from fedplat.core.updates import DenseDeltas, Updates, Writer
from fedplat.core.weights import Weights
from fedplat.core.work import Work
from fedplat.data.federated import Samples


@dataclass
class _FactoredDeltas:
    """A weight's deltas as the errors and inputs of every row, client after client."""

    errors: Tensor
    inputs: Tensor
    rows: Tensor
    bounds: Tensor
    kernels: Kernels

    def bound(self) -> Tensor:
        return self.bounds

    def weighted_sum(self, weights: Tensor) -> Tensor:
        errors = self.errors * weights.repeat_interleave(self.rows)[:, None]
        return product(self.kernels, errors.mT[None], self.inputs[None]).flatten()

    def dense(self) -> Tensor:
        write = self.writer()
        deltas = self.errors.new_empty(len(self.rows), self.errors.shape[1] * self.inputs.shape[1])
        for row, delta in enumerate(deltas.numpy()):
            write(row, delta)
        return deltas

    def writer(self) -> Writer:
        return product_writer(self.kernels, self.errors, self.inputs, self.rows.tolist())

    def norms(self, rows: Sequence[int], factors: Tensor | None) -> Tensor:
        ends = [0, *itertools.accumulate(self.rows.tolist())]
        errors, inputs = (
            pad_sequence([own[ends[row] : ends[row + 1]] for row in rows], batch_first=True)
            for own in (self.errors, self.inputs)
        )
        return product_norms(errors, inputs, factors)


@dataclass
class _MeasuredDeltas(DenseDeltas):
    """The kernel summed their squares while they were in the cache, which spares two passes over them."""

    squares: Tensor

    def bound(self) -> Tensor:
        return self.squares

    def norms(self, rows: Sequence[int], factors: Tensor | None) -> Tensor:
        return self.squares[list(rows)].sqrt() if factors is None else super().norms(rows, factors)


class MLPTrainer:
    def __init__(self, local: LocalTraining, kernels: Kernels, linears: Sequence[LinearNames]) -> None:
        self._layout, self._kernels, self._linears = local.layout, kernels, linears
        self._settings, self._algorithm = local.settings, local.algorithm

    @torch.no_grad()
    def train(
        self,
        chunk: Sequence[Work],
        pool: Samples,
        batches: Batches,
        weights: Weights,
        offsets: object,
        own_values: OwnValues | None = None,
    ) -> Updates:
        given_values = own_values or OwnValues({})
        # The kernel trains these copies in place.
        ends = [
            {name: value.clone(memory_format=torch.contiguous_format) for name, value in values.items()}
            for values in (given_values.of[one.client] for one in chunk if own_values)
        ]
        pull, settings = (given_values.algorithm or self._algorithm).pull, self._settings
        start, counts = self._layout.views(weights.vector.contiguous()), batches.counts.T
        is_real, seen = np.arange(batches.rows.shape[2]) < counts[:, :, None], counts.sum(1)
        rows = torch.from_numpy(batches.rows.swapaxes(0, 1)[is_real])
        labels, longest, widest = pool.labels.index_select(0, rows), int(seen.max()), int(counts.max())
        like = (ends[0] if ends else {}) | start
        classes = len(like[self._linears[-1].weight])
        if not 0 <= labels.numpy().min() <= labels.numpy().max() < classes:
            raise IndexError("a label is not one of the model's classes")
        # The kernel takes float32, whatever torch's default is.
        empty, zeros = weights.vector.new_empty, weights.vector.new_zeros
        losses, bounds = empty(len(chunk)), zeros(len(chunk))
        layers = b""
        first_outputs = None
        most_past = 0
        pieces: dict[str | None, ParameterDeltas] = {}
        # What the kernel writes to must outlive the call, whether or not it is a result.
        kept: list[Tensor | None] = []
        for linear in self._linears:
            outputs, inputs = (weight := like[linear.weight]).shape
            is_own = linear.weight in given_values.names
            # A local layer has no global value to be pulled toward.
            own_pull = pull * (linear.weight in start)
            is_plain = not (settings.moments or settings.weight_decay or own_pull)
            is_factored = is_plain and not is_own and longest <= factored_rows(outputs, inputs)
            most_past = longest if is_factored else most_past
            errors = empty(len(rows) if is_factored else widest, outputs)
            given, turned = empty(len(errors), inputs), weight.mT.contiguous() if is_factored else None
            moments = [empty(weight.numel() + outputs) if order < settings.moments else None for order in range(2)]
            if is_factored and not layers:
                first_outputs = torch.empty_like(errors)
            own = None if is_factored else empty(len(chunk) * (not is_own), weight.numel())
            own_bias, squares = zeros(len(chunk), outputs), zeros(len(chunk))
            places = [
                torch.tensor([end[name].data_ptr() for end in ends]) if is_own and name else None for name in linear
            ]
            factored = _FactoredDeltas(errors, given, torch.from_numpy(seen), bounds, self._kernels)
            pieces[linear.weight] = factored if own is None else _MeasuredDeltas(own, squares)
            pieces[linear.bias] = DenseDeltas(own_bias)
            kept += (written := [turned, *moments, given, errors, own, own_bias, *places, squares])
            rule = linear.weight not in given_values.frozen, is_plain, *rule_fields(settings, own_pull)
            layers += packed(inputs, outputs, *rule, weight, like.get(linear.bias or ""), *written)
        steps = map(torch.from_numpy, ((counts > 0).sum(1), counts[counts > 0]))
        plan = *steps, rows, labels, losses.new_tensor([one.lr for one in chunk])
        sums = empty(max(len(like[linear.weight]) for linear in self._linears))
        stored, room = pool.inputs.contiguous(), (empty(widest, classes), empty(widest, most_past), sums)
        assert losses.dtype == torch.float32
        assert stored.dtype == (torch.uint8 if pool.full_scale else torch.float32)
        tensors = *plan, stored, first_outputs, *room, losses, bounds
        sizes = len(chunk), len(self._linears), len(rows)
        self._kernels.library.train_mlp(packed(*sizes, *tensors, float(pool.full_scale or 0)), layers)
        sent = [] if given_values.algorithm else [pieces[name] for name in self._layout.shapes]
        return Updates(list(chunk), losses, {}, joined(sent, self._layout.sizes, losses), ends)
