"""Metrics beyond accuracy and loss. Each has a tally that clients can add up, so that no sample need leave one."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedplat.core import trees
from fedplat.core.errors import RunError, describe
from fedplat.core.trees import Tree
from fedplat.models.losses import LabelForm

Tally = NDArray[np.float64]
#: A client's share of the AUC is a histogram over log-odds, with this many bins within this distance of 0.
_BINS, _MOST_LOG_ODDS = 2048, 1000.0


class SampleResults(NamedTuple):
    """How a model did on some samples, each on the CPU. The rest is kept only if a metric `needs` it."""

    correct: Tensor
    losses: Tensor
    #: The right answers, which classification always keeps, and the model's score for each class.
    truth: Tensor
    scores: Tensor
    #: What `Criterion.counts` gives.
    counts: Tensor
    #: As the data gave them, and as the module did.
    labels: Tree
    outputs: Tensor
    #: The class that it gives each with a backdoor's trigger.
    triggered: Tensor

    def part(self, first: int, end: int) -> SampleResults:
        part: SampleResults = trees.mapped(lambda values: values[first:end], self)
        return part


@dataclass(frozen=True)
class Metric(ABC):
    name: str
    classes: int
    #: Of the fields of `SampleResults`: "scores" with the truth, "counts", "outputs" with the labels, or "triggered".
    needs: ClassVar[str] = "scores"

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def tally(self, results: SampleResults) -> Tally: ...

    @abstractmethod
    def finish(self, total: Tally) -> float:
        """From a sum of tallies. NaN where the metric is not defined."""

    def exact(self, results: SampleResults) -> float:
        """Where all the samples are in one place."""
        return self.finish(self.tally(results))


@dataclass(frozen=True)
class ClassMetric(Metric):
    """It has a value for each class. With two classes it is the second's, and with more their mean, where defined."""

    is_multi_label: bool = False

    @abstractmethod
    def each(self, total: Tally) -> Tally:
        """From a sum of tallies."""

    def each_exact(self, results: SampleResults) -> Tally:
        return self.each(self.tally(results))

    def finish(self, total: Tally) -> float:
        return self._over_classes(self.each(total))

    def exact(self, results: SampleResults) -> float:
        return self._over_classes(self.each_exact(results))

    def _over_classes(self, values: Tally) -> float:
        defined, is_binary = values[~np.isnan(values)], self.classes == 2 and not self.is_multi_label
        return float(values[-1] if is_binary and self.name != "miou" else defined.mean() if len(defined) else math.nan)


class Overlap(ClassMetric):
    """f1, precision, recall, dice or miou. None is defined for a class that is neither present nor predicted."""

    @property
    def size(self) -> int:
        return 3 * self.classes

    def tally(self, results: SampleResults) -> Tally:
        labels, given = results.truth.numpy(), results.scores.argmax(1).numpy()
        counts = (
            np.bincount(own, minlength=self.classes)[: self.classes] for own in (labels[labels == given], labels, given)
        )
        return np.concatenate(list(counts)).astype(float)

    def each(self, total: Tally) -> Tally:
        right, present, given = total.reshape(3, -1)
        if self.name in ("precision", "recall"):
            of = given if self.name == "precision" else present
            return np.where(present + given > 0, right / of.clip(min=1), math.nan)
        shares: Tally = right / (present + given - right) if self.name == "miou" else 2 * right / (present + given)
        return shares


class PlaceOverlap(Overlap):
    """The same, where a sample has several labels, or one for each pixel."""

    needs: ClassVar[str] = "counts"

    def tally(self, results: SampleResults) -> Tally:
        return results.counts.sum(0).flatten().double().numpy()


class Auc(ClassMetric):
    """Of each class against the rest."""

    @property
    def size(self) -> int:
        return 2 * _BINS * len(self._scored_classes)

    @property
    def _scored_classes(self) -> range:
        return range(int(self.classes == 2 and not self.is_multi_label), self.classes)

    def _each_class(self, results: SampleResults) -> list[tuple[NDArray[np.float64], NDArray[np.bool_]]]:
        """Log-odds, which unlike chances do not saturate, and which samples are of the class."""
        scores = results.scores.double()
        if self.is_multi_label:
            odds, truth = (own.flatten(0, 1).T.numpy() for own in (scores.nan_to_num(), results.truth == 1))
            return list(zip(odds, truth, strict=True))
        rests = (
            (c, scores[:, [other for other in range(self.classes) if other != c]].logsumexp(1))
            for c in self._scored_classes
        )
        return [((scores[:, c] - rest).nan_to_num().numpy(), (results.truth == c).numpy()) for c, rest in rests]

    def tally(self, results: SampleResults) -> Tally:
        histograms = []
        for odds, is_it in self._each_class(results):
            # Bins are finest near even odds, where a young model has all its scores.
            places = np.arcsinh(10 * odds.clip(-_MOST_LOG_ODDS, _MOST_LOG_ODDS)) / np.arcsinh(10 * _MOST_LOG_ODDS)
            bins = ((places + 1) / 2 * (_BINS - 1)).round().astype(int)
            histograms += [np.bincount(bins[own], minlength=_BINS) for own in (is_it, ~is_it)]
        return np.concatenate(histograms).astype(float)

    def each(self, total: Tally) -> Tally:
        # Of two classes, both have the same.
        return np.resize([_area(*pair) for pair in total.reshape(-1, 2, _BINS)], self.classes)

    def each_exact(self, results: SampleResults) -> Tally:
        areas = []
        for odds, is_it in self._each_class(results):
            _, ranks = np.unique(odds, return_inverse=True)
            areas.append(_area(np.bincount(ranks, is_it), np.bincount(ranks, ~is_it)))
        return np.resize(areas, self.classes)


def _area(positives: NDArray[Any], negatives: NDArray[Any]) -> float:
    """The chance that a positive is above a negative, from their counts by rising score. A tie counts half."""
    return float((positives * (np.cumsum(negatives) - negatives / 2)).sum() / (positives.sum() * negatives.sum()))


@dataclass(frozen=True)
class Error(Metric):
    """rmse, mae or r2, in the labels' own units. `classes` is the number of values."""

    deviation: float = 1.0

    @property
    def size(self) -> int:
        return 5 * self.classes

    def tally(self, results: SampleResults) -> Tally:
        labels = results.truth.double().numpy()
        errors = results.scores.double().numpy() - labels
        return np.concatenate([terms.sum(0) for terms in (labels**0, np.abs(errors), errors**2, labels, labels**2)])

    def finish(self, total: Tally) -> float:
        count, absolute, squared, first, second = total.reshape(5, -1)
        if self.name == "r2":
            return float(np.mean(1 - squared / (second - first**2 / count)))
        return self.deviation * float(
            np.mean(absolute / count) if self.name == "mae" else np.sqrt(np.mean(squared / count))
        )


class _Mean(Metric):
    """A tally is a sum and its count."""

    @property
    def size(self) -> int:
        return 2

    def finish(self, total: Tally) -> float:
        return float(total[0] / total[1])


@dataclass(frozen=True)
class BackdoorSuccess(_Mean):
    """The share of other classes' samples that the trigger turns into the target."""

    target: int = 0
    needs: ClassVar[str] = "triggered"

    def tally(self, results: SampleResults) -> Tally:
        others = results.triggered[results.truth != self.target]
        return np.array([(others == self.target).sum(), len(others)], float)


@dataclass(frozen=True)
class UsersMetric(_Mean):
    function: Callable[[Tensor, Any], Any]
    label_form: LabelForm | None = None
    needs: ClassVar[str] = "outputs"

    def tally(self, results: SampleResults) -> Tally:
        labels = self.label_form.of(results.labels) if self.label_form else results.labels
        try:
            with torch.no_grad():
                value = float(self.function(results.outputs.clone(), trees.cloned(labels)))
        except Exception as error:
            raise RunError(f"task.metrics: {self.name} should give one number, and raised {describe(error)}") from error
        return np.array([value, 1.0]) * len(results.losses) if math.isfinite(value) else np.zeros(2)
