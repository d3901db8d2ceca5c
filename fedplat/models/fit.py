"""Checks, before any training, that a module can be trained on the data."""

from __future__ import annotations

import copy

import torch
from torch import Tensor, nn

from fedplat.core.errors import InputError, describe


def check_fit(module: nn.Module, inputs: Tensor, classes: int) -> None:
    """Try `module` on a batch. Lazy layers get their shapes; nothing else in the module changes."""
    for name, parameter in module.named_parameters():
        if parameter.is_floating_point() and parameter.dtype != torch.float32:
            raise InputError(f"model: {name} is {parameter.dtype}, but training is in float32. Call .float() on it.")
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError("model: it has no trainable parameters.")
    try:
        if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            with torch.no_grad():
                module.eval()(inputs.clone())
        trial = copy.deepcopy(module)
        with torch.no_grad():
            _check_scores(trial.eval()(inputs.clone()), len(inputs), classes)
        scores = trial.train()(inputs.clone())
        _check_scores(scores, len(inputs), classes)
        scores.sum().backward()
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"model: it does not fit the data. On a batch of shape {tuple(inputs.shape)} and type {inputs.dtype} "
            f"it raised {describe(error)}"
        ) from error
    for name, parameter in module.named_parameters():
        if not parameter.isfinite().all():
            raise InputError(f"model: {name} holds values that are not finite.")


def _check_scores(scores: object, batch: int, classes: int) -> None:
    if isinstance(scores, Tensor) and scores.ndim == 2 and len(scores) == batch and scores.shape[1] >= classes:
        return
    found = f"the shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
    raise InputError(
        f"model: it does not fit the data. For {batch} samples it returned {found}, but {classes} classes "
        f"need scores of shape ({batch}, {classes})."
    )
