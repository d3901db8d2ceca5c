"""The optimiser of a chunk's clients, and its step on a full copy of a parameter: by optimizer.c, or by torch.

The engine folds -lr into each client's loss, so a gradient here is a ready-made step. For Adam it only has the sign.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedplat.clients.engines.batched.native import Kernels
from fedplat.clients.engines.batched.structures import packed
from fedplat.core.work import Training

#: A linear layer's inputs and the errors at its outputs, each as (clients, rows, features).
Product = tuple[Tensor, Tensor]


def rule_fields(settings: Training, pull: float) -> list[float]:
    """Those of `Rule` in optimizer.h."""
    moments = (settings.beta_1, settings.beta_2) if settings.is_adam else (settings.momentum, -1)
    return list(map(float, (*moments, settings.eps, settings.coupled_decay, settings.decoupled_decay, pull)))


@dataclass(frozen=True)
class StepRule:
    settings: Training
    #: One for each client.
    rates: Tensor
    kernels: Kernels | None = None
    #: The algorithm's pull toward the start. Where gradients are clipped, it is part of them and not of the step.
    pull: float = 0.0
    clipped_pull: float = 0.0

    @property
    def lr(self) -> Tensor:
        """What is in the gradients. Adam scales its own steps."""
        return torch.ones_like(self.rates) if self.settings.is_adam else self.rates

    @cached_property
    def _packed(self) -> bytes:
        return packed(*rule_fields(self.settings, self.pull))

    @cached_property
    def is_plain(self) -> bool:
        """Whether a step only adds the gradient."""
        return not (self.settings.moments or self.settings.weight_decay or self.pull)

    @property
    def is_linear(self) -> bool:
        """Whether a weight stays a sum of the start and the gradients, each with a factor."""
        return not self.settings.is_adam and self.settings.clip_norm is None

    def take_step(
        self, values: Tensor, moments: Sequence[Tensor], start: Tensor, number: int, gradient: Tensor | Product
    ) -> None:
        """Step `number`, from 1, of the first clients. All lie alike in memory, and the moments begin with any values.

        Only the native kernels take a gradient as the `Product` that it is.
        """
        if self.kernels is None:
            assert isinstance(gradient, Tensor)
            self._torchs_step(values, moments, start, number, gradient)
            return
        state = values, *(*moments, None, None)[:2], start, number, values.shape[0], start.numel(), self.rates
        given = (
            (gradient, None, None, 0, 0) if isinstance(gradient, Tensor) else (None, *gradient, *gradient[0].shape[1:])
        )
        self.kernels.library.descend_each(self._packed + packed(*state, *given))

    def _torchs_step(self, values: Tensor, moments: Sequence[Tensor], start: Tensor, number: int, step: Tensor) -> None:
        settings, shape = self.settings, (-1, *[1] * start.ndim)
        lr, rates = self.lr[: values.shape[0]].view(shape), self.rates[: values.shape[0]].view(shape)
        if settings.coupled_decay:
            step = step.addcmul(values, lr, value=-settings.coupled_decay)
        if self.pull:
            step = step.addcmul(values - start, lr, value=-self.pull)
        for moment in moments if number == 1 else ():
            moment.zero_()
        if not settings.is_adam:
            values += torch.add(step, moments[0], alpha=settings.momentum, out=moments[0]) if moments else step
            return
        if settings.decoupled_decay:
            values *= 1 - rates * settings.decoupled_decay
        values.addcmul_(settings.adam_step(moments[0], moments[1], step, number), rates)
