"""Client-level differential privacy, after DP-FedAvg (McMahan et al., 2018).

Each client joins a round by its own coin. The server clips each delta, adds them up with Gaussian noise, and divides
by the cohort's expected size. The coins and the noise come from a secret key, and not from the seed.
"""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedplat.core import seeding
from fedplat.core.context import Context
from fedplat.core.secret_draws import SecretDraws
from fedplat.core.settings import FreeOnResume, SentToClients, Settings
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.pipeline.base import Receiver, Stage
from fedplat.strategies.accounting import LEAST_NOISE, MOST_NOISE
from fedplat.strategies.aggregators import Aggregator
from fedplat.strategies.robust import clipping_factors
from fedplat.strategies.selectors import Selector

if TYPE_CHECKING:
    from torch import Tensor

#: The entry of the stage's state that holds the next round's bound, where that adapts. It is public.
CLIP = "clip"
_LEAST_CLIP, _MOST_CLIP = 1e-12, 1e12
#: The count raises the updates' noise by 2.6%. The rate is that of Andrew et al.
_COUNT_SHARE, _CLIP_RATE = 0.05, 0.2


class Privacy(Settings):
    """Differential privacy. It is on once `noise` or `target_epsilon` is set."""

    unit: SentToClients[Literal["client", "record"]] = Field(
        "client", description="what is hidden: all of a client's data, or any one record, by DP-SGD at each site"
    )
    noise: float | None = Field(
        None, ge=LEAST_NOISE, le=MOST_NOISE, description="the noise's deviation over the clipping norm"
    )
    target_epsilon: FreeOnResume[float | None] = Field(
        None, gt=0, description="use the least noise that spends at most this; with noise, it is only a limit"
    )
    clip: float = Field(
        1.0, ge=_LEAST_CLIP, le=_MOST_CLIP, description="the largest norm of a client's update, or a record's gradient"
    )
    clip_quantile: float | None = Field(
        None, gt=0, lt=1, description="adapt the bound, from clip on, until this share of the updates is within it"
    )
    delta: float = Field(1e-5, ge=1e-30, lt=1, description="keep it well below 1 / clients, or 1 / a site's records")
    max_epsilon: FreeOnResume[float | None] = Field(
        None, gt=0, description="refuse a run, or under record a task, that would spend more"
    )
    keep_records: FreeOnResume[bool] = Field(
        False, description="keep counts, bytes and times, which have no noise, when the run ends"
    )

    @property
    def is_on(self) -> bool:
        """For each client. Privacy for each record is a matter of local training, and has no part on the server."""
        return not self.is_per_record and (self.noise is not None or self.target_epsilon is not None)

    @property
    def is_per_record(self) -> bool:
        return self.unit == "record"

    @property
    def is_asked_for(self) -> bool:
        """For either unit."""
        return self.is_on or self.is_per_record

    @property
    def withholds_records(self) -> bool:
        return self.is_on and not self.keep_records

    @property
    def most_epsilon(self) -> float | None:
        return min((most for most in (self.max_epsilon, self.target_epsilon) if most is not None), default=None)

    @property
    def count_share(self) -> float:
        """The share s of the squared sensitivity that goes to the count of unclipped clients.

        A client adds its clipped update times sqrt(1 - s), and beside it clip * sqrt(s), which is negative if it was
        clipped. Together those have a norm of at most `clip`, so one Gaussian mechanism covers both.
        """
        return 0.0 if self.clip_quantile is None else _COUNT_SHARE

    def next_clip(self, clip: float, unclipped_share: float) -> float:
        """The geometric step of Andrew et al. (2021). The share has noise, so it may lie outside 0 to 1."""
        if self.clip_quantile is None:
            return clip
        excess = min(max(unclipped_share - self.clip_quantile, -1.0), 1.0)
        return min(max(clip * math.exp(-_CLIP_RATE * excess), _LEAST_CLIP), _MOST_CLIP)


def round_draws(context: Context) -> SecretDraws:
    """Under a key that only the part's state holds, with the round as the nonce."""
    return SecretDraws(context.state.setdefault("key", secrets.token_bytes(32)), context.round)


class PoissonSelector(Selector):
    """Each client joins by its own secret coin."""

    chance: float
    clients: int

    def select(self, context: Context, available: NDArray[np.int64], count: int) -> Sequence[int]:
        cohort: list[int] = available[round_draws(context).uniform(self.clients)[available] < self.chance].tolist()
        return cohort


class InTurns(Selector):
    """Clients take turns in one shuffled order, so each is in as few rounds as can be. Nothing about it is secret."""

    clients: int
    each_round: int

    def select(self, context: Context, available: NDArray[np.int64], count: int) -> Sequence[int]:
        places = seeding.generator(context.seed, "turns").permutation(self.clients)[available]
        is_due = (places - (context.round - 1) * self.each_round) % self.clients < self.each_round
        cohort: list[int] = available[is_due].tolist()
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
    # Its state is the key and the bound.
    outlasts_shape: ClassVar[bool] = True

    def receiver(self, context: Context, model: Weights) -> Receiver:
        return _ClipAndNoiseReceiver(self, context, model)


class _ClipAndNoiseReceiver(Receiver):
    def __init__(self, stage: ClipAndNoise, context: Context, model: Weights) -> None:
        super().__init__()
        self._settings, self._count, self._context, self._model = stage.settings, stage.count, context, model
        self._clip: float = context.state.get(CLIP, stage.settings.clip)
        #: The clients that were within the bound, less those that were not.
        self._lead = 0

    def updates(self, chunks: Iterable[Updates]) -> Iterator[Updates]:
        for chunk in chunks:
            factors = clipping_factors(deltas := chunk.deltas(), self._clip)
            self._lead += 2 * int((factors == 1).sum()) - len(factors)
            yield chunk.with_deltas(deltas * factors[:, None])

    def finish(self, delta: Tensor | None) -> Tensor:
        """A round with no updates gets its noise too, or the model would show that it had none."""
        settings, share = self._settings, self._settings.count_share
        assert settings.noise is not None
        normal = round_draws(self._context).normal((len(self._model.vector) + 1,))
        if share:
            lead = self._lead + float(normal[-1]) * settings.noise / math.sqrt(share)
            self._context.state[CLIP] = settings.next_clip(self._clip, 0.5 + lead / (2 * self._count))
        noise = normal[:-1] * (settings.noise * self._clip / self._count / math.sqrt(1 - share))
        return (noise if delta is None else noise + delta.cpu()).to(self._model.vector)

    def measures(self) -> dict[str, Any]:
        return {"clip": self._clip}
