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

from fedplat.core import seeding
from fedplat.core.dispatch_mode import Watcher
from fedplat.core.errors import InputError
from fedplat.models.losses import Criterion, LabelForm

Function = Callable[[Tensor, Tensor], Any]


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


def probe_rows(module: nn.Module, inputs: Tensor) -> Tensor:
    """Rows of `inputs` for a batch whose length is no width of the module's, and seldom a constant's."""
    widths = {size for parameter in module.parameters() for size in parameter.shape}
    return torch.arange(next((count for count in (7, 11, 13) if count not in widths), 17)) % len(inputs)


def _same(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-5) or (math.isnan(one) and math.isnan(other))


def _try_form(function: Function, outputs: Tensor, labels: Tensor) -> tuple[_Symptoms, float]:
    def value(own: Tensor, right: Tensor) -> float:
        with seeding.seeded_torch(0, "loss"), warnings.catch_warnings(action="ignore"):
            return float(torch.as_tensor(function(own.clone(), right.clone())).detach().double().mean())

    try:
        with _BroadcastWatcher(len(labels)) as watcher:
            found = value(outputs, labels)
        mispaired, reordered = value(outputs, labels.roll(1, 0)), value(outputs.roll(1, 0), labels.roll(1, 0))
    except Exception:
        return _Symptoms(), math.nan
    return _Symptoms(False, watcher.most, _same(found, mispaired), not _same(found, reordered)), found


def label_form(
    key: str, function: Function, module: nn.Module, inputs: Tensor, criterion: Criterion
) -> LabelForm | None:
    """For `function`, which `key` names. None is for labels as they are stored."""
    is_regression = criterion.kind == "regression"
    if criterion.kind == "next-token" or criterion.outputs != (1 if is_regression else 2):
        return None
    outputs = module(inputs[probe_rows(module, inputs)])
    # Made-up values that all differ, and that suit a loss of probabilities or of counts too.
    spread = torch.rand(2, len(outputs), generator=torch.Generator().manual_seed(0))
    outputs = outputs * (0.5 + spread[0] / 2).view(-1, *[1] * (outputs.ndim - 1))
    if is_regression:
        labels, forms = spread[1], [LabelForm(outputs.ndim > 1, True), LabelForm(outputs.ndim == 1, True)]
    else:
        labels = torch.arange(len(outputs)) % 3 % 2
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
