"""The stage in which simulated hostile clients change their updates, after training and before any codec."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

from fedplat.core import seeding
from fedplat.data.attacks import Attackers
from fedplat.pipeline.base import Outgoing, Stage


@dataclass(frozen=True)
class Tamper(Stage):
    attackers: Attackers

    name: ClassVar[str] = "attack"

    def send(self, chunk: Outgoing) -> None:
        attackers, settings = self.attackers, self.attackers.settings
        hostile = {row: task for row, task in enumerate(chunk.tasks) if attackers.attacks(task.client, task.round)}
        if not hostile:
            return
        deltas = chunk.updates.deltas()
        for row, task in hostile.items():
            delta = deltas[row]
            if settings.kind == "noise":
                rng = seeding.generator(attackers.seed, "attack", task.stream, task.client)
                noise = torch.from_numpy(rng.standard_normal(len(delta), np.float32)).to(delta)
                delta += noise * (settings.factor * delta.norm() / noise.norm())
            else:
                delta *= -settings.factor if settings.kind == "sign-flip" else settings.factor
        chunk.updates = chunk.updates.with_deltas(deltas)
