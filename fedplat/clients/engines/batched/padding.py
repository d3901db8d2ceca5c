"""Decides whether clients with unequal batches may train together.

The batched engine does each torch call for each client apart, so it never mixes clients. But it pads a short batch to
the length of the longest. That is harmless only if no operation mixes a batch's samples or depends on their number. So
one forward pass is followed operation by operation, and every padded step must then make the same calls as that one.
Where that is not proven, only clients whose batches are equally long train together.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.engines.batched.call_trace import Call, CallCheck, CallObserver
from fedplat.clients.engines.batched.client_tensor import DROPOUTS, PYTHON_VALUES, Function
from fedplat.clients.engines.batched.function_mode import suited_to_vmap
from fedplat.clients.engines.batched.sample_tracking import Axis, SampleTracker, Unproven
from fedplat.clients.engines.batched.stacking import Stacker
from fedplat.clients.engines.replica import Replica
from fedplat.core import seeding, trees
from fedplat.core.errors import describe
from fedplat.core.trees import Batch, Tree
from fedplat.core.work import Work, batch_sizes
from fedplat.data.federated import example
from fedplat.models.calling import returned, scores_in
from fedplat.models.clone import attributes, is_stock
from fedplat.models.cost import unfused
from fedplat.models.single_sample import SingleSampleMode

_PRIMES = (37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83)


def _dropout_dim(axis: Axis | None, samples: int) -> int:
    """A client's mask is the same however far its batch is padded, if the padding comes last along this dimension."""
    if axis is not None and axis.size != samples * (axis.run or 1):
        raise Unproven("dropout on samples that are interleaved")
    return axis.dim if axis else 0


def _drops_across(tracker: SampleTracker, samples: int, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the masks of this attention would change with the padding."""
    share = args[4] if len(args) > 4 else kwargs.get("dropout_p")
    return bool(share) and any(_dropout_dim(tracker.axis(own), samples) for own in args[:3])


class Padding:
    def __init__(self, local: LocalTraining) -> None:
        self._local = replace(local, device=torch.device("cpu"))
        self._replica, self._examples = Replica(self._local), example(local.data, 4).to(self._local.device)
        self.is_ragged = local.data.preprocessing.is_ragged
        #: Joins batches that are made one by one.
        self.stacked = Stacker(local)
        tensors = (*local.module.parameters(), *local.module.buffers(), *trees.tensors(self._batch(4)))
        sizes = {size for tensor in tensors for size in tensor.shape if size}
        self._size = next((prime for prime in _PRIMES if all(size % prime for size in sizes)), _PRIMES[-1])
        self._calls: list[Call] = []
        #: Where the batch is in the input of each call of dropout.
        self.dropout_dims: list[int] = []
        self._sizes_allowed: dict[int, bool] = {}
        #: Whether the user's loss is batched with the module. Otherwise it is called for each client's real samples.
        self.takes_loss = local.evaluator.criterion.own_loss is not None
        #: Why no batch may be padded; None if they may.
        self.obstacle = self._examine()
        if self.obstacle and self.takes_loss and self._has_rows() and not self._loss_reads_more():
            self.takes_loss = False
            self.obstacle = self._examine()
        self._has_users_code = self.takes_loss or not is_stock(local.module)

    def allows(self, work: Sequence[Work]) -> bool:
        """Whether these clients' batches may be padded. Each size of batch is tried once, with no padding."""
        if self.obstacle or not self._has_users_code:
            return not self.obstacle
        sizes = {max(size, self._local.smallest_batch) for one in work for size in batch_sizes(one)}
        for size in sorted(sizes - self._sizes_allowed.keys()):
            self._sizes_allowed[size] = self._makes_the_same_calls(size)
        return all(self._sizes_allowed[size] for size in sizes)

    @cached_property
    def is_random(self) -> bool:
        """Whether the module draws random numbers. The two engines draw different ones."""
        batch = self._batch(4)
        with seeding.seeded_torch(self._local.seed, "padding"), torch.no_grad():
            before = torch.get_rng_state()
            with suppress(Exception):
                self._forward(*batch)
            return not torch.get_rng_state().equal(before)

    def check(self, width: int) -> CallCheck | None:
        """For a step whose batches are padded to `width`."""
        return self._check(width) if self._has_users_code and not self.obstacle else None

    def _check(self, size: int) -> CallCheck:
        return CallCheck(self._calls, self._size, size, self.is_ragged)

    def _batch(self, size: int) -> Batch:
        self._replica.renew()
        with seeding.seeded_module(self._local.seed, "padding", 0, 0, self._local.device):
            inputs, labels = self._examples.take(torch.arange(size) % len(self._examples))
        batch: Batch = trees.mapped(Tensor.contiguous, (inputs, self._replica.criterion.users_labels(labels)))
        return batch

    def _forward(self, inputs: Tree, labels: Tree) -> Any:
        criterion = self._replica.criterion
        outputs = criterion.call(self._replica.module, inputs, labels)
        return criterion.own_loss(outputs, labels) if self.takes_loss and criterion.own_loss is not None else outputs

    @torch.enable_grad()
    def _examine(self) -> str | None:
        inputs, labels = self._batch(self._size)
        tracker = SampleTracker(self._size, *trees.tensors((inputs, labels)))
        self._calls, self.dropout_dims = [], []

        def on_call(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
            self._calls.append(Call.of(function, args, kwargs))
            tracker.is_in_batch_norm = function is functional.batch_norm
            if function in DROPOUTS:
                self.dropout_dims.append(_dropout_dim(tracker.axis(args[0]), self._size))
            if function is functional.scaled_dot_product_attention and _drops_across(tracker, self._size, args, kwargs):
                raise Unproven("dropout in attention whose first dimension is not the batch")
            # The caller is two frames up. BatchNorm reads its own counter, and takes no other branch for it.
            if function in PYTHON_VALUES and not sys._getframe(2).f_globals["__name__"].startswith("torch.nn."):
                raise Unproven("Python that reads a tensor's values")

        try:
            with seeding.seeded_torch(self._local.seed, "padding"), suited_to_vmap(), unfused():
                with tracker, CallObserver(on_call):
                    result = self._forward(inputs, labels)
                if {*map(tracker.axis, trees.tensors(result))} - {Axis(0, self._size, 1), Axis(0, self._size, None)}:
                    raise Unproven("the order of its outputs")
                before = attributes(self._replica.module, tensors=False)
                self._forward(*trees.mapped(lambda tensor: tensor[:2].clone(), (inputs, labels)))
        except Unproven as error:
            return f"{error} may mix the samples of a batch"
        except Exception as error:
            return f"on a batch of {self._size} it raised {describe(error)}"
        is_stateful = attributes(self._replica.module, tensors=False) != before
        return "it keeps state in Python attributes" if is_stateful else None

    @torch.enable_grad()
    def _makes_the_same_calls(self, size: int) -> bool:
        batch, check = self._batch(size), self._check(size)
        try:
            with seeding.seeded_torch(self._local.seed, "padding"), SingleSampleMode(1), CallObserver(check.see):
                self._forward(*batch)
            check.finish()
        except Exception:
            return False
        return True

    def _has_rows(self) -> bool:
        """Whether the real samples' outputs can be cut from those of a padded batch."""
        call = self._replica.criterion.call
        outputs = returned(call, self._local.module, *self._batch(self._size))
        return not call.gives_loss and trees.has_rows(outputs if call.gives_all else scores_in(outputs), self._size)

    @torch.enable_grad()
    def _loss_reads_more(self) -> bool:
        """Whether the loss reads more than its arguments: the module, or what a hook kept of the forward pass."""
        if self._local.evaluator.original is not None:
            return True
        inputs, labels = self._batch(4)
        assert self._replica.criterion.own_loss is not None
        with seeding.seeded_torch(self._local.seed, "padding"):
            outputs = trees.mapped(Tensor.detach, self._replica.criterion.call(self._replica.module, inputs, labels))
            return self._replica.criterion.own_loss(outputs, labels).requires_grad
