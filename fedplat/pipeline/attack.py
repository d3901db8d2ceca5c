"""An engine whose hostile clients change their updates after training, and before any codec."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fedplat.clients.engines.base import Corrections, Engine, uncorrected
from fedplat.core import seeding
from fedplat.core.updates import DenseDeltas, Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Work
from fedplat.data.attacks import Attackers


@dataclass(frozen=True)
class Tampering:
    engine: Engine
    attackers: Attackers

    def train(
        self, work: Sequence[Work], weights: Weights, corrections: Corrections = uncorrected
    ) -> Iterator[Updates]:
        return map(self._tampered, self.engine.train(work, weights, corrections))

    def _tampered(self, chunk: Updates) -> Updates:
        settings = self.attackers.settings
        if not (rows := [row for row, w in enumerate(chunk.work) if self.attackers.attacks(w.client, w.round)]):
            return chunk
        deltas = chunk.deltas()
        for work, delta in ((chunk.work[row], deltas[row]) for row in rows):
            if settings.kind == "noise":
                rng = seeding.generator(self.attackers.seed, "attack", work.stream, work.client)
                noise = torch.from_numpy(rng.standard_normal(len(delta), np.float32)).to(delta)
                delta += noise * (settings.factor * delta.norm() / noise.norm())
            else:
                delta *= -settings.factor if settings.kind == "sign-flip" else settings.factor
        return Updates(chunk.work, chunk.losses, chunk.buffers, DenseDeltas(deltas))
