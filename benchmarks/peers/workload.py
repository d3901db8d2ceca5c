"""An experiment as fedplat runs it, and as a job that gives the peers the same clients and first weights."""

from __future__ import annotations

import copy
import importlib
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fedplat
from fedplat.config.load import Layer, resolve
from fedplat.core.work import Training
from fedplat.runner.prepare import built_model, prepare
from peers.job import Job, Stopwatch, Timed

FILE = Path(__file__).parents[1] / "speed.toml"


def _optimizer(train: Training) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    options = {"lr": train.lr, "weight_decay": train.weight_decay}
    if not train.is_adam:
        return torch.optim.SGD, options | {"momentum": train.momentum}
    kind = torch.optim.AdamW if train.optimizer == "adamw" else torch.optim.Adam
    return kind, options | {"betas": (train.beta_1, train.beta_2), "eps": train.eps}


class Workload:
    def __init__(self, overrides: dict[str, object], file: Path = FILE) -> None:
        self._overrides, self._file = overrides, file
        prepared = prepare(resolve([Layer.of(file), Layer.of(overrides)]))
        self.experiment, self._local = prepared.experiment, prepared.local
        self.device, sizes = self._local.device, self._local.data.sizes
        if self.experiment.train.epochs != 1:
            raise SystemExit("train.epochs: the peers train for one epoch, so it should be 1.")
        #: fedplat counts recurrent layers and attention as the matrix products that they are made of.
        self.round_flops = prepared.cost.sample_flops * sizes.mean() * self.experiment.clients_per_round

    def job(self, model: nn.Module | None = None) -> Job:
        """`model` stands in for a pretrained one, and must have the same names for its weights."""
        experiment, data = self.experiment, self._local.data
        model, is_pretrained = model or self._users_model(), model is not None
        # fedplat keeps a pretrained model's frozen weights apart, and the stand-in has loaded those itself.
        if model.load_state_dict(self._local.module.state_dict(), strict=not is_pretrained).unexpected_keys:
            raise SystemExit("The peers' model lacks some of the weights that fedplat trains.")
        pool, rows = data.shards(list(range(len(data.sizes))))
        return Job(
            model.to(self.device),
            [pool.take(torch.from_numpy(own).to(self.device)) for own in rows],
            *(experiment.rounds, experiment.clients_per_round, experiment.train.batch_size, experiment.seed),
            *_optimizer(experiment.train),
            experiment.train.clip_norm,
        )

    def _users_model(self) -> nn.Module:
        """A file's network is imported by the file's name, so that a peer's process can import it too."""
        file, _, name = self.experiment.model.kind.rpartition(":")
        if file.endswith(".py"):
            return getattr(importlib.import_module(Path(file).stem), name)()
        return built_model(self.experiment, None, self._local.data.preprocessing)

    def run_fedplat(self, cores: int) -> Timed:
        watch, overrides = Stopwatch(), self._overrides | {"engine.threads": cores}
        with tempfile.TemporaryDirectory() as folder:
            run = fedplat.simulate(self._file, overrides=overrides, out=folder, on_round=watch.lap)
            return Timed(watch.round_s, {name: tensor.clone() for name, tensor in run.state_dict().items()})

    @torch.no_grad()
    def accuracy(self, model: nn.Module, weights: dict[str, Tensor]) -> float:
        test, model = self._local.data.test, copy.deepcopy(model).eval()
        assert test is not None
        model.load_state_dict(weights)
        inputs, labels = test.take(torch.arange(len(test)))
        guesses = torch.cat([model(some).argmax(1) for some in inputs.split(100)])
        return (guesses == labels).float().mean().item()
