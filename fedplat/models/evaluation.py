"""Scores a model on samples, alike on a server's test set and on a client's held-out ones."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn

from fedplat.core.messages import Score
from fedplat.data.attacks import with_trigger
from fedplat.data.federated import Samples
from fedplat.models.binding import bound_to
from fedplat.models.losses import Criterion
from fedplat.models.metrics import BackdoorSuccess, Metric, SampleResults, Tally, UsersMetric
from fedplat.models.single_sample import forward_single

Metrics = dict[str, float | None]


def run(module: nn.Module, inputs: Tensor) -> Tensor:
    outputs: Tensor = module(inputs) if len(inputs) > 1 else forward_single(module, inputs, 2)
    return outputs


def batches(rows: Tensor, most: int) -> tuple[Tensor, ...]:
    """Even ones, so that the last is never a single sample."""
    return rows.tensor_split(-(-len(rows) // most))


@dataclass(frozen=True)
class Evaluator:
    criterion: Criterion = field(default_factory=Criterion)
    metrics: tuple[Metric, ...] = ()
    #: The module that the user built, if their loss or metrics read it.
    original: nn.Module | None = None

    def bound_to(self, module: nn.Module, device: torch.device) -> Evaluator:
        """With the user's functions reading `module`, a copy of their own. Metrics are worked out on the CPU."""
        criterion = replace(self.criterion, own_loss=bound_to(self.criterion.own_loss, module, self.original, device))
        metrics = (
            replace(metric, function=bound_to(metric.function, module, self.original, None))
            if isinstance(metric, UsersMetric)
            else metric
            for metric in self.metrics
        )
        return Evaluator(criterion, tuple(metrics))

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
        """With `keeps`, or with any metric, the outputs are kept."""
        criterion, parts = self.criterion, []
        has_backdoor = any(isinstance(metric, BackdoorSuccess) for metric in self.metrics)
        for batch in batches(rows, batch_size):
            inputs, labels = pool.take(batch)
            nothing = labels.new_empty(len(labels), 0)
            triggered = criterion.shaped(run(module, with_trigger(inputs)), labels) if has_backdoor else None
            outputs = run(module, inputs)
            is_kept = keeps or self.metrics
            kept = (labels, outputs, criterion.scores(criterion.shaped(outputs, labels))) if is_kept else (nothing,) * 3
            classes = nothing if triggered is None else criterion.scores(triggered).argmax(1)
            parts.append((criterion.correct(outputs, labels), criterion.losses(outputs, labels), *kept, classes))
        return SampleResults(*(torch.cat(own).cpu() for own in zip(*parts, strict=True)))

    def score(self, results: SampleResults) -> Score:
        """A client's."""
        tallies = np.concatenate([metric.tally(results) for metric in self.metrics]) if self.metrics else None
        return Score(
            len(results.losses), float(results.correct.double().sum()), float(results.losses.double().sum()), tallies
        )

    def finish(self, total: Tally) -> Metrics | None:
        """From the sum of clients' tallies."""
        parts = np.split(total, np.cumsum([metric.size for metric in self.metrics]))
        with np.errstate(all="ignore"):
            return {m.name: _defined(m.finish(own)) for m, own in zip(self.metrics, parts, strict=False)} or None

    def summarise(self, results: SampleResults) -> tuple[float | None, float, Metrics | None]:
        """The accuracy, the loss and the metrics, where all the samples are in one place."""
        accuracy = None if self.criterion.kind == "regression" else float(results.correct.double().mean())
        with np.errstate(all="ignore"):
            metrics = {metric.name: _defined(metric.exact(results)) for metric in self.metrics}
        return accuracy, float(results.losses.double().mean()), metrics or None


def _defined(value: float) -> float | None:
    return value if math.isfinite(value) else None
