"""Checks, before any training, that a module can be trained on the data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedplat.core import seeding, trees
from fedplat.core.errors import InputError, describe
from fedplat.core.trees import Tree
from fedplat.data.federated import Samples
from fedplat.models.calling import Call, parameters_of, total_of
from fedplat.models.clone import copy_of
from fedplat.models.losses import Criterion


def trial_batch(examples: Samples, rows: Sequence[int] | Tensor = range(3)) -> tuple[Tree, Tree]:
    with seeding.seeded_module(0, "trial", 0, 0, torch.device("cpu")):
        return examples.to(torch.device("cpu")).take(torch.as_tensor(rows))


def check_fit(module: nn.Module, examples: Samples, criterion: Criterion) -> None:
    """Try `module` on a batch. Lazy layers get their shapes; nothing else in the module changes."""
    for name, parameter in module.named_parameters():
        if parameter.is_floating_point() and parameter.dtype != torch.float32:
            raise InputError(f"model: {name} is {parameter.dtype}, but training is in float32. Call .float() on it.")
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError("model: it has no trainable parameters.")
    call, (inputs, labels) = criterion.call, trial_batch(examples)
    try:
        with torch.no_grad():
            if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
                module.train(False)
                call(module, *trees.cloned((inputs, labels)))
            _check_outputs(call(copy_of(module, training=False), *trees.cloned((inputs, labels))), labels, criterion)
            if examples.lengths is not None:
                # The smallest sample, with no padding.
                inputs, labels = trial_batch(examples, [0] * 3)
                _check_outputs(call(copy_of(module, training=False), inputs, labels), labels, criterion)
                inputs, labels = trial_batch(examples)
        trial = copy_of(module)
        _check_outputs(outputs := call(trial, *trees.cloned((inputs, labels))), labels, criterion)
        scores = total_of(outputs)
        if (foreign := foreign_parameter(trial, scores)) is not None:
            raise InputError(
                f"model: it uses a parameter of shape {tuple(foreign.shape)} that a copy of it does not own. Keep "
                "layers in an nn.ModuleList and not a plain list, and use a method in place of a lambda that refers to "
                "self."
            )
        scores.backward()
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"model: it does not fit the data. On a batch of {_described(inputs)} it raised {describe(error)}"
            + _advice(module, inputs, criterion)
        ) from error
    for (name, parameter), after in zip(module.named_parameters(), trial.parameters(), strict=False):
        if not (parameter.sum().isfinite() or parameter.isfinite().all()):
            raise InputError(f"model: {name} holds values that are not finite.")
        if not parameter.requires_grad and not torch.equal(parameter, after):
            raise InputError(f"model: forward changes the frozen {name}, which is never sent. Make it a buffer.")


def _described(inputs: Tree) -> str:
    return (
        f"shape {tuple(inputs.shape)} and type {inputs.dtype}"
        if isinstance(inputs, Tensor)
        else trees.described(inputs)
    )


def _advice(module: nn.Module, inputs: Tree, criterion: Criterion) -> str:
    if isinstance(inputs, Tensor):
        return ". For text, set model.kind = 'lstm'." if criterion.kind == "next-token" else ""
    names = ", ".join(list(parameters_of(module))[:8])
    return (
        f". Its forward takes ({names}). A dict is passed as keywords, with its labels under 'label', and a tuple as "
        "arguments, with its labels last. Rename the entries, or have collate= return (inputs, labels)."
    )


def smallest_batch(module: nn.Module, examples: Samples, call: Call = Call()) -> int:
    """1, or 2 for a module that fails on a batch of one, as after squeeze()."""
    try:
        call.single(copy_of(module), *trial_batch(examples, [0]), 1)
    except Exception:
        return 2
    return 1


def _check_outputs(outputs: Any, labels: Tree, criterion: Criterion) -> None:
    scores = criterion.call.scores(outputs)
    if isinstance(scores, Tensor) and fits(tuple(scores.shape), labels, criterion):
        return
    found = f"the shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
    problem = f"model: it does not fit the data. For 3 samples it returned {found}"
    if criterion.kind == "other":
        raise InputError(f"{problem}, but it should return a tensor, or a tuple or a dict of them.")
    need = "the labels need outputs" if criterion.kind == "regression" else f"{criterion.outputs} classes need scores"
    advice = " If your loss takes other outputs, set task.kind to 'regression' or 'other'." * criterion.has_users_loss
    raise InputError(f"{problem}, but {need} of shape {_wanted(labels, criterion)}.{advice}")


def _wanted(labels: Tensor, criterion: Criterion) -> tuple[int, ...]:
    count, classes = len(labels), criterion.outputs or 0
    if criterion.kind == "multi-label":
        return count, classes, *labels.shape[2:]
    if criterion.kind != "segmentation":
        return *labels.shape[: 1 + (criterion.kind == "next-token")], classes
    places = places_of(labels, criterion)
    return (count, classes, *places) if criterion.class_dim == 1 else (count, *places, classes)


def places_of(masks: Tensor, criterion: Criterion) -> tuple[int, ...]:
    """The shape of a mask, without any dimension for channels."""
    return tuple(masks.shape[1 + (criterion.is_spread or (masks.ndim > 2 and masks.shape[1] == 1)) :])


def fits(shape: tuple[int, ...], labels: Tree, criterion: Criterion) -> bool:
    """Whether the scores have a shape that the task can read."""
    if criterion.kind == "other":
        return True
    wanted = list(_wanted(labels, criterion))
    at = 1 if criterion.kind == "multi-label" or (criterion.kind == "segmentation" and criterion.class_dim == 1) else -1
    found = [*shape, 1] if len(shape) == len(wanted) - 1 else list(shape)
    if len(found) != len(wanted):
        return False
    width, needed = found.pop(at), wanted.pop(at)
    if criterion.kind == "multi-label" or (criterion.kind == "regression" and criterion.own_loss is None):
        return found == wanted and width == needed
    # A single score will do for two classes. A user's loss may take more outputs than there are values.
    is_single = criterion.has_accuracy and needed == 2 and width == 1
    return found == wanted and (
        width >= needed or (is_single and (criterion.kind != "next-token" or criterion.has_users_loss))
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
