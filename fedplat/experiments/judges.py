"""Builds a run's loss and metrics from its settings and its data."""

from __future__ import annotations

from typing import Any

from fedplat.clients import metrics
from fedplat.core import usercode
from fedplat.core.errors import InputError
from fedplat.data.preprocessing import Preprocessing
from fedplat.experiments.schema import Experiment
from fedplat.models.goals import Goal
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


def goal_of(experiment: Experiment, known: Preprocessing) -> Goal:
    task, evaluate = experiment.task, experiment.evaluate
    if task.kind not in ("auto", known.task):
        raise InputError(f"task.kind: found {task.kind!r}, but the data {experiment.data.kind!r} is for {known.task}.")
    if known.task == "regression" and (evaluate.target_accuracy or evaluate.plateau_rounds):
        raise InputError("evaluate: a target or a plateau is of accuracy, which regression does not have.")
    if known.task == "regression" and experiment.strategy.clustering.label_noise is not None:
        raise InputError("strategy.clustering: balanced needs classes, which regression does not have. Use random.")
    return Goal(known.task, known.outputs, None if task.loss is None else _function("task.loss", task.loss))


def shape_of(experiment: Experiment, known: Preprocessing) -> Goal:
    """What outputs mean, for a use that takes no loss. A user's own may then be out of reach."""
    return Goal(known.task, known.outputs, None if experiment.task.loss is None else lambda outputs, labels: outputs)


def metrics_of(experiment: Experiment, known: Preprocessing) -> tuple[metrics.Metric, ...]:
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
