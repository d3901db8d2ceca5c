"""Ties devices to data, so that slow, badly connected or absent clients hold other classes than the rest."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedplat.core import seeding
from fedplat.core.errors import InputError
from fedplat.core.settings import Settings

Floats = NDArray[np.float64]


class Tie(Settings):
    """How far a client's device follows from its labels: from 0, not at all, to 1, wholly. The fleet's mix stays."""

    speed: float = Field(0.0, ge=0, le=1, description="for its class of device, and its speed within that")
    link: float = Field(0.0, ge=0, le=1, description="for its link, within its class of device")
    availability: float = Field(0.0, ge=0, le=1, description="for whether it is ever online, and at what hours")

    @property
    def is_on(self) -> bool:
        return bool(self.speed or self.link or self.availability)


def label_scores(counts: Floats, seed: int) -> Floats:
    """A standard normal score for each row of label counts. It is high for clients that hold the disfavoured classes.

    The classes are put in an order at random, and the clients are ranked by the mean place of their labels in it.
    """
    from scipy.special import ndtri

    if counts.shape[1] < 2:
        raise InputError("fleet.tie: it ties devices to classes, and this data has none. Leave it out.")
    rng = seeding.generator(seed, "tie")
    places = counts @ rng.permutation(counts.shape[1]) / counts.sum(1).clip(min=1)
    ranks = np.argsort(np.lexsort((rng.random(len(places)), places)))
    scores: Floats = ndtri((ranks + 0.5) / len(ranks))
    return scores


class Ties:
    """Mixes clients' scores into their own draws, which keep their distribution. The strength is the correlation."""

    def __init__(self, settings: Tie, scores: Floats | None) -> None:
        self._scores = scores
        self.speed, self.link, self.availability = settings.speed, settings.link, settings.availability

    def normal(self, strength: float, clients: NDArray[np.int64], draws: Floats) -> Floats:
        if self._scores is None or not strength:
            return draws
        mixed: Floats = strength * self._scores[clients] + math.sqrt(1 - strength**2) * draws
        return mixed

    def uniform(self, strength: float, clients: NDArray[np.int64], draws: Floats) -> Floats:
        if self._scores is None or not strength:
            return draws
        from scipy.special import ndtr, ndtri

        mixed: Floats = ndtr(self.normal(strength, clients, ndtri(draws.clip(1e-12, 1 - 1e-12))))
        return mixed
