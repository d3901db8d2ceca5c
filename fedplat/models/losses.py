"""A task's loss, and what a model's outputs mean under it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Loss = Callable[[Tensor, Tensor], Tensor]
#: Nearer to 0 or 1 than this, a probability in float32 says no more.
_EPSILON = 1e-7


class OutputKind(StrEnum):
    """What a classifier's outputs are."""

    #: Logits, or anything else that a softmax makes probabilities of.
    SCORES = "scores"
    PROBABILITIES = "probabilities"
    #: A single output, which is the logarithm of the second class's probability.
    LOG_PROBABILITY = "log-probability"


class LabelForm(NamedTuple):
    """How a user's function takes labels that are one value each."""

    is_column: bool
    is_float: bool

    def of(self, labels: Tensor) -> Tensor:
        labels = labels.reshape(-1, 1) if self.is_column else labels.reshape(-1)
        return labels.float() if self.is_float else labels


@dataclass(frozen=True)
class Criterion:
    kind: str = "classification"
    #: The classes, or the values to predict.
    outputs: int | None = None
    own_loss: Loss | None = None
    #: That of the user's loss; None for labels as they are stored.
    label_form: LabelForm | None = None
    output_kind: OutputKind = OutputKind.SCORES

    def shaped(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """As (samples, outputs), or (samples, tokens, classes). This undoes a squeeze(), and joins clients' batches."""
        return outputs.reshape(*labels.shape[: 1 + (self.kind == "next-token")], -1)

    def users_labels(self, labels: Tensor) -> Tensor:
        return self.label_form.of(labels) if self.label_form else labels

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each sample's loss. Where there is only the batch's, every sample has that.

        Under a user's loss, these are one client's batch, and the outputs are as the module returned them.
        """
        if self.own_loss is not None:
            found = self.own_loss(outputs, self.users_labels(labels))
            return found.reshape(len(labels), -1).mean(1) if found.numel() > 1 else found.reshape(1).expand(len(labels))
        outputs = self.shaped(outputs, labels)
        if self.kind == "regression":
            return (outputs - labels).square().mean(1)
        each = functional.cross_entropy(outputs.flatten(0, -2), labels.flatten(), reduction="none")
        return each if labels.ndim == 1 else _mean_over_tokens(each.view_as(labels), labels)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if self.own_loss is not None:
            return self.own_loss(outputs, self.users_labels(labels)).mean()
        if labels.ndim == 1:
            return functional.cross_entropy(self.shaped(outputs, labels), labels)
        return self.losses(outputs, labels).mean()

    def scores(self, outputs: Tensor) -> Tensor:
        """Of shaped outputs: a logit for each class, or the predicted values. A single output is the second class's."""
        if self.kind != "regression" and self.outputs == 2 and outputs.shape[-1] == 1:
            return torch.cat([torch.zeros_like(outputs), self._log_odds(outputs)], -1)
        outputs = outputs[..., : self.outputs]
        if self.output_kind is OutputKind.PROBABILITIES:
            return outputs.clamp(min=torch.finfo(outputs.dtype).tiny).log()
        return outputs

    def _log_odds(self, outputs: Tensor) -> Tensor:
        if self.output_kind is OutputKind.SCORES:
            return outputs
        chances = outputs.exp() if self.output_kind is OutputKind.LOG_PROBABILITY else outputs
        # What lies beyond the limits keeps its order, as AUC needs.
        within = chances.clamp(_EPSILON, 1 - _EPSILON)
        return within.logit() + (chances - within)

    def correct(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """For each sample, the share of it that is right; 0 under regression."""
        if self.kind == "regression":
            return labels.new_zeros(len(labels))
        outputs = self.shaped(outputs, labels)
        # Under cross-entropy every output is a class, even one that the data does not have.
        right = ((outputs if self.own_loss is None else self.scores(outputs)).argmax(-1) == labels).float()
        return right if labels.ndim == 1 else _mean_over_tokens(right, labels)


def _mean_over_tokens(values: Tensor, labels: Tensor) -> Tensor:
    """Padding has a negative label, and a value of 0."""
    return values.sum(1) / (labels >= 0).sum(1).clamp(min=1)
