"""The sum of records' gradients, each clipped alone. The module and the loss only ever see one record at a time."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from fedplat.core import trees
from fedplat.core.errors import is_out_of_memory
from fedplat.core.trees import Batch, Tree
from fedplat.core.work import clip_factor
from fedplat.models.losses import Criterion

Tensors = dict[str, Tensor]
_PREFIX = "module."


class _RecordLoss(nn.Module):
    """A user's loss may read the module's weights, so it is inside the functional call."""

    def __init__(self, module: nn.Module, criterion: Criterion, copies: int) -> None:
        super().__init__()
        self.module, self._criterion, self._copies = module, criterion, copies

    def forward(self, inputs: Tree, labels: Tree) -> Tensor:
        return self._criterion.loss(self._criterion.call.single(self.module, inputs, labels, self._copies), labels)


class ClippedGradients:
    def __init__(
        self, module: nn.Module, parameters: Mapping[str, Tensor], criterion: Criterion, clip: float, copies: int = 1
    ) -> None:
        """`copies` is 2 if a lone sample must be given to the module twice."""
        self._loss, self._parameters, self._clip = _RecordLoss(module, criterion, copies), parameters, clip
        self._can_map = True

    def sum(self, pieces: Iterable[tuple[Batch, int]]) -> Tensors:
        """Of batches and their sizes. With none it is zero."""
        total = {name: torch.zeros_like(parameter) for name, parameter in self._parameters.items()}
        for batch, count in pieces:
            if count > 1 and (mapped := self._mapped(batch)) is not None:
                self._add(total, mapped)
                continue
            for row in range(count):
                self._add(total, self._alone(_row(batch, row) if count > 1 else batch))
        return total

    def _call(self, parameters: Tensors, record: Batch) -> Tensor:
        """The buffers are copies, so that no record leaves a trace in them."""
        tensors = {name: buffer.clone() for name, buffer in self._loss.named_buffers()}
        loss: Tensor = functional_call(self._loss, tensors | {_PREFIX + n: p for n, p in parameters.items()}, record)
        return loss

    def _mapped(self, batch: Batch) -> Tensors | None:
        """None if vmap cannot take the module, as with a recurrent layer or a branch on a value."""

        def loss(parameters: Tensors, record: Batch) -> Tensor:
            return self._call(parameters, trees.mapped(lambda tensor: tensor[None], record))

        if not self._can_map:
            return None
        parameters = {name: parameter.detach().clone() for name, parameter in self._parameters.items()}
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")
                gradients: Tensors = vmap(grad(loss), in_dims=(None, 0), randomness="different")(parameters, batch)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            # A fault of the module's own is met again, and raised, when each record is taken alone.
            self._can_map = False
            return None
        return gradients

    def _alone(self, record: Batch) -> Tensors:
        # Copies, since a layer may change its weights as it reads its input, as an Embedding with max_norm does.
        own = {name: parameter.detach().clone().requires_grad_() for name, parameter in self._parameters.items()}
        if not (loss := self._call(own, record)).requires_grad:
            return {}
        found = torch.autograd.grad(loss, list(own.values()), allow_unused=True)
        return {name: one.to_dense()[None] for name, one in zip(own, found, strict=True) if one is not None}

    @torch.no_grad()
    def _add(self, total: Tensors, gradients: Tensors) -> None:
        """A gradient that is not finite counts as zero, or the update would show that its record was there."""
        if not gradients:
            return
        rows = {name: gradient.reshape(len(gradient), -1) for name, gradient in gradients.items()}
        norms = torch.stack([own.norm(dim=1) for own in rows.values()]).norm(dim=0)
        if not (are_finite := norms.isfinite()).all():
            rows, norms = {name: own[are_finite] for name, own in rows.items()}, norms[are_finite]
        factors = clip_factor(norms, self._clip)
        for name, own in rows.items():
            total[name] += (factors.to(own) @ own).view(total[name].shape)


def _row(batch: Batch, row: int) -> Batch:
    record: Batch = trees.mapped(lambda tensor: tensor[row : row + 1], batch)
    return record
