"""Finds the form in which a user's loss or metric takes a single label: flat or as a column, whole or as a float.

The wrong shape seldom raises. It broadcasts to (samples, samples), and trains the model to predict the mean.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fedplat.core import seeding, trees
from fedplat.core.dispatch_mode import Watcher
from fedplat.core.errors import InputError
from fedplat.core.trees import Tree
from fedplat.data.federated import Samples
from fedplat.models.calling import scores_in
from fedplat.models.checks import trial_batch
from fedplat.models.losses import Criterion, LabelForm

Function = Callable[[Any, Any], Any]


class _BroadcastWatcher(Watcher):
    """Notes the most dimensions of one tensor that run over the samples."""

    def __init__(self, samples: int) -> None:
        super().__init__()
        self._samples, self.most = samples, 1

    def after(self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        for made in pytree.tree_leaves(result):
            if isinstance(made, Tensor):
                self.most = max(self.most, tuple(made.shape).count(self._samples))


class _Symptoms(NamedTuple):
    """Of a wrong form, the surest first."""

    fails: bool = True
    sample_dimensions: int = 0
    ignores_pairing: bool = False
    follows_order: bool = False


def probe_batch(module: nn.Module, examples: Samples) -> tuple[Tree, Tree, int]:
    """Inputs, labels and their count, which is no width of the module's, and seldom a constant's."""
    widths = {size for parameter in module.parameters() for size in parameter.shape}
    count = next((count for count in (7, 11, 13) if count not in widths), 17)
    return *trial_batch(examples, torch.arange(count) % len(examples)), count


def _same(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-5) or (math.isnan(one) and math.isnan(other))


def _try_form(function: Function, outputs: Any, labels: Tensor) -> tuple[_Symptoms, float]:
    def value(own: Any, right: Tensor) -> float:
        with seeding.seeded_torch(0, "loss"), warnings.catch_warnings(action="ignore"):
            return float(torch.as_tensor(function(trees.cloned(own), right.clone())).detach().double().mean())

    try:
        with _BroadcastWatcher(len(labels)) as watcher:
            found = value(outputs, labels)
        rolled = trees.mapped(lambda own: own.roll(1, 0) if own.ndim else own, outputs)
        mispaired, reordered = value(outputs, labels.roll(1, 0)), value(rolled, labels.roll(1, 0))
    except Exception:
        return _Symptoms(), math.nan
    return _Symptoms(False, watcher.most, _same(found, mispaired), not _same(found, reordered)), found


def _label_type(function: Function, outputs: Any, labels: Tree) -> LabelForm | None:
    """Labels stay as they came, unless the function takes them only as floats, or only as whole numbers."""
    if not isinstance(labels, Tensor) or not _try_form(function, outputs, labels)[0].fails:
        return None
    other = LabelForm(None, not labels.is_floating_point())
    is_exact = bool((other.of(labels) == labels).all())
    return other if is_exact and not _try_form(function, outputs, other.of(labels))[0].fails else None


def label_form(
    key: str, function: Function, module: nn.Module, examples: Samples, criterion: Criterion
) -> LabelForm | None:
    """For `function`, which `key` names. None is for labels as they are stored."""
    is_regression = criterion.kind == "regression"
    inputs, labels, count = probe_batch(module, examples)
    is_single = criterion.outputs == (1 if is_regression else 2) and not criterion.is_spread
    if criterion.kind not in ("classification", "regression") or not is_single:
        return _label_type(function, criterion.call(module, inputs, labels), labels)
    outputs = criterion.call(module, inputs, labels)
    # Made-up values that all differ, and that suit a loss of probabilities or of counts too.
    spread = torch.rand(2, count, generator=torch.Generator().manual_seed(0))
    outputs = trees.mapped(
        lambda own: own * (0.5 + spread[0] / 2).view(-1, *[1] * (own.ndim - 1)) if own.shape[:1] == (count,) else own,
        outputs,
    )
    is_flat = scores_in(outputs).ndim == 1
    if is_regression:
        labels, forms = spread[1], [LabelForm(not is_flat, True), LabelForm(is_flat, True)]
    else:
        labels = torch.arange(count) % 3 % 2
        forms = [LabelForm(is_column, is_float) for is_float in (False, True) for is_column in (False, True)]
    tried = {form: _try_form(function, outputs, form.of(labels)) for form in forms}
    best = min(forms, key=lambda form: tried[form][0])
    (symptoms, found), (other_symptoms, other) = tried[forms[0]], tried[forms[1]]
    if is_regression and symptoms == other_symptoms and not _same(found, other):
        raise InputError(
            f"{key}: it works with labels of shape (N,) and of shape (N, 1), and gives other values for each. Begin it "
            "with labels = labels.reshape(-1) or labels.reshape(-1, 1), whichever it is written for."
        )
    return best
