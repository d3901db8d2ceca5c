"""A task's loss, and what a model's outputs mean under it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Goal:
    kind: str = "classification"
    #: The classes, or the values to predict.
    outputs: int | None = None
    own_loss: Loss | None = None
    #: False if the user's loss gives one value for a whole batch, which may then not hold several clients.
    is_per_sample: bool = True

    def shaped(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """As (samples, outputs), or (samples, tokens, classes). This undoes a squeeze(), and joins clients' batches."""
        return outputs.reshape(*labels.shape[: 1 + (self.kind == "next-token")], -1)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each sample's loss. Where there is only the batch's, every sample has that."""
        outputs = self.shaped(outputs, labels)
        if self.own_loss is not None:
            found = self.own_loss(outputs, labels)
            return found.reshape(len(labels), -1).mean(1) if found.ndim else found.expand(len(labels))
        if self.kind == "regression":
            return (outputs - labels).square().mean(1)
        each = functional.cross_entropy(outputs.flatten(0, -2), labels.flatten(), reduction="none")
        return each if labels.ndim == 1 else _mean_over_tokens(each.view_as(labels), labels)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if self.own_loss is None and labels.ndim == 1:
            return functional.cross_entropy(self.shaped(outputs, labels), labels)
        return self.losses(outputs, labels).mean()

    def scores(self, outputs: Tensor) -> Tensor:
        """Of shaped outputs: a score for each class, or the predicted values. A lone score is the second class's."""
        if self.kind != "regression" and self.outputs == 2 and outputs.shape[-1] == 1:
            return torch.cat([torch.zeros_like(outputs), outputs], -1)
        return outputs[..., : self.outputs]

    def correct(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """For each sample, the share of it that is right; 0 under regression."""
        if self.kind == "regression":
            return labels.new_zeros(len(labels))
        right = (self.scores(self.shaped(outputs, labels)).argmax(-1) == labels).float()
        return right if labels.ndim == 1 else _mean_over_tokens(right, labels)


def _mean_over_tokens(values: Tensor, labels: Tensor) -> Tensor:
    """Padding has a negative label, and a value of 0."""
    return values.sum(1) / (labels >= 0).sum(1).clamp(min=1)
