"""Finds out whether a module is an MLP (linear layers with ReLU between them), however its forward is written."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.engines.batched.client_tensor import DESCRIPTIONS, RELUS
from fedplat.clients.engines.batched.side_effects import without_effects
from fedplat.core import seeding
from fedplat.data.federated import example
from fedplat.models.calling import Call
from fedplat.models.clone import copy_of

_RESHAPES = (torch.flatten, Tensor.flatten, torch.reshape, Tensor.reshape, Tensor.view)
_BATCHES = (1, 2, 5, 67)
#: Each step of each client reads the weights behind the first layer. Past so many, they would not stay in the cache.
_MOST_WEIGHTS = 2_000_000


class LinearNames(NamedTuple):
    """The names of a linear layer's parameters."""

    weight: str
    bias: str | None


class _NotMLP(Exception):
    pass


class _MLPTracer(TorchFunctionMode):
    """Follows one tensor from call to call. Any other call ends the trace."""

    def __init__(self, module: nn.Module, inputs: Tensor) -> None:
        super().__init__()
        self._names = {id(value): name for name, value in module.named_parameters() if value.requires_grad}
        self.latest = inputs
        self.linears: list[LinearNames] = []
        self.awaits_relu = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in DESCRIPTIONS:
            return func(*args, **kwargs or {})
        if not args or args[0] is not self.latest or not torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled():
            raise _NotMLP
        result = func(*args, **kwargs or {})
        if func is functional.linear and not (self.awaits_relu or kwargs) and result.ndim == 2:
            weight, bias = (value is not None and self._names.pop(id(value)) for value in (*args[1:], None)[:2])
            self.linears.append(LinearNames(str(weight), bias or None))
            self.awaits_relu = True
        elif func in RELUS and self.awaits_relu:
            self.awaits_relu = False
        elif func not in _RESHAPES or len(result) != len(args[0]) or result.dtype != torch.float32:
            raise _NotMLP
        self.latest = result
        return result


def _trace(module: nn.Module, inputs: Tensor) -> list[LinearNames] | None:
    try:
        with torch.enable_grad(), _MLPTracer(module, inputs) as tracer:
            outputs = module(inputs)
    except Exception:
        return None
    return tracer.linears if outputs is tracer.latest and tracer.awaits_relu and outputs.ndim == 2 else None


_found = WeakKeyDictionary[LocalTraining, list[LinearNames] | None]()


def mlp_layers(local: LocalTraining) -> list[LinearNames] | None:
    """None unless the module is such an MLP, and is trained under cross-entropy with no more than a pull added."""
    if local not in _found:
        _found[local] = _detect(local)
    return _found[local]


def _detect(local: LocalTraining) -> list[LinearNames] | None:
    train, criterion, module = local.settings, local.evaluator.criterion, local.module
    is_plain = not (local.algorithm.defines("offset") or local.algorithm.defines("penalty") or train.clip_norm)
    # A hook would no longer be called.
    has_hooks = any(layer._forward_hooks or layer._forward_pre_hooks for layer in module.modules())
    if (
        not is_plain
        or criterion.kind != "classification"
        or criterion.own_loss
        or criterion.is_spread
        or criterion.call != Call()
        or local.augmentation
        or local.data.is_lazy
        or has_hooks
        or local.all_shared().layout.buffer_names
    ):
        return None
    module, inputs = copy_of(module), example(local.data, max(_BATCHES)).inputs
    # The kernel runs none of the module's Python, which must therefore do nothing else.
    with seeding.seeded_torch(local.seed, "mlp_detect"):
        traces = without_effects(lambda: [_trace(module, inputs[:count].clone()) for count in _BATCHES])
    first, *others = traces or [None]
    names = {name for linear in first or () for name in linear if name}
    shapes, own = local.all_shared().layout.shapes, local.layout.local
    if not first or any(other != first for other in others) or names != shapes.keys():
        return None
    if any(linear.bias and (linear.bias in own) != (linear.weight in own) for linear in first):
        return None
    if shapes[first[-1].weight][0] < (criterion.outputs or 0):
        return None
    later_weights = sum(math.prod(shapes[linear.weight]) for linear in first[1:])
    return first if later_weights <= _MOST_WEIGHTS else None
