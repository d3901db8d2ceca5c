"""Counts the work that a user's own ClientApp does in PyTorch, so that the clock can charge for it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedplat.models.cost import FlopCount

#: What a pass without gradients costs, as a share of a training step.
FORWARD_SHARE = 1 / 3


@dataclass
class Usage:
    """Calls of the model, which is the first module with parameters that the app calls."""

    steps: int = 0
    samples: int = 0
    largest_batch: int = 0
    passes: int = 0
    passed_samples: int = 0
    parameters: int = 0
    flops: int = 0

    @property
    def charged_steps(self) -> float:
        return self.steps + FORWARD_SHARE * self.passes

    @property
    def charged_samples(self) -> float:
        return self.samples + FORWARD_SHARE * self.passed_samples


@contextmanager
def metered(flops: bool) -> Iterator[Usage]:
    """Counting FLOPs slows small models several times over, so it is done only if asked for."""
    usage, models = Usage(), list[nn.Module]()

    def note(module: nn.Module, args: tuple[Any, ...]) -> None:
        if not models and (parameters := sum(parameter.numel() for parameter in module.parameters())):
            models.append(module)
            usage.parameters = parameters
        if not models or module is not models[0]:
            return
        batch = next((len(arg) for arg in args if isinstance(arg, Tensor) and arg.ndim), 0)
        if torch.is_grad_enabled():
            usage.steps, usage.samples = usage.steps + 1, usage.samples + batch
            usage.largest_batch = max(usage.largest_batch, batch)
        else:
            usage.passes, usage.passed_samples = usage.passes + 1, usage.passed_samples + batch

    counter = FlopCount() if flops else None
    with nn.modules.module.register_module_forward_pre_hook(note), counter or nullcontext():
        try:
            yield usage
        finally:
            usage.flops = counter.flops if counter else 0
