"""Builds a run's loss and metrics from its settings and its data."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fedplat.config.experiment import Experiment
from fedplat.core import trees, usercode
from fedplat.core.errors import InputError, RunError, describe
from fedplat.data.federated import Samples
from fedplat.data.preprocessing import Preprocessing
from fedplat.models import metrics
from fedplat.models.checks import trial_batch
from fedplat.models.clone import copy_of
from fedplat.models.evaluation import Evaluator
from fedplat.models.fitting import criterion_for
from fedplat.models.label_forms import label_form
from fedplat.models.losses import Criterion, MaskLoss
from fedplat.models.outputs import output_kind
from fedplat.models.own_loss import ManyArguments, check_own_loss
from fedplat.models.task import ALWAYS, METRICS, metric_name

_MOST_CLASSES = 200


def _function(key: str, reference: str) -> Any:
    try:
        found = usercode.load(reference)
    except InputError as error:
        raise InputError(f"{key}: {error}") from error
    if not callable(found):
        raise InputError(f"{key}: {reference} is a {type(found).__name__}, and not a function of outputs and labels.")
    return found() if isinstance(found, type) else found


def criterion_of(experiment: Experiment, known: Preprocessing, module: nn.Module, examples: Samples) -> Criterion:
    task, clustering = experiment.task, experiment.strategy.clustering
    if task.kind not in ("auto", known.task):
        raise InputError(f"task.kind: found {task.kind!r}, but the data {experiment.data.kind!r} is for {known.task}.")
    if clustering.label_noise is not None and not (
        known.has_classes and (known.has_class_numbers or not examples.is_lazy)
    ):
        raise InputError(f"strategy.clustering: {clustering.kind} needs classes, and {known.lack}. Use random.")
    loss = None if task.loss is None else ManyArguments.around(_function("task.loss", task.loss))
    return criterion_for(known, module, examples, loss)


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
    examples, per_class = examples.to(cpu), tuple(known.classes) if experiment.task.per_label else ()
    if len(per_class) > _MOST_CLASSES:
        raise InputError(f"task.per_label: it takes at most {_MOST_CLASSES} classes, and there are {len(per_class):,}.")
    evaluator, trial = (
        Evaluator(criterion, _metrics_of(experiment, known), per_class=per_class).with_original(original, module),
        copy_of(module),
    )
    bound = evaluator.bound_to(trial, cpu)
    own = bound.criterion
    if own.own_loss is not None and own.has_users_loss:
        own = replace(own, label_form=label_form("task.loss", own.own_loss, trial, examples, criterion))
        check_own_loss(trial, examples, own, original)
    criterion = replace(criterion, label_form=own.label_form, output_kind=output_kind(module, examples, own))
    if isinstance(criterion.own_loss, MaskLoss):
        criterion = criterion.with_default_loss()
    for_metrics = replace(criterion, call=replace(criterion.call, gives_loss=False, gives_all=False))
    with torch.no_grad():
        formed = tuple(
            replace(
                metric,
                label_form=label_form(f"task.metrics: {metric.name}", tried.function, trial, examples, for_metrics),
            )
            if isinstance(metric, metrics.UsersMetric) and isinstance(tried, metrics.UsersMetric)
            else metric
            for metric, tried in zip(evaluator.metrics, bound.metrics, strict=True)
        )
    most_batch = experiment.train.batch_size if known.is_ragged else None
    evaluator = replace(evaluator, criterion=criterion, metrics=formed, most_batch=most_batch)
    if criterion.has_users_loss and criterion.call.gives_all:
        evaluator = replace(evaluator, has_default_loss=not _takes_scoring_outputs(evaluator, module, examples))
    # A metric may be undefined on so few samples, and raise a ValueError to say so. Any other error is a fault.
    try:
        if evaluator.metrics:
            bound = evaluator.bound_to(scorer := copy_of(module, training=False), cpu)
            bound.score(bound.evaluate(scorer, examples, torch.arange(len(examples)), 4))
    except RunError as error:
        if not isinstance(error.__cause__, ValueError):
            raise InputError(str(error)) from error
    goal = experiment.evaluate
    if (goal.has_goal or goal.metric != "accuracy") and goal.metric not in evaluator.names:
        raise InputError(
            f"evaluate.metric: a target or a plateau is of {goal.metric}, which this run of {known.task} does not "
            f"have. Name one of {', '.join(evaluator.names[:12])}, or add it to task.metrics."
        )
    return evaluator


def _takes_scoring_outputs(evaluator: Evaluator, module: nn.Module, examples: Samples) -> bool:
    """A module may return more in training, such as an auxiliary head's scores."""
    criterion = evaluator.bound_to(scorer := copy_of(module, training=False), torch.device("cpu")).criterion
    inputs, labels = trial_batch(examples)
    outputs = criterion.call(scorer, inputs, labels)
    if isinstance(outputs, torch.Tensor) and criterion.kind != "other":
        return False
    try:
        criterion.loss(outputs, labels)
    except Exception as error:
        raise InputError(
            f"task.loss: after eval() the module returns {trees.described(outputs)}, on which it raised "
            f"{describe(error)}. Have the loss take those outputs too."
        ) from error
    return True


def _metrics_of(experiment: Experiment, known: Preprocessing) -> tuple[metrics.Metric, ...]:
    always = ALWAYS.get(known.task, ()) if known.outputs <= _MOST_CLASSES or not known.has_classes else ()
    given = [*always, *experiment.task.metrics]
    if experiment.task.per_label and not (known.task in METRICS["f1"] and METRICS.keys() & given):
        given.append("f1")
    found, classes = dict[str, metrics.Metric](), known.outputs
    for name in given:
        if name not in METRICS:
            found[metric_name(name)] = metrics.UsersMetric(metric_name(name), classes, _function("task.metrics", name))
        elif known.task not in METRICS[name]:
            raise InputError(f"task.metrics: {name} is for {' or '.join(METRICS[name])}, and the task is {known.task}.")
        elif name == "auc" and classes > _MOST_CLASSES:
            raise InputError(f"task.metrics: auc takes at most {_MOST_CLASSES:,} classes, and there are {classes:,}.")
        elif known.task == "regression":
            found[name] = metrics.Error(name, classes, known.label_scale.deviation if known.label_scale else 1.0)
        else:
            overlap = metrics.Overlap if known.task == "classification" else metrics.PlaceOverlap
            found[name] = (metrics.Auc if name == "auc" else overlap)(name, classes, known.task == "multi-label")
    if experiment.attack.kind == "backdoor":
        found["backdoor_success"] = metrics.BackdoorSuccess("backdoor_success", classes, experiment.attack.target)
    return tuple(found.values())
