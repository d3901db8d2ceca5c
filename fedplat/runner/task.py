"""Builds a run's loss and metrics from its settings and its data."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fedplat.config.experiment import Experiment
from fedplat.core import usercode
from fedplat.core.errors import InputError, RunError
from fedplat.data.federated import Samples
from fedplat.data.preprocessing import Preprocessing
from fedplat.models import metrics
from fedplat.models.clone import copy_of
from fedplat.models.evaluation import Evaluator
from fedplat.models.label_forms import label_form
from fedplat.models.losses import Criterion
from fedplat.models.outputs import output_kind
from fedplat.models.own_loss import check_own_loss
from fedplat.models.task import METRICS, metric_name

_MOST_AUC_CLASSES = 200


def _function(key: str, reference: str) -> Any:
    try:
        found = usercode.load(reference)
    except InputError as error:
        raise InputError(f"{key}: {error}") from error
    if not callable(found):
        raise InputError(f"{key}: {reference} is a {type(found).__name__}, and not a function of outputs and labels.")
    return found() if isinstance(found, type) else found


def criterion_of(experiment: Experiment, known: Preprocessing) -> Criterion:
    task, evaluate = experiment.task, experiment.evaluate
    if task.kind not in ("auto", known.task):
        raise InputError(f"task.kind: found {task.kind!r}, but the data {experiment.data.kind!r} is for {known.task}.")
    if known.task == "regression" and (evaluate.target_accuracy or evaluate.plateau_rounds):
        raise InputError("evaluate: a target or a plateau is of accuracy, which regression does not have.")
    if known.task == "regression" and experiment.strategy.clustering.label_noise is not None:
        kind = experiment.strategy.clustering.kind
        raise InputError(f"strategy.clustering: {kind} needs classes, which regression does not have. Use random.")
    return Criterion(known.task, known.outputs, None if task.loss is None else _function("task.loss", task.loss))


def shape_of(experiment: Experiment, known: Preprocessing) -> Criterion:
    """What outputs mean, for a use that takes no loss. A user's own may then be out of reach."""
    return Criterion(
        known.task, known.outputs, None if experiment.task.loss is None else lambda outputs, labels: outputs
    )


def evaluator_of(
    experiment: Experiment,
    known: Preprocessing,
    criterion: Criterion,
    module: nn.Module,
    original: nn.Module,
    examples: Samples,
) -> Evaluator:
    """Try the loss and the metrics on a few `examples`. `module` is a copy of the user's `original`."""
    cpu = torch.device("cpu")
    inputs, labels = (examples := examples.to(cpu)).take(torch.arange(len(examples)))
    evaluator, trial = (
        Evaluator(criterion, _metrics_of(experiment, known)).with_original(original, module),
        copy_of(module),
    )
    bound = evaluator.bound_to(trial, cpu)
    own = bound.criterion
    if own.own_loss is not None:
        own = replace(own, label_form=label_form("task.loss", own.own_loss, trial, inputs, criterion))
        check_own_loss(trial, inputs, labels, own, original)
    criterion = replace(criterion, label_form=own.label_form, output_kind=output_kind(module, inputs, labels, own))
    with torch.no_grad():
        formed = tuple(
            replace(
                metric, label_form=label_form(f"task.metrics: {metric.name}", tried.function, trial, inputs, criterion)
            )
            if isinstance(metric, metrics.UsersMetric) and isinstance(tried, metrics.UsersMetric)
            else metric
            for metric, tried in zip(evaluator.metrics, bound.metrics, strict=True)
        )
    evaluator = replace(evaluator, criterion=criterion, metrics=formed)
    # A metric may be undefined on so few samples, and raise a ValueError to say so. Any other error is a fault.
    try:
        if evaluator.metrics:
            bound = evaluator.bound_to(scorer := copy_of(module, training=False), cpu)
            bound.score(bound.evaluate(scorer, examples, torch.arange(len(examples)), 4))
    except RunError as error:
        if not isinstance(error.__cause__, ValueError):
            raise InputError(str(error)) from error
    return evaluator


def _metrics_of(experiment: Experiment, known: Preprocessing) -> tuple[metrics.Metric, ...]:
    given = [*(name for name, task in METRICS.items() if task == known.task == "regression"), *experiment.task.metrics]
    found, classes = dict[str, metrics.Metric](), known.outputs
    for name in given:
        if name not in METRICS:
            found[metric_name(name)] = metrics.UsersMetric(metric_name(name), classes, _function("task.metrics", name))
        elif METRICS[name] != known.task:
            raise InputError(f"task.metrics: {name} is for {METRICS[name]}, and the task is {known.task}.")
        elif name == "auc" and classes > _MOST_AUC_CLASSES:
            raise InputError(
                f"task.metrics: auc takes at most {_MOST_AUC_CLASSES:,} classes, and there are {classes:,}."
            )
        elif known.task == "regression":
            found[name] = metrics.Error(name, classes, known.label_scale.deviation if known.label_scale else 1.0)
        else:
            found[name] = (metrics.F1 if name == "f1" else metrics.Auc)(name, classes)
    if experiment.attack.kind == "backdoor":
        found["backdoor_success"] = metrics.BackdoorSuccess("backdoor_success", classes, experiment.attack.target)
    return tuple(found.values())
