"""What a part is told when it is called."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedplat.core import seeding
from fedplat.core.transport import Population
from fedplat.core.work import Training


@dataclass(frozen=True)
class Traffic:
    """The lengths of a round's messages, in bytes."""

    #: The whole model, as a client gets it the first time.
    model_bytes: int
    #: What a given client would be sent.
    down_bytes: Callable[[int], int]
    #: An estimate of an upload with no byte budget.
    up_bytes: int
    #: Whether the codec can meet a plan's `budget_bytes`.
    is_adjustable: bool = False
    #: The part of an upload that no codec shortens.
    buffer_bytes: int = 0
    #: Where the downlink rounds the model: a download's length, for each of the `down_bits` that a plan may have.
    rounded_bytes: Mapping[int, int] = field(default_factory=dict)
    #: The same for each narrow model, by its width, from the widest down.
    narrower: Mapping[float, Traffic] = field(default_factory=dict)
    #: A narrow model's FLOPs, over the whole one's.
    flops_share: float = 1.0


@dataclass(frozen=True)
class Context:
    """One part's view of one round.

    `state` is the part's own memory. It lasts across rounds and is kept in checkpoints, so it may hold only
    tensors, arrays, numbers, strings, bytes, None, and plain lists, tuples and dicts of those.
    """

    #: The round's number, from 1.
    round: int
    seed: int
    #: The experiment's [train] settings.
    train: Training
    #: Gives `samples(clients)`, `max_batch(clients)`, `widths(clients)` and `device_names(clients)`, each as a list.
    population: Population
    state: dict[str, Any]
    #: The longest that the schedule lets an exchange last.
    deadline_s: float = math.inf
    #: The lengths of messages: `model_bytes`, `down_bytes(client)` and an estimate of `up_bytes`.
    traffic: Traffic = Traffic(1, lambda client: 1, 1)
    #: Counts the times that tasks were sent in this round. Only an asynchronous schedule does so more than once.
    turn: int = 0
    #: How many rounds it takes for each client to be selected once, on average. It is 1 if all train in every round.
    rounds_per_pass: float = math.inf
    #: Whether the schedule lets a task outlast its round.
    may_span: bool = False
    #: For the optimiser: how many steps the model has taken since the updates' tasks were sent, on average.
    staleness: float = 0.0

    @property
    def lr(self) -> float:
        """This round's base learning rate, after any decay."""
        return self.train.lr_at(self.round)

    def rng(self, purpose: str) -> np.random.Generator:
        """A generator that depends only on the seed, this round, its turn and `purpose`."""
        return seeding.generator(self.seed, purpose, self.round, self.turn)
