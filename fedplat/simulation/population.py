"""The simulated clients: their data sizes, and their devices, which are derived on demand from the seed."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedplat.clients.devices import Conditions, Device
from fedplat.core import seeding
from fedplat.core.errors import InputError
from fedplat.core.work import StepCost, round_of
from fedplat.models.cost import ModelCost
from fedplat.simulation.availability import OnlineClients, online_times_of
from fedplat.simulation.fleet import Change, Fleet
from fedplat.simulation.tie import Ties

log = logging.getLogger("fedplat")
_GOLDEN = (5**0.5 - 1) / 2
#: A device trains a narrower model if this one leaves it less than this share of the batch, and fewer than so many.
_LEAST_BATCH_SHARE, _AMPLE_BATCH = 0.25, 8


@dataclass(frozen=True)
class Load:
    """What a strategy asks of a device, beyond steps of the model."""

    #: The narrow models by their widths, from the widest down.
    narrower: Mapping[float, ModelCost] = field(default_factory=dict)
    #: How many of the model's steps a planned step stands for.
    effort: float = 1.0
    batch_size: int = 1
    #: Whether updates go through a codec.
    encodes: bool = False
    #: The model as the user built it, if the run has reshaped it since. A tie ranks the devices by their speed with it.
    as_built: ModelCost | None = None

    def widest(self, device: Device, whole: ModelCost, moments: int) -> tuple[float, int]:
        """The width of the model that a device trains, and its largest batch with that."""
        options = [(width, device.max_batch(cost, moments)) for width, cost in {1.0: whole, **self.narrower}.items()]
        least = min(max(_LEAST_BATCH_SHARE * self.batch_size, 1), _AMPLE_BATCH)
        return next((own for own in options if own[1] >= least), options[-1])


#: A client may drop out in so many of a round's later exchanges. No built-in stage has more.
_LATER_EXCHANGES = 3


class SimulatedPopulation:
    def __init__(
        self,
        fleet: Fleet,
        sizes: NDArray[np.int64],
        model: ModelCost,
        moments: int,
        seed: int,
        sharing: int = 0,
        load: Load = Load(),
        scores: NDArray[np.float64] | None = None,
    ) -> None:
        """`sharing` is how many clients at least divide the root's link among them; 0 if edges stand between.

        `scores` has each client's `label_scores`, if the fleet is tied to them.
        """
        self._sharing, self._root_byte_s = sharing, 8e-6 / fleet.root_mbps if fleet.root_mbps and sharing else 0.0
        self._fleet, self._sizes, self._seed = fleet, sizes, seed
        devices = fleet.devices
        shares = np.array([device.share for device in devices])
        self._ties, self._load, self._models = Ties(fleet.tie, scores), load, {1.0: model, **load.narrower}
        # Where speed is tied to data, the classes of device lie from the fastest to the slowest.
        ranked_by = load.as_built or model
        step_s = [device.step_cost(ranked_by).step_s(load.batch_size) * bool(fleet.tie.speed) for device in devices]
        self._order = np.argsort(step_s, kind="stable")
        self._edges = np.cumsum(shares[self._order] / shares.sum())[:-1]
        self._offset = seeding.generator(seed, "device-class").random()
        self._widths, self._max_batch = map(
            np.array, zip(*(load.widest(d, model, moments) for d in devices), strict=True)
        )
        self._links = np.array([(8e-6 / d.down_mbps, 8e-6 / d.up_mbps, d.latency_ms / 1e3) for d in devices])
        self._step_times = {
            width: np.array([_step_times(device, cost, load.effort) for device in devices])
            for width, cost in self._models.items()
        }
        self._chances = np.array(
            [(d.jitter, d.dropout, d.later_dropout, d.speed_spread, d.link_spread) for d in devices]
        )
        self._heat = np.array([(math.inf if d.hot_after_s is None else d.hot_after_s, d.hot_factor) for d in devices])
        pins = sorted((client, place) for place, device in enumerate(devices) for client in device.clients or ())
        self._pins = np.array([*pins, (2**62, 0)]).T
        self._online_times = online_times_of(fleet.availability, seed, self._ties)
        self._enrolled: tuple[object, NDArray[np.int64]] | None = None
        self._online: OnlineClients | None = None
        self._total: tuple[NDArray[np.int64], int] | None = None
        smallest = self._models[min(self._models)]
        self._needed_mb = (smallest.resident_bytes(moments) + smallest.sample_bytes) / 1e6

    @cached_property
    def able(self) -> NDArray[np.int64]:
        """The clients that have samples, and room for the model."""
        filled = np.flatnonzero(self._sizes)
        able: NDArray[np.int64] = filled[self._max_batch[self.classes(filled)] > 0]
        if len(able) < len(filled):
            small = ", ".join(d.name for d, most in zip(self._fleet.devices, self._max_batch, strict=True) if not most)
            problem = f"training this model needs {self._needed_mb:,.3g} MB, more than the memory_mb of {small}"
            if not len(able):
                raise InputError(f"fleet: {problem}. Use a smaller model, or raise fleet.memory_mb.")
            log.warning("%d clients will never be selected: %s.", len(filled) - len(able), problem)
        return able

    def classes(self, clients: Sequence[int] | NDArray[np.int64]) -> NDArray[np.int64]:
        """Each client's place in the fleet's devices. Golden-ratio steps keep even a few clients near the shares."""
        if len(self._order) == 1:
            return np.zeros(len(clients), np.int64)
        ids = np.asarray(clients, np.int64)
        points = self._ties.uniform(self._ties.speed, ids, (self._offset + ids * _GOLDEN) % 1)
        pinned, places = self._pins[:, np.searchsorted(self._pins[0], clients)]
        return np.where(pinned == clients, places, self._order[np.searchsorted(self._edges, points, side="right")])

    def enrolled(self, round: int) -> NDArray[np.int64]:
        """The able clients that have joined by `round`, and have not left."""
        fleet = self._fleet
        away = [(key, c) for key, c in fleet.changes.items() if key.startswith("joins") and round < c.round]
        away += [(key, c) for key, c in fleet.changes.items() if key.startswith("leaves") and round >= c.round]
        if self._enrolled is None or self._enrolled[0] != away:
            clients = self.able
            for key, change in away:
                clients = clients[~self._hit(change, key, 0, clients)]
            self._enrolled = away, clients
        return self._enrolled[1]

    def online(self, round: int, now_s: float) -> NDArray[np.int64]:
        """The enrolled clients that are online. The time never goes back."""
        clients = self.enrolled(round)
        if self._online_times and (self._online is None or self._online.clients is not clients):
            self._online = OnlineClients(self._online_times, clients)
        return self._online.online(now_s) if self._online else clients

    def window(
        self, clients: NDArray[np.int64], now_s: float
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]] | None:
        """When each one's present or next time online opens and closes; None if all are always online."""
        return self._online_times.window(clients, now_s) if self._online_times else None

    def samples(self, clients: Sequence[int]) -> list[int]:
        samples: list[int] = self._sizes[list(clients)].tolist()
        return samples

    def total_samples(self, clients: NDArray[np.int64]) -> int:
        if self._total is None or self._total[0] is not clients:
            self._total = clients, int(self._sizes[clients].sum())
        return self._total[1]

    @cached_property
    def _sample_ends(self) -> NDArray[np.int64]:
        return np.cumsum(self._sizes, dtype=np.int64)

    def draw_holders(self, rng: np.random.Generator, count: int) -> NDArray[np.int64]:
        return np.searchsorted(self._sample_ends, rng.integers(self._sample_ends[-1], size=count), side="right")

    def max_batch(self, clients: Sequence[int]) -> list[int]:
        largest: list[int] = self._max_batch[self.classes(clients)].tolist()
        return largest

    def widths(self, clients: Sequence[int]) -> list[float]:
        widths: list[float] = self._widths[self.classes(clients)].tolist()
        return widths

    def device_names(self, clients: Sequence[int]) -> list[str]:
        devices = self._fleet.devices
        return [devices[index].name for index in self.classes(clients).tolist()]

    def conditions(self, clients: Sequence[int], round: int, width: float = 1.0) -> list[Conditions]:
        seed, ids = self._seed, np.asarray(clients)
        classes = self.classes(ids)
        (down_s, up_s, latency_s), ties = self._links[classes].T, self._ties
        jitter, dropout, later_dropout, speed_spread, link_spread = self._chances[classes].T
        # What would be multiplied by zero is not drawn.
        lasting = passing = np.zeros((3, 1))
        if speed_spread.any() or link_spread.any():
            speed, link = seeding.normal(seed, "device", 0, ids, 2)
            lasting = np.stack([ties.normal(ties.speed, ids, speed), ties.normal(ties.link, ids, link)])
        if jitter.any():
            passing = seeding.normal(seed, "jitter", round, ids, 3)
        slowness = np.exp(speed_spread * lasting[0] + jitter * passing[0]) * self._slowdown(ids, round_of(round))
        down_factor, up_factor = np.exp(link_spread * lasting[1] + jitter * passing[1:])
        drops_at = np.full(len(ids), None)
        if dropout.any():
            chance, moment = seeding.uniform(seed, "dropout", round, ids, np.arange(2)[:, None])
            drops_at = np.where(chance < dropout, moment, drops_at)
        leaves_in = np.full(len(ids), None)
        if later_dropout.any():
            chances = seeding.uniform(seed, "later dropout", round, ids, np.arange(_LATER_EXCHANGES)[:, None])
            leaves_in = np.where((leaves := chances < later_dropout).any(0), leaves.argmax(0) + 1, leaves_in)
        down_s, up_s = (
            seconds.clip(min=self._root_byte_s * max(self._sharing, len(ids)))
            for seconds in (down_s * down_factor, up_s * up_factor)
        )
        fixed_s, sample_s, flops_s, value_s = self._step_times[width][classes].T * slowness
        costs = map(StepCost, *(column.tolist() for column in (fixed_s, sample_s, *self._heat[classes].T)))
        columns = (down_s, up_s, latency_s, drops_at, flops_s, value_s * self._load.encodes, value_s)
        values = [self._models[width].trainable] * len(ids)
        return list(map(Conditions, costs, *(column.tolist() for column in columns), values, leaves_in.tolist()))

    def _slowdown(self, clients: NDArray[np.int64], round: int) -> NDArray[np.float64]:
        factors = np.ones(len(clients))
        for number, slowdown in enumerate(self._fleet.slowdowns):
            if slowdown.round <= round <= (slowdown.until or round):
                factors[self._hit(slowdown, "slowdown", number, clients)] *= slowdown.factor
        return factors

    def _hit(self, change: Change, purpose: str, draw: int, clients: NDArray[np.int64]) -> NDArray[np.bool_]:
        hit = seeding.uniform(self._seed, purpose, 0, clients, draw) < change.share
        if change.device is not None:
            hit &= self.classes(clients) == [device.name for device in self._fleet.devices].index(change.device)
        return hit if change.clients is None else hit & np.isin(clients, change.clients)


def _step_times(device: Device, model: ModelCost, effort: float) -> tuple[float, float, float, float]:
    """A step's fixed time, a sample's, the part of that which is FLOPs, and a codec's time for a value."""
    cost = device.step_cost(model)
    flops_s = cost.sample_s - device.sample_ms / 1e3
    return effort * cost.fixed_s, effort * cost.sample_s, effort * flops_s, device.codec_ns / 1e9
