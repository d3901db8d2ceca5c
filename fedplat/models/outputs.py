"""Finds out what a classifier's outputs are: logits, or probabilities that it has already made of them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from fedplat.core import trees
from fedplat.core.trees import Tree
from fedplat.data.federated import Samples
from fedplat.models.checks import trial_batch
from fedplat.models.clone import copy_of
from fedplat.models.losses import Criterion, OutputKind

#: Of the random weights that the module is tried with.
_DEVIATIONS = (0.3, 1.0, 3.0, 3.0, 10.0, 10.0)
#: A module may add a little to its probabilities, to keep their logarithm finite.
_TOLERANCE = 1e-2


def output_kind(module: nn.Module, examples: Samples, criterion: Criterion) -> OutputKind:
    """Any loss that `criterion` has can be called."""
    if not criterion.has_accuracy:
        return OutputKind.SCORES
    scorer, (inputs, labels) = copy_of(module, training=False), trial_batch(examples, range(4))
    with torch.no_grad():
        outputs = criterion.call(scorer, *trees.cloned((inputs, labels)))
    is_tensor = isinstance(outputs, Tensor) and criterion.has_users_loss
    is_single = criterion.shaped(outputs, labels).shape[-1] == 1 or criterion.kind == "multi-label"
    if is_tensor and _needs_positive_outputs(criterion, outputs, labels):
        return OutputKind.PROBABILITIES
    if is_tensor and is_single and _is_aimed_at_zero_and_one(criterion, outputs, labels):
        return OutputKind.PROBABILITIES if _range(scorer, inputs, labels, criterion)[1] > 0 else OutputKind.SCORES
    if not (is_single or (criterion.call.scores(outputs) >= 0).any()):
        return OutputKind.SCORES
    lowest, highest = _range(scorer, inputs, labels, criterion)
    if 0 <= lowest < highest <= 1 + _TOLERANCE:
        return OutputKind.PROBABILITIES
    return OutputKind.LOG_PROBABILITY if is_single and lowest < highest <= 0 else OutputKind.SCORES


def _scores(scorer: nn.Module, criterion: Criterion, inputs: Tree, labels: Tensor) -> Tensor:
    scores: Tensor = criterion.call.scores(criterion.call(scorer, *trees.cloned((inputs, labels))))
    return scores


def _is_finite(function: Callable[..., Tensor], *arguments: Tensor) -> bool:
    try:
        return bool(function(*arguments).isfinite().all())
    except Exception:
        return False


@torch.no_grad()
def _needs_positive_outputs(criterion: Criterion, outputs: Tensor, labels: Tensor) -> bool:
    """As a loss does that takes their logarithm."""
    inside, below = (_is_finite(criterion.loss, torch.full_like(outputs, value), labels) for value in (0.5, -0.25))
    return inside and not below


@torch.no_grad()
def _range(scorer: nn.Module, inputs: Tree, labels: Tensor, criterion: Criterion) -> tuple[float, float]:
    """The lowest and highest output under wild weights. Only a last layer such as a sigmoid keeps them in bounds."""
    generator, found = torch.Generator().manual_seed(0), list[Tensor]()
    if isinstance(inputs, Tensor) and inputs.is_floating_point():
        # Made-up inputs are the same at every site, but a module may take only positive ones, or only its own.
        made_up = torch.randn(inputs.shape, generator=generator), torch.rand(inputs.shape, generator=generator)
        inputs = next(
            (own for own in made_up if _is_finite(partial(_scores, scorer, criterion), own.clone(), labels)), inputs
        )
    for deviation in _DEVIATIONS:
        for parameter in scorer.parameters():
            if parameter.is_floating_point():
                parameter.normal_(0, deviation, generator=generator)
        try:
            outputs = criterion.shaped(_scores(scorer, criterion, inputs, labels), labels)[..., : criterion.outputs]
        except Exception:
            # The user's code need not work with weights that no training would give.
            continue
        found.append(outputs[~outputs.isnan()])
        if len(seen := torch.cat(found)) and seen.min() < 0 < seen.max():
            break
    seen = torch.cat([torch.empty(0), *found])
    return (float(seen.min()), float(seen.max())) if len(seen) else (-1.0, 1.0)


@torch.enable_grad()
def _is_aimed_at_zero_and_one(criterion: Criterion, outputs: Tensor, labels: Tensor) -> bool:
    """Whether the loss, like a squared error against the label, pulls the first class's single output up to 0."""
    below = torch.full_like(outputs, -0.25, requires_grad=True)
    try:
        (gradient,) = torch.autograd.grad(criterion.loss(below, torch.zeros_like(labels)), below)
    except Exception:
        return False
    return bool((gradient < 0).all())
