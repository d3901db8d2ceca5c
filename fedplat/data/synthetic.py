"""FedProx's Synthetic(alpha, beta), generated a client at a time so that memory follows the cohort.

A client holds 50 + floor(lognormal(4, 2)) samples. It draws u from N(0, alpha) and B from N(0, beta), then its
weights from N(u, 1) and its feature means from N(B, 1). Feature j has variance j^-1.2, and the label is the
largest linear score. As u shifts all scores alike, alpha changes no label. The cap on a client's size and the
test set of fixed size are ours.
"""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fedplat.core import seeding
from fedplat.data.federated import Samples
from fedplat.data.preprocessing import Preprocessing

if TYPE_CHECKING:
    import torch

FEATURES = 60
CLASSES = 10
TEST_SAMPLES = 10_000
_DEVIATIONS = np.arange(1, FEATURES + 1) ** -0.6


class SyntheticData:
    class_names = tuple(str(label) for label in range(CLASSES))
    names = ()
    is_lazy = False
    preprocessing = Preprocessing(input_shape=[FEATURES], classes=list(class_names))

    def __init__(self, seed: int, clients: int, alpha: float, beta: float, iid: bool, max_samples: int) -> None:
        self._seed, self._alpha, self._beta, self._iid = seed, alpha, beta, iid
        self._device: torch.device | None = None
        self._shared = self._draw_rule(seeding.generator(seed, "synthetic-shared"), 0.0)
        spread = seeding.normal(seed, "synthetic-size", 0, np.arange(clients))[0]
        self.sizes = np.minimum(50 + np.exp(4 + 2 * spread), max_samples).astype(np.int64)
        # Fresh samples from clients chosen by size, so that the test set is distributed as the pooled data.
        owners = seeding.generator(seed, "synthetic-owners").choice(
            clients, TEST_SAMPLES, p=self.sizes / self.sizes.sum()
        )
        chosen, counts = np.unique(owners, return_counts=True)
        self.test = self._generate("synthetic-test", chosen.tolist(), counts.tolist())

    def shards(self, clients: Sequence[int]) -> tuple[Samples, list[NDArray[np.int64]]]:
        sizes = self.sizes[clients]
        pool = self._generate("synthetic-train", clients, sizes.tolist())
        return pool, np.split(np.arange(len(pool)), np.cumsum(sizes)[:-1])

    def fingerprint(self) -> str:
        settings = repr((self._seed, self._alpha, self._beta, self._iid))
        return hashlib.sha256(settings.encode() + self.sizes.tobytes()).hexdigest()

    def to(self, device: torch.device) -> SyntheticData:
        moved = copy.copy(self)
        moved._device, moved.test = device, self.test.to(device)
        return moved

    @staticmethod
    def _draw_rule(rng: np.random.Generator, mean: float) -> NDArray[np.float64]:
        """Labelling weights, with the biases as the last row."""
        return rng.normal(mean, 1, (FEATURES + 1, CLASSES))

    def _generate(self, purpose: str, clients: Sequence[int], counts: Sequence[int]) -> Samples:
        inputs, labels = [], []
        for client, count in zip(clients, counts, strict=True):
            rule, means = self._shared, np.zeros(FEATURES)
            if not self._iid:
                own = seeding.generator(self._seed, "synthetic-client", client=client)
                rule = self._draw_rule(own, own.normal(0, self._alpha))
                means = own.normal(own.normal(0, self._beta), 1, FEATURES)
            noise = seeding.generator(self._seed, purpose, client=client).standard_normal((count, FEATURES))
            features = means + noise * _DEVIATIONS
            inputs.append(features.astype(np.float32))
            # einsum stays on this thread. NumPy's BLAS would start threads that compete with torch's.
            labels.append((np.einsum("nf,fc->nc", features, rule[:-1]) + rule[-1]).argmax(1))
        pool = Samples.of(np.concatenate(inputs), np.concatenate(labels))
        return pool if self._device is None else pool.to(self._device)
