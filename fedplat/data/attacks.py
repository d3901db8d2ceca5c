"""Simulated clients that attack: the settings, who attacks, and what they do to their own samples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedplat.core import seeding
from fedplat.core.errors import InputError
from fedplat.core.settings import Settings
from fedplat.data.federated import FederatedData, Samples

if TYPE_CHECKING:
    from torch import Tensor


class Attack(Settings):
    """Simulated clients that harm the model. No part of a strategy is told who they are."""

    kind: Literal["none", "label-flip", "sign-flip", "scaled", "noise", "backdoor"] = Field(
        "none", description="what they do"
    )
    share: float = Field(0.2, ge=0, le=1, description="share of the clients that attack")
    clients: list[int] | None = Field(None, description="these clients, in place of a share")
    scale: float | None = Field(
        None,
        gt=0,
        le=1e12,
        description="factor on the update, or the noise's norm over its; none: 10 for scaled and noise, else 1",
    )
    round: int = Field(1, ge=1, description="the first round in which they attack")
    target: int = Field(0, ge=0, description="the class that a backdoor's trigger leads to, by its number")
    poison: float = Field(0.5, gt=0, le=1, description="share of an attacker's samples that get the trigger")

    @property
    def is_on(self) -> bool:
        return self.kind != "none"

    @property
    def factor(self) -> float:
        return self.scale or (10.0 if self.kind in ("scaled", "noise") else 1.0)

    @property
    def changes_updates(self) -> bool:
        return self.kind in ("sign-flip", "noise") or self.factor != 1


def with_trigger(inputs: Tensor) -> Tensor:
    """An image gets a white square in its last corner. Any other input gets a 3 in its last two values."""
    marked = inputs.contiguous().clone()
    if inputs.ndim == 4:
        side = max(2, min(inputs.shape[2:]) // 8)
        marked[:, :, -side:, -side:] = 1
    else:
        marked.view(len(inputs), -1)[:, -2:] = 3
    return marked


@dataclass(frozen=True)
class Attackers:
    settings: Attack
    members: frozenset[int]
    classes: int
    seed: int

    @classmethod
    def of(cls, settings: Attack, data: FederatedData, seed: int) -> Attackers | None:
        if not settings.is_on:
            return None
        known, filled = data.preprocessing, np.flatnonzero(data.sizes)
        if settings.kind in ("label-flip", "backdoor") and not known.has_class_numbers:
            raise InputError(f"attack.kind: {settings.kind} needs classes, and {known.lack}.")
        if settings.kind == "backdoor" and known.input_type != "float32":
            raise InputError("attack.kind: a backdoor's trigger needs inputs that are not tokens.")
        if settings.kind == "backdoor" and settings.target >= known.outputs:
            raise InputError(f"attack.target: found {settings.target}, but classes run from 0 to {known.outputs - 1}.")
        drawn = seeding.generator(seed, "attackers").permutation(filled)[: round(settings.share * len(filled))].tolist()
        return cls(settings, frozenset(drawn if settings.clients is None else settings.clients), known.outputs, seed)

    def attacks(self, client: int, round: int) -> bool:
        return round >= self.settings.round and client in self.members

    def poisoned(
        self, pool: Samples, shards: list[NDArray[np.int64]], clients: Sequence[int], round: int
    ) -> tuple[Samples, list[NDArray[np.int64]]]:
        kind = self.settings.kind
        if kind not in ("label-flip", "backdoor") or not any(self.attacks(client, round) for client in clients):
            return pool, shards
        pool, marked = pool.subset(np.concatenate(shards)), []
        labels, shards = pool.labels, np.split(np.arange(len(pool)), np.cumsum(list(map(len, shards)))[:-1])
        for client, own in zip(clients, shards, strict=True):
            if not (self.attacks(client, round) and len(own)):
                continue
            if kind == "backdoor":
                order = seeding.generator(self.seed, "poison", client=client).permutation(own)
                marked.append(order[: math.ceil(self.settings.poison * len(own))])
                labels[marked[-1]] = self.settings.target
            else:
                labels[own] = self.classes - 1 - labels[own]
        pool = pool.relabelled(labels)
        return pool.marked(np.concatenate(marked), with_trigger) if marked else pool, shards
