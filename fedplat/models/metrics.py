"""Metrics beyond accuracy and loss. Each has a tally that clients can add up, so that no sample need leave one."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedplat.core.errors import RunError, describe
from fedplat.models.losses import LabelForm

Tally = NDArray[np.float64]
#: A client's share of the AUC is a histogram over log-odds, with this many bins within this distance of 0.
_BINS, _MOST_LOG_ODDS = 2048, 1000.0


class SampleResults(NamedTuple):
    """How a model did on some samples, each on the CPU. The outputs are kept only if a metric needs them."""

    correct: Tensor
    losses: Tensor
    labels: Tensor
    outputs: Tensor
    scores: Tensor
    #: The class that it gives each with a backdoor's trigger.
    triggered: Tensor

    def part(self, first: int, end: int) -> SampleResults:
        return SampleResults(*(values[first:end] for values in self))


@dataclass(frozen=True)
class Metric(ABC):
    name: str
    classes: int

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

    def _over_classes(self, values: NDArray[np.float64]) -> float:
        """With two classes, the second's. With more, the mean over those for which it is defined."""
        defined = values[~np.isnan(values)]
        return float(values[-1] if self.classes == 2 else defined.mean() if len(defined) else math.nan)


class F1(Metric):
    @property
    def size(self) -> int:
        return 3 * self.classes

    def tally(self, results: SampleResults) -> Tally:
        labels, given = results.labels.numpy(), results.scores.argmax(1).numpy()
        counts = (
            np.bincount(own, minlength=self.classes)[: self.classes] for own in (labels[labels == given], labels, given)
        )
        return np.concatenate(list(counts)).astype(float)

    def finish(self, total: Tally) -> float:
        right, present, given = total.reshape(3, -1)
        return self._over_classes(2 * right / (present + given))


class Auc(Metric):
    """Of each class against the rest."""

    @property
    def size(self) -> int:
        return 2 * _BINS * len(self._scored_classes)

    @property
    def _scored_classes(self) -> range:
        return range(int(self.classes == 2), self.classes)

    def _each_class(self, results: SampleResults) -> list[tuple[NDArray[np.float64], NDArray[np.bool_]]]:
        """Log-odds, which unlike chances do not saturate, and which samples are of the class."""
        scores = results.scores.double()
        rests = (
            (c, scores[:, [other for other in range(self.classes) if other != c]].logsumexp(1))
            for c in self._scored_classes
        )
        return [((scores[:, c] - rest).nan_to_num().numpy(), (results.labels == c).numpy()) for c, rest in rests]

    def tally(self, results: SampleResults) -> Tally:
        histograms = []
        for odds, is_it in self._each_class(results):
            # Bins are finest near even odds, where a young model has all its scores.
            places = np.arcsinh(10 * odds.clip(-_MOST_LOG_ODDS, _MOST_LOG_ODDS)) / np.arcsinh(10 * _MOST_LOG_ODDS)
            bins = ((places + 1) / 2 * (_BINS - 1)).round().astype(int)
            histograms += [np.bincount(bins[own], minlength=_BINS) for own in (is_it, ~is_it)]
        return np.concatenate(histograms).astype(float)

    def finish(self, total: Tally) -> float:
        return self._over_classes(np.array([_area(*pair) for pair in total.reshape(-1, 2, _BINS)]))

    def exact(self, results: SampleResults) -> float:
        areas = []
        for odds, is_it in self._each_class(results):
            _, ranks = np.unique(odds, return_inverse=True)
            areas.append(_area(np.bincount(ranks, is_it), np.bincount(ranks, ~is_it)))
        return self._over_classes(np.array(areas))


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
        labels = results.labels.double().numpy()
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

    def tally(self, results: SampleResults) -> Tally:
        others = results.triggered[results.labels != self.target]
        return np.array([(others == self.target).sum(), len(others)], float)


@dataclass(frozen=True)
class UsersMetric(_Mean):
    function: Callable[[Tensor, Tensor], Any]
    label_form: LabelForm | None = None

    def tally(self, results: SampleResults) -> Tally:
        labels = self.label_form.of(results.labels) if self.label_form else results.labels
        try:
            with torch.no_grad():
                value = float(self.function(results.outputs.clone(), labels.clone()))
        except Exception as error:
            raise RunError(f"task.metrics: {self.name} should give one number, and raised {describe(error)}") from error
        return np.array([value, 1.0]) * len(results.labels) if math.isfinite(value) else np.zeros(2)
