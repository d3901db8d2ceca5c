"""Scores a model on samples, alike on a server's test set and on a client's held-out ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedplat.core import trees
from fedplat.core.messages import Score
from fedplat.core.trees import Tree
from fedplat.data.attacks import with_trigger
from fedplat.data.collation import joined, main_input, padding_of, with_main_input
from fedplat.data.federated import Samples
from fedplat.models.binding import bound_to
from fedplat.models.calling import Call
from fedplat.models.losses import Criterion
from fedplat.models.metrics import ClassMetric, Metric, SampleResults, Tally, UsersMetric

Metrics = dict[str, float | None]


def run(call: Call, module: nn.Module, inputs: Tree, labels: Tree, count: int) -> Any:
    return call(module, inputs, labels) if count > 1 else call.single(module, inputs, labels, 2)


def batches(rows: Tensor, most: int) -> tuple[Tensor, ...]:
    """Even ones, so that the last is never a single sample."""
    return rows.tensor_split(-(-len(rows) // most))


@dataclass(frozen=True)
class Evaluator:
    criterion: Criterion = field(default_factory=Criterion)
    metrics: tuple[Metric, ...] = ()
    #: The module that the user built, if their loss or metrics read it.
    original: nn.Module | None = None
    #: The classes' names, if metrics are given for each class too.
    per_class: tuple[str, ...] = ()
    #: Where padding may change a score, the most samples in a batch.
    most_batch: int | None = None
    #: Whether the task's default loss is reported, since the user's takes only what the module returns in training.
    has_default_loss: bool = False

    def bound_to(self, module: nn.Module, device: torch.device) -> Evaluator:
        """With the user's functions reading `module`, a copy of their own. Metrics are worked out on the CPU."""
        criterion = replace(self.criterion, own_loss=bound_to(self.criterion.own_loss, module, self.original, device))
        metrics = (
            replace(metric, function=bound_to(metric.function, module, self.original, None))
            if isinstance(metric, UsersMetric)
            else metric
            for metric in self.metrics
        )
        return replace(self, criterion=criterion, metrics=tuple(metrics), original=None)

    def with_original(self, original: nn.Module, copy: nn.Module) -> Evaluator:
        """With `original` noted, if any of the user's functions reads it."""
        functions = (
            self.criterion.own_loss,
            *(metric.function for metric in self.metrics if isinstance(metric, UsersMetric)),
        )
        return self if bound_to(functions, copy, original, None) is functions else replace(self, original=original)

    @property
    def tally_size(self) -> int:
        return sum(metric.size for metric in self.metrics)

    @torch.no_grad()
    def evaluate(
        self, module: nn.Module, pool: Samples, rows: Tensor, batch_size: int, keeps: bool = False
    ) -> SampleResults:
        """With `keeps`, the scores are kept though no metric needs them."""
        needs = {*(metric.needs for metric in self.metrics), *["scores"] * keeps}
        size = min(batch_size, self.most_batch or batch_size)
        parts = [self._rated(module, *pool.take(own), len(own), needs) for own in batches(rows, size)]
        # Labels and outputs of samples that differ in size are padded, as in one large batch.
        results: SampleResults = trees.zipped(lambda *own: joined(own, padding_of(own[0], True)).cpu(), *parts)
        return results

    def _rated(self, module: nn.Module, inputs: Tree, labels: Tree, count: int, needs: set[str]) -> SampleResults:
        criterion, call, kept = self.criterion, self.criterion.call, dict[str, Any]()
        if "triggered" in needs and (main := main_input(inputs)) is not None:
            marked = with_main_input(trees.cloned(inputs), with_trigger(main))
            kept["triggered"] = criterion.scores(
                criterion.shaped(run(call, module, marked, labels, count), labels)
            ).argmax(1)
        outputs = run(call, module, inputs, labels, count)
        losses = (criterion.with_default_loss() if self.has_default_loss else criterion).losses(outputs, labels, count)
        if "outputs" in needs:
            kept |= {"labels": labels, "outputs": call.scores(outputs)}
        if criterion.kind != "other":
            shaped, truth = criterion.shaped(outputs, labels), criterion.truth(labels)
            if needs & {"scores", "triggered"}:
                kept |= {"truth": truth, "scores": criterion.scores(shaped)}
            elif criterion.kind == "classification":
                kept["truth"] = truth
            if criterion.has_accuracy:
                kept["correct"] = criterion.correct(answers := criterion.answers(shaped), truth)
                kept |= {"counts": criterion.counts(answers, truth)} if "counts" in needs else {}
        blank = dict.fromkeys(SampleResults._fields, losses.new_empty(count, 0))
        return SampleResults(**blank | {"correct": torch.zeros_like(losses), "losses": losses} | kept)

    def score(self, results: SampleResults) -> Score:
        """A client's."""
        tallies = np.concatenate([metric.tally(results) for metric in self.metrics]) if self.metrics else None
        count, places = len(results.losses), self._place_accuracy(results.counts.sum(0).numpy())
        correct = float(results.correct.double().sum()) if places is None else count * places
        return Score(count, correct, float(results.losses.double().sum()), tallies)

    def _place_accuracy(self, counts: Tally) -> float | None:
        """Under segmentation every pixel counts alike, however many of them a sample has."""
        if self.criterion.kind != "segmentation" or not counts.size:
            return None
        right, present, _ = counts.reshape(3, -1).sum(1)
        return float(right / max(present, 1))

    def finish(self, total: Tally) -> tuple[float | None, Metrics | None]:
        """From the sum of clients' tallies: the accuracy, if it is no mean over samples, and the metrics."""
        split = np.split(total, np.cumsum([metric.size for metric in self.metrics]))
        parts = {metric.name: own for metric, own in zip(self.metrics, split, strict=False)}
        counts = next((parts[metric.name] for metric in self.metrics if metric.needs == "counts"), np.zeros(0))
        metrics = self._named(lambda own: own.finish(parts[own.name]), lambda own: own.each(parts[own.name]))
        return self._place_accuracy(counts), metrics

    def summarise(self, results: SampleResults) -> tuple[float | None, float, Metrics | None]:
        """The accuracy, the loss and the metrics, where all the samples are in one place."""
        accuracy = self._place_accuracy(results.counts.sum(0).numpy())
        if accuracy is None and self.criterion.has_accuracy:
            accuracy = float(results.correct.double().mean())
        metrics = self._named(lambda metric: metric.exact(results), lambda metric: metric.each_exact(results))
        return accuracy, float(results.losses.double().mean()), metrics

    def by_class(self, results: SampleResults, classes: int) -> tuple[Tally, Tally] | None:
        """For each class, its samples and how many of them were right. Under segmentation they are pixels.

        None unless each has one class.
        """
        if self.criterion.kind == "segmentation" and results.counts.numel():
            right, present, _ = results.counts.sum(0).double().numpy()
            return present, right
        if self.criterion.kind != "classification":
            return None
        truth, correct = results.truth.long().numpy(), results.correct.numpy()
        present, right = (
            np.bincount(truth[truth >= 0], weights[truth >= 0], classes)[:classes].astype(float)
            for weights in (np.ones_like(correct), correct)
        )
        return present, right

    def _named(self, whole: Callable[[Metric], float], each: Callable[[ClassMetric], Tally]) -> Metrics | None:
        with np.errstate(all="ignore"):
            found = {metric.name: whole(metric) for metric in self.metrics}
            for metric in self.metrics if self.per_class else ():
                if isinstance(metric, ClassMetric):
                    found |= dict(zip(class_names(metric.name, self.per_class), each(metric).tolist(), strict=True))
        return {name: _defined(value) for name, value in found.items()} or None

    @property
    def names(self) -> list[str]:
        """Of all that it reports."""
        each = (class_names(m.name, self.per_class) for m in self.metrics if isinstance(m, ClassMetric))
        return [*["accuracy"] * self.criterion.has_accuracy, "loss", *(m.name for m in self.metrics), *chain(*each)]


def class_names(metric: str, classes: Sequence[str]) -> list[str]:
    return [f"{metric.replace('miou', 'iou')}/{name}" for name in classes]


def _defined(value: float) -> float | None:
    return value if math.isfinite(value) else None
