"""Client-level differential privacy, after DP-FedAvg (McMahan et al., 2018).

Each client joins a round by its own coin. The server clips each delta, adds them up with Gaussian noise, and divides
by the cohort's expected size. The coins and the noise come from a secret key, and not from the seed.
"""

from __future__ import annotations

import functools
import logging
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedplat.core.context import Context
from fedplat.core.settings import FreeOnResume, Settings
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.pipeline.base import Receiver, Stage
from fedplat.strategies.aggregators import Aggregator
from fedplat.strategies.robust import clipping_factors
from fedplat.strategies.selectors import Selector

if TYPE_CHECKING:
    from torch import Tensor


class Privacy(Settings):
    """Client-level differential privacy. It is on once `noise` is set."""

    noise: float | None = Field(None, ge=1e-3, le=1e6, description="the noise's deviation over the clipping norm")
    clip: float = Field(1.0, ge=1e-12, le=1e12, description="the largest norm of a client's update")
    delta: float = Field(1e-5, ge=1e-30, lt=1, description="keep it well below 1 / clients")
    max_epsilon: FreeOnResume[float | None] = Field(
        None, gt=0, description="refuse a run whose rounds would spend more"
    )
    keep_records: FreeOnResume[bool] = Field(
        False, description="keep counts, bytes and times, which have no noise, when the run ends"
    )

    @property
    def is_on(self) -> bool:
        return self.noise is not None

    @property
    def withholds_records(self) -> bool:
        return self.is_on and not self.keep_records

    def epsilon(self, chance: float, rounds: int) -> float:
        """By Rényi accounting of the Poisson-sampled Gaussian, for adding or removing one client."""
        return composed_epsilon([(chance, self.noise or 0.0, rounds)], self.delta)


def composed_epsilon(runs: Sequence[tuple[float, float, int]], delta: float) -> float:
    """Of several runs together. Each has a client's chance of being in a round, its noise and its rounds."""
    from dp_accounting import rdp

    each = [(*_divergences(chance, noise), rounds) for chance, noise, rounds in runs]
    return float(rdp.compute_epsilon(each[0][0], sum(rounds * one_round for _, one_round, rounds in each), delta)[0])


@functools.cache
def _divergences(chance: float, noise: float) -> tuple[Any, Any]:
    import dp_accounting

    # It warns of each order that it has to leave out, which only loosens the bound.
    logging.getLogger("absl").setLevel(logging.ERROR)
    accountant = dp_accounting.rdp.RdpAccountant()
    accountant.compose(dp_accounting.PoissonSampledDpEvent(chance, dp_accounting.GaussianDpEvent(noise)))
    return accountant.orders, accountant.rdp


def secret_uniform(context: Context, count: int) -> NDArray[np.float64]:
    """Draws in (0, 1) from ChaCha20, under a key that only the part's state holds, with the round as the nonce."""
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

    key = context.state.setdefault("key", secrets.token_bytes(32))
    stream = Cipher(algorithms.ChaCha20(key, bytes(8) + context.round.to_bytes(8, "little")), None).encryptor()
    bits = np.frombuffer(stream.update(bytes(8 * count)), "<u8") >> np.uint64(12)
    return np.asarray((bits + 0.5) * 2.0**-52)


class PoissonSelector(Selector):
    """Each client joins by its own secret coin."""

    chance: float
    clients: int

    def select(self, context: Context, available: NDArray[np.int64], count: int) -> Sequence[int]:
        cohort: list[int] = available[secret_uniform(context, self.clients)[available] < self.chance].tolist()
        return cohort


class FixedCountMean(Aggregator):
    """The sum of the deltas over a number that no client can change."""

    count: int

    def combine(self, context: Context, chunks: Iterable[Updates]) -> Tensor | None:
        sums = (chunk.weighted_sum([1 / self.count] * len(chunk.work)).double() for chunk in chunks)
        first = next(sums, None)
        return None if first is None else sum(sums, first)


@dataclass(frozen=True)
class ClipAndNoise(Stage):
    """All of it is done on the server, which so need not trust a client to clip."""

    settings: Privacy
    #: What the aggregator divides by.
    count: int

    name: ClassVar[str] = "privacy"
    # Its state is the key.
    outlasts_shape: ClassVar[bool] = True

    def receiver(self, context: Context, model: Weights) -> Receiver:
        return _ClipAndNoiseReceiver(self, context, model)


class _ClipAndNoiseReceiver(Receiver):
    def __init__(self, stage: ClipAndNoise, context: Context, model: Weights) -> None:
        super().__init__()
        self._clip, self._context, self._model = stage.settings.clip, context, model
        self._deviation = (stage.settings.noise or 0.0) * self._clip / stage.count

    def updates(self, chunks: Iterable[Updates]) -> Iterator[Updates]:
        for chunk in chunks:
            deltas = chunk.deltas()
            yield chunk.with_deltas(deltas * clipping_factors(deltas, self._clip)[:, None])

    def finish(self, delta: Tensor | None) -> Tensor:
        """A round with no updates gets its noise too, or the model would show that it had none."""
        import torch

        draws = secret_uniform(self._context, len(self._model.vector))
        noise: Tensor = torch.special.ndtri(torch.from_numpy(draws)) * self._deviation
        return (noise if delta is None else noise + delta.cpu()).to(self._model.vector)
