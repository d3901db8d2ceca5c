"""The speed workload in plain tensors, so that every peer gets fedplat's clients and first weights."""

from __future__ import annotations

import copy
import itertools
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedplat.config.load import Layer, resolve
from fedplat.runner.prepare import prepare

FILE = Path(__file__).parents[1] / "speed.toml"


class Timed(NamedTuple):
    round_s: list[float]
    accuracy: float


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


class Workload:
    def __init__(self, overrides: dict[str, object]) -> None:
        prepared = prepare(resolve([Layer.of(FILE), Layer.of(overrides)]))
        experiment, local = prepared.experiment, prepared.local
        self.overrides, self.rounds, self.cohort = overrides, experiment.rounds, experiment.clients_per_round
        self.seed = experiment.seed
        self.batch, self.lr, self.device = experiment.train.batch_size, experiment.train.lr, local.device
        pool, rows = local.data.shards(list(range(len(local.data.sizes))))
        self.shards: list[tuple[Tensor, Tensor]] = [pool.take(torch.from_numpy(own).to(self.device)) for own in rows]
        self.round_flops = prepared.cost.sample_flops * local.data.sizes.mean() * self.cohort
        assert local.data.test is not None
        self._model, self._test = local.module, local.data.test.take(torch.arange(len(local.data.test)))

    def model(self) -> nn.Module:
        return copy.deepcopy(self._model).to(self.device)

    @torch.no_grad()
    def accuracy(self, model: nn.Module) -> float:
        inputs, labels = self._test
        guesses = torch.cat([model.eval()(some).argmax(1) for some in inputs.split(250)])
        return (guesses == labels).float().mean().item()
