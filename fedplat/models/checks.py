"""Checks, before any training, that a module can be trained on the data."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from fedplat.core.errors import InputError, describe
from fedplat.models.clone import copy_of
from fedplat.models.losses import Criterion
from fedplat.models.single_sample import forward_single


def check_fit(module: nn.Module, inputs: Tensor, criterion: Criterion) -> None:
    """Try `module` on a batch. Lazy layers get their shapes; nothing else in the module changes."""
    for name, parameter in module.named_parameters():
        if parameter.is_floating_point() and parameter.dtype != torch.float32:
            raise InputError(f"model: {name} is {parameter.dtype}, but training is in float32. Call .float() on it.")
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError("model: it has no trainable parameters.")
    try:
        with torch.no_grad():
            if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
                module.train(False)
                module(inputs.clone())
            _check_scores(copy_of(module, training=False)(inputs.clone()), inputs, criterion)
        trial = copy_of(module)
        scores = trial(inputs.clone())
        _check_scores(scores, inputs, criterion)
        if (foreign := foreign_parameter(trial, scores)) is not None:
            raise InputError(
                f"model: it uses a parameter of shape {tuple(foreign.shape)} that a copy of it does not own. Keep "
                "layers in an nn.ModuleList and not a plain list, and use a method in place of a lambda that refers to "
                "self."
            )
        scores.sum().backward()
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"model: it does not fit the data. On a batch of shape {tuple(inputs.shape)} and type {inputs.dtype} "
            f"it raised {describe(error)}"
            + (". For text, set model.kind = 'lstm'." if criterion.kind == "next-token" else "")
        ) from error
    for (name, parameter), after in zip(module.named_parameters(), trial.parameters(), strict=False):
        if not parameter.isfinite().all():
            raise InputError(f"model: {name} holds values that are not finite.")
        if not parameter.requires_grad and not torch.equal(parameter, after):
            raise InputError(f"model: forward changes the frozen {name}, which is never sent. Make it a buffer.")


def smallest_batch(module: nn.Module, inputs: Tensor) -> int:
    """1, or 2 for a module that fails on a batch of one, as after squeeze()."""
    try:
        forward_single(copy_of(module), inputs[:1], 1)
    except Exception:
        return 2
    return 1


def _check_scores(scores: object, inputs: Tensor, criterion: Criterion) -> None:
    batch, wanted = len(inputs), (*inputs.shape[: 1 + (criterion.kind == "next-token")], criterion.outputs)
    if isinstance(scores, Tensor):
        shape = (*scores.shape, 1) if scores.ndim == len(wanted) - 1 else tuple(scores.shape)
        # A loss of the user's may take a single score for two classes, or more outputs than there are values.
        is_single = (
            criterion.own_loss is not None
            and criterion.outputs == 2
            and criterion.kind != "regression"
            and shape[-1:] == (1,)
        )
        may_be_wider = criterion.kind != "regression" or criterion.own_loss is not None
        if shape[:-1] == wanted[:-1] and (shape == wanted or is_single or (may_be_wider and shape > wanted)):
            return
    found = f"the shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
    need = "the labels need outputs" if criterion.kind == "regression" else f"{criterion.outputs} classes need scores"
    raise InputError(
        f"model: it does not fit the data. For {batch} samples it returned {found}, but {need} of shape {wanted}."
    )


def foreign_parameter(module: nn.Module, result: Tensor) -> Tensor | None:
    """A trainable parameter that `result` depends on, and that `module` would never train or save."""
    own = set(map(id, module.parameters()))
    seen, nodes = set(), [result.grad_fn]
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        nodes += (earlier for earlier, _ in node.next_functions)
        if isinstance(leaf := getattr(node, "variable", None), nn.Parameter) and id(leaf) not in own:
            return leaf
    return None
