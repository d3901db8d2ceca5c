"""Checks, before any training, that a user's loss will do here what it does in a plain PyTorch loop."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fedplat.core import seeding, trees
from fedplat.core.dispatch_mode import Watcher
from fedplat.core.errors import InputError, describe
from fedplat.data.federated import Samples
from fedplat.models.checks import foreign_parameter
from fedplat.models.label_forms import probe_batch
from fedplat.models.losses import Criterion, Loss

_LATER_CALLS = (2, 3, 10, 100, 10**4, 10**7)


class _ReadWatcher(Watcher):
    """Notes the memory that operations read."""

    def __init__(self) -> None:
        super().__init__()
        self.read = set[int]()

    def after(self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        tensors = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, Tensor) and not t.is_sparse]
        self.read.update(tensor.untyped_storage().data_ptr() for tensor in tensors)


def _numbers(loss: Any) -> list[tuple[Callable[[Any], None], float]]:
    """The plain numbers among a loss's attributes and variables, each with a function that sets it."""
    owner = getattr(loss, "__self__", loss)
    holders = [vars(part) for part in owner.modules()] if isinstance(owner, nn.Module) else []
    holders = holders or [getattr(owner, "__dict__", {}), getattr(loss, "__globals__", {})]
    found: list[tuple[Callable[[Any], None], Any]] = [
        (partial(holder.__setitem__, name), value) for holder in holders for name, value in holder.items()
    ]
    for cell in getattr(loss, "__closure__", None) or ():
        with suppress(ValueError):
            found.append((partial(setattr, cell, "cell_contents"), cell.cell_contents))
    return [(put, value) for put, value in found if type(value) in (int, float)]


def _changes_with_use(loss: Any, call: Callable[[], Tensor]) -> bool:
    """Whether it gives another value on the next call, or would once a counter that it keeps has run on."""
    first, before = call(), _numbers(loss)
    values = [call()]
    counters = [
        (put, was, now - was) for (put, was), (_, now) in zip(before, _numbers(loss), strict=False) if now != was
    ]
    for calls in _LATER_CALLS if counters else ():
        for put, was, step in counters:
            put(was + calls * step)
        values.append(call())
    for put, was, _ in counters:
        put(was)
    return not all(torch.allclose(first, value, rtol=1e-6, atol=0, equal_nan=True) for value in values)


class ManyArguments(nn.Module):
    """One of torch's losses that takes more than outputs and labels, such as CTCLoss or TripletMarginLoss.

    The module's outputs fill its parameters other than the targets, in order. The labels fill those that are left.
    """

    def __init__(self, loss: Loss, names: Sequence[str]) -> None:
        super().__init__()
        self.loss, self.names = loss, names

    @property
    def has_targets(self) -> bool:
        return any(name.startswith("target") for name in self.names)

    @classmethod
    def around(cls, loss: Loss) -> Loss:
        """`loss` itself, unless it is such a one."""
        function = getattr(loss, "forward", loss)
        if not getattr(function, "__module__", "").startswith("torch.nn") or inspect.isbuiltin(function):
            return loss
        names = [name for name, p in inspect.signature(function).parameters.items() if p.default is p.empty]
        return cls(loss, names) if len(names) > 2 else loss

    def forward(self, outputs: Any, labels: Any) -> Tensor:
        outputs, labels = (list(own) if isinstance(own, tuple | list) else [own] for own in (outputs, labels))
        given = dict(zip((name for name in self.names if not name.startswith("target")), outputs, strict=False))
        given |= zip([name for name in self.names if name not in given], labels, strict=False)
        loss: Any = self.loss
        return cast(Tensor, loss(**given))


def check_own_loss(module: nn.Module, examples: Samples, criterion: Criterion, original: nn.Module) -> None:
    """`module` is a copy of the user's `original`, and the criterion's loss is bound to that copy."""
    loss = criterion.own_loss
    assert loss is not None
    inputs, labels, count = probe_batch(module, examples)
    outputs, labels = criterion.call(module, inputs, labels), criterion.users_labels(labels)

    def call() -> Tensor:
        with seeding.seeded_module(0, "loss", 0, 0, torch.device("cpu")):
            return loss(*trees.cloned((outputs, labels)))

    try:
        with _ReadWatcher() as operands:
            found = call()
        is_stateful = isinstance(found, Tensor) and _changes_with_use(loss, call)
    except Exception as error:
        raise InputError(
            f"task.loss: on outputs {trees.described(outputs)} and labels {trees.described(labels)} it raised "
            f"{describe(error)}. Change the module's last layer or the labels to what the loss takes."
        ) from error
    if not (isinstance(found, Tensor) and found.requires_grad and (found.numel() == 1 or len(found) == count)):
        raise InputError(
            "task.loss: it should return a tensor with a gradient: the batch's mean, or a value for each sample."
        )
    for name, tensor in (*original.named_parameters(), *original.named_buffers()):
        is_stored = not (nn.parameter.is_lazy(tensor) or tensor.is_sparse) and tensor.numel()
        if is_stored and tensor.untyped_storage().data_ptr() in operands.read:
            raise InputError(
                f"task.loss: it reads {name} of your module by a way that cannot be pointed at a client's copy. Have "
                "the loss name the module itself, as in `model.parameters()`, or use fedplat.parts.Objective."
            )
    if (foreign := foreign_parameter(module, found)) is not None:
        raise InputError(
            f"task.loss: it uses a parameter of shape {tuple(foreign.shape)} that is not the model's, and would never "
            "be trained. Make it a parameter of the module that you pass as the model, or call requires_grad_(False). "
            "If it reads what a hook collects, have forward keep that in an attribute of the model instead."
        )
    if is_stateful:
        raise InputError(
            "task.loss: it gave two values for one batch, so it keeps state, which simulated clients would share. Keep "
            "that in a buffer of the model, and update it in forward. Draw random numbers without a generator."
        )
