"""A task's loss, and what a model's outputs mean under it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedplat.core.trees import Tree
from fedplat.data.tokenizers import PADDING
from fedplat.models.calling import Call, module_loss

Loss = Callable[[Any, Any], Tensor]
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
    """How a user's function takes labels."""

    #: Of labels that are one value each; None for any others.
    is_column: bool | None
    is_float: bool

    def of(self, labels: Tensor) -> Tensor:
        if self.is_column is None:
            return labels.float() if self.is_float else labels.long()
        labels = labels.reshape(-1, 1) if self.is_column else labels.reshape(-1)
        return labels.float() if self.is_float else labels


@dataclass(frozen=True)
class Criterion:
    kind: str = "classification"
    #: The classes, or the values to predict.
    outputs: int | None = None
    #: A loss that is given one client's whole batch: a user's, the module's own, or that of segmentation.
    own_loss: Loss | None = None
    #: That of the user's loss; None for labels as they are stored.
    label_form: LabelForm | None = None
    output_kind: OutputKind = OutputKind.SCORES
    call: Call = Call()
    #: Whether a label has a value for each class, as a one-hot or a soft one does.
    is_spread: bool = False
    #: Under segmentation, the outputs' dimension of the classes: 1, -1, or None for a single score with no dimension.
    class_dim: int | None = 1
    #: Whether the labels are the inputs' own tokens, so that each output is judged by the next label.
    shifts: bool = False
    #: The label that the user's loss passes over, in a mask or a row of tokens.
    ignored: int | None = None

    @property
    def has_accuracy(self) -> bool:
        return self.kind not in ("regression", "other")

    @property
    def has_users_loss(self) -> bool:
        return (
            self.own_loss is not None and self.own_loss is not module_loss and not isinstance(self.own_loss, MaskLoss)
        )

    def with_default_loss(self) -> Criterion:
        plain = replace(self, own_loss=None, label_form=None)
        return replace(plain, own_loss=MaskLoss(plain)) if self.kind == "segmentation" else plain

    def shaped(self, outputs: Any, labels: Tensor) -> Tensor:
        """As (samples, outputs), or (samples, places, classes) where places are tokens or pixels.

        This undoes a squeeze(), and joins clients' batches.
        """
        scores: Tensor = self.call.scores(outputs)
        if self.kind == "next-token":
            return scores.reshape(*labels.shape, -1)[:, : -1 if self.shifts else None]
        if self.kind == "multi-label":
            return scores.reshape(len(labels), self.outputs or 1, -1).mT
        if self.kind == "segmentation":
            scores = scores[..., None] if self.class_dim is None else scores.movedim(self.class_dim, -1)
            return scores.reshape(len(labels), -1, scores.shape[-1])
        return scores.reshape(len(labels), -1)

    def truth(self, labels: Tensor) -> Tensor:
        """The right answers, in the shape of what `answers` gives. A place that has none is negative."""
        if self.kind == "multi-label":
            return (self.shaped(labels, labels) >= 0.5).long()
        labels = labels.argmax(1) if self.is_spread else labels
        labels = labels if self.ignored is None else labels.masked_fill(labels == self.ignored, PADDING)
        if self.kind == "segmentation":
            labels = labels.reshape(len(labels), -1).long()
            return labels.masked_fill((labels < 0) | (labels >= (self.outputs or 0)), PADDING)
        return labels[:, 1:] if self.shifts else labels

    def answers(self, shaped: Tensor) -> Tensor:
        """The class that it gives each sample or place; under multi-label, 0 or 1 for each label."""
        if self.kind == "multi-label":
            return (self.scores(shaped) > 0).long()
        # Under cross-entropy every output is a class, even one that the data does not have.
        is_stock = isinstance(self.own_loss, nn.CrossEntropyLoss | nn.NLLLoss) and self.kind == "classification"
        return (shaped if (self.own_loss is None or is_stock) and shaped.shape[-1] > 1 else self.scores(shaped)).argmax(
            -1
        )

    def users_labels(self, labels: Tree) -> Tree:
        if self.ignored not in (None, PADDING):
            labels = labels.masked_fill(labels == PADDING, self.ignored)
        return self.label_form.of(labels) if self.label_form else labels

    def losses(self, outputs: Any, labels: Tree, count: int) -> Tensor:
        """The loss of each of `count` samples. Where there is only the batch's, every sample has that.

        Under `own_loss`, these are one client's batch.
        """
        if self.own_loss is not None:
            found = self.own_loss(outputs, self.users_labels(labels))
            return found.reshape(count, -1).mean(1) if found.shape[:1] == (count,) else found.mean().expand(count)
        shaped = self.shaped(outputs, labels)
        if self.kind == "regression":
            return torch.square(shaped - labels).mean(1)
        if self.kind == "multi-label":
            return self._binary(shaped, self.shaped(labels, labels)).mean((1, 2))
        if self.kind == "next-token":
            labels = self.truth(labels)
            each = functional.cross_entropy(shaped.flatten(0, -2), labels.flatten(), reduction="none")
            return _mean_over_places(each.view_as(labels), labels)
        if self._is_single(shaped):
            return self._binary(shaped[:, 0], labels[:, 1] if self.is_spread else labels)
        return functional.cross_entropy(shaped, self._widened(labels, shaped), reduction="none")

    def loss(self, outputs: Any, labels: Tree) -> Tensor:
        if self.own_loss is not None:
            return self.own_loss(outputs, self.users_labels(labels)).mean()
        if self.kind == "classification" and not self._is_single(shaped := self.shaped(outputs, labels)):
            return functional.cross_entropy(shaped, self._widened(labels, shaped))
        return self.losses(outputs, labels, len(labels)).mean()

    def mask_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Segmentation's default: the mean over the batch's places that have a class."""
        shaped, truth = self.shaped(outputs, labels), self.truth(labels)
        if self._is_single(shaped):
            each = self._binary(shaped[..., 0], truth.clamp(min=0))
            return (each * (truth >= 0)).sum() / (truth >= 0).sum().clamp(min=1)
        if self.is_spread:
            return functional.cross_entropy(shaped.mT, labels.flatten(2).float())
        return functional.cross_entropy(shaped.mT, truth, reduction="sum") / (truth >= 0).sum().clamp(min=1)

    def _widened(self, labels: Tensor, shaped: Tensor) -> Tensor:
        return functional.pad(labels.float(), (0, shaped.shape[1] - labels.shape[1])) if self.is_spread else labels

    def _is_single(self, shaped: Tensor) -> bool:
        return self.has_accuracy and self.outputs == 2 and shaped.shape[-1] == 1

    def _binary(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if self.output_kind is OutputKind.PROBABILITIES:
            # A module that has diverged must give a loss that is not finite, where torch would raise.
            within = outputs.nan_to_num(0.5).clamp(0, 1)
            return functional.binary_cross_entropy(within, labels.float(), reduction="none") + 0 * outputs
        return functional.binary_cross_entropy_with_logits(self._log_odds(outputs), labels.float(), reduction="none")

    def scores(self, outputs: Tensor) -> Tensor:
        """Of shaped outputs: a logit for each class, or the predicted values. A single output is the second class's."""
        if self.kind == "multi-label":
            return self._log_odds(outputs)
        if self._is_single(outputs):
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

    def correct(self, answers: Tensor, truth: Tensor) -> Tensor:
        """For each sample, the share of it that is right. Under multi-label, all of a place's labels must be."""
        if self.kind == "multi-label":
            return (answers == truth).all(2).float().mean(1)
        right = (answers == truth).float()
        return right if truth.ndim == 1 else _mean_over_places(right, truth)

    def counts(self, answers: Tensor, truth: Tensor) -> Tensor:
        """As (samples, 3, classes): the places that rightly got each class, that have it, and that got it."""
        if self.kind == "multi-label":
            return torch.stack([(answers * truth).sum(1), truth.sum(1), answers.sum(1)], 1)
        counts, has_class = truth.new_zeros(3, len(truth), self.outputs or 0), (truth >= 0).long()
        counts[0].scatter_add_(1, answers, (answers == truth).long())
        counts[1].scatter_add_(1, truth.clamp(min=0), has_class)
        counts[2].scatter_add_(1, answers, has_class)
        return counts.transpose(0, 1)


@dataclass(frozen=True)
class MaskLoss:
    criterion: Criterion

    def __call__(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.criterion.mask_loss(outputs, labels)


def _mean_over_places(values: Tensor, labels: Tensor) -> Tensor:
    """Padding has a negative label, and a value of 0."""
    return values.sum(1) / (labels >= 0).sum(1).clamp(min=1)
