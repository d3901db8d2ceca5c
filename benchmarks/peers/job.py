"""What a peer is given and what it returns. This needs only PyTorch, so that it loads in any peer's environment."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Shard = tuple[Tensor, Tensor]


class Timed(NamedTuple):
    round_s: list[float]
    weights: dict[str, Tensor]


@dataclass
class Stopwatch:
    """Times rounds from one end to the next. The first has no end before it, and the last may be evaluated."""

    ends: list[float] = field(default_factory=list)

    def lap(self, *_: object) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())

    @property
    def round_s(self) -> list[float]:
        return [end - start for start, end in itertools.pairwise(self.ends[:-1])]


@dataclass(frozen=True)
class Job:
    """FedAvg with one local epoch, from the weights that `model` has. A peer trains copies of it."""

    model: nn.Module
    shards: list[Shard]
    rounds: int
    cohort: int
    batch: int
    seed: int
    optimizer_class: type[torch.optim.Optimizer]
    optimizer_options: dict[str, Any]
    clip_norm: float | None = None

    def optimizer(self, parameters: Iterable[Tensor], **options: Any) -> torch.optim.Optimizer:
        return self.optimizer_class([p for p in parameters if p.requires_grad], **self.optimizer_options | options)

    def cohorts(self) -> Iterator[list[int]]:
        generator = torch.Generator().manual_seed(self.seed)
        for _ in range(self.rounds):
            yield torch.randperm(len(self.shards), generator=generator)[: self.cohort].tolist()


def averaged(model: nn.Module) -> list[Tensor]:
    """The trainable parameters, and buffers such as BatchNorm's statistics."""
    buffers = [buffer for buffer in model.buffers() if buffer.is_floating_point()]
    return [parameter for parameter in model.parameters() if parameter.requires_grad] + buffers
