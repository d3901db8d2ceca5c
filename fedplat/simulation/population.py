"""The simulated clients: their data sizes, and their devices, which are derived on demand from the seed."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedplat.clients.devices import Conditions
from fedplat.core import seeding
from fedplat.core.errors import InputError
from fedplat.core.work import StepCost, round_of
from fedplat.models.cost import ModelCost
from fedplat.simulation.availability import OnlineClients, online_times_of
from fedplat.simulation.fleet import Change, Fleet

log = logging.getLogger("fedplat")
_GOLDEN = (5**0.5 - 1) / 2


class SimulatedPopulation:
    def __init__(
        self,
        fleet: Fleet,
        sizes: NDArray[np.int64],
        model: ModelCost,
        moments: int,
        seed: int,
        sharing: int = 0,
        effort: float = 1.0,
    ) -> None:
        """`sharing` is how many clients at least divide the root's link among them; 0 if edges stand between.

        `effort` is how many of the model's steps a planned step stands for.
        """
        self._sharing, self._root_byte_s = sharing, 8e-6 / fleet.root_mbps if fleet.root_mbps and sharing else 0.0
        self._fleet, self._sizes, self._seed = fleet, sizes, seed
        devices = fleet.devices
        shares = np.array([device.share for device in devices])
        self._edges = np.cumsum(shares / shares.sum())[:-1]
        self._offset = seeding.generator(seed, "device-class").random()
        self._max_batch = np.array([device.max_batch(model, moments) for device in devices])
        costs = [device.step_cost(model) for device in devices]
        self._times = np.array(
            [
                (effort * c.fixed_s, effort * c.sample_s, 8e-6 / d.down_mbps, 8e-6 / d.up_mbps, d.latency_ms / 1e3)
                for c, d in zip(costs, devices, strict=True)
            ]
        )
        self._flops_s = effort * np.array([c.sample_s - d.sample_ms / 1e3 for c, d in zip(costs, devices, strict=True)])
        self._chances = np.array([(d.jitter, d.dropout, d.speed_spread, d.link_spread) for d in devices])
        self._heat = np.array([(math.inf if d.hot_after_s is None else d.hot_after_s, d.hot_factor) for d in devices])
        pins = sorted((client, place) for place, device in enumerate(devices) for client in device.clients or ())
        self._pins = np.array([*pins, (2**62, 0)]).T
        self._online_times = online_times_of(fleet.availability, seed)
        self._enrolled: tuple[object, NDArray[np.int64]] | None = None
        self._online: OnlineClients | None = None
        self._needed_mb = (model.resident_bytes(moments) + model.sample_bytes) / 1e6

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
        points: NDArray[np.float64] = (self._offset + np.asarray(clients) * _GOLDEN) % 1
        pinned, places = self._pins[:, np.searchsorted(self._pins[0], clients)]
        return np.where(pinned == clients, places, np.searchsorted(self._edges, points, side="right"))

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

    def max_batch(self, clients: Sequence[int]) -> list[int]:
        largest: list[int] = self._max_batch[self.classes(clients)].tolist()
        return largest

    def device_names(self, clients: Sequence[int]) -> list[str]:
        devices = self._fleet.devices
        return [devices[index].name for index in self.classes(clients).tolist()]

    def conditions(self, clients: Sequence[int], round: int) -> list[Conditions]:
        seed, ids = self._seed, np.asarray(clients)
        classes = self.classes(ids)
        fixed_s, sample_s, down_s, up_s, latency_s = self._times[classes].T
        jitter, dropout, speed_spread, link_spread = self._chances[classes].T
        lasting, passing = (seeding.normal(seed, "device", 0, ids, 2), seeding.normal(seed, "jitter", round, ids, 3))
        slowness = np.exp(speed_spread * lasting[0] + jitter * passing[0]) * self._slowdown(ids, round_of(round))
        down_factor, up_factor = np.exp(link_spread * lasting[1] + jitter * passing[1:])
        chance, moment = seeding.uniform(seed, "dropout", round, ids, np.arange(2)[:, None])
        down_s, up_s = (
            seconds.clip(min=self._root_byte_s * max(self._sharing, len(ids)))
            for seconds in (down_s * down_factor, up_s * up_factor)
        )
        columns = (fixed_s * slowness, sample_s * slowness, *self._heat[classes].T, down_s, up_s, latency_s)
        return [
            Conditions(StepCost(fixed, sample, hot_after, hot_factor), down, up, latency, at if drops else None, flops)
            for fixed, sample, hot_after, hot_factor, down, up, latency, at, drops, flops in zip(
                *(c.tolist() for c in (*columns, moment, chance < dropout, self._flops_s[classes] * slowness)),
                strict=True,
            )
        ]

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
