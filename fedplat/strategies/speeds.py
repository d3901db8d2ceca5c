"""What the server has learnt of clients' speeds, from their replies alone."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fedplat.core.messages import Reply
from fedplat.core.work import StepCost

#: How many of the latest estimates stand in for a client that has never replied.
_RECENT = 64


class Speed(NamedTuple):
    fixed_s: float
    sample_s: float
    download_s: float
    upload_s: float

    @property
    def cost(self) -> StepCost:
        return StepCost(self.fixed_s, self.sample_s)

    @property
    def transfer_s(self) -> float:
        return self.download_s + self.upload_s

    @property
    def upload_factor(self) -> float:
        return self.upload_s / self.download_s if self.download_s else 0.0


class Speeds:
    """A view of the estimates that a part keeps in its state."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._known: dict[int, Sequence[float]] = state.setdefault("known", {})
        self._recent: list[Sequence[float]] = state.setdefault("recent", [])
        self._missed: dict[int, None] = state.setdefault("missed", {})

    def of(self, client: int) -> Speed | None:
        known = self._known.get(client)
        return None if known is None else Speed(*known)

    def recent(self) -> list[Speed]:
        return [Speed(*speed) for speed in self._recent]

    def typical(self) -> Speed | None:
        return Speed(*map(statistics.median, zip(*self._recent, strict=True))) if self._recent else None

    def missed(self, client: int) -> bool:
        """Whether its last task was due, and never answered. It may have slowed down, or only dropped out."""
        return client in self._missed

    def note_missed(self, clients: Iterable[int]) -> None:
        self._missed.update(dict.fromkeys(clients))

    def learn(self, replies: Sequence[Reply], smoothing: float) -> None:
        for reply in replies:
            client, before = reply.work.client, self.of(reply.work.client)
            # After a miss, the old estimate is worth nothing.
            weight = 1.0 if self.missed(client) else smoothing
            self._known[client] = tuple(_first_estimate(reply) if before is None else _follow(before, reply, weight))
            self._recent.append(self._known[client])
            self._missed.pop(client, None)
        del self._recent[:-_RECENT]


def _first_estimate(reply: Reply) -> Speed:
    """The line through two points: the probe step, and the mean training step."""
    work, probe_batch = reply.work, reply.task.plan.probe_batch
    batch, step_s = work.seen / work.steps, reply.compute_s / work.steps
    if probe_batch and abs(batch - probe_batch) >= 0.5:
        sample_s = min(max((step_s - reply.probe_s) / (batch - probe_batch), 0.0), step_s / batch)
    else:
        # One point fixes no slope. Half of the step is taken as fixed.
        sample_s = step_s / batch / 2
    return Speed(max(step_s - sample_s * batch, 0.0), sample_s, reply.download_s, reply.upload_s)


def _follow(speed: Speed, reply: Reply, smoothing: float) -> Speed:
    """A moving average. Later replies rescale the line; the probe fixed its shape."""
    work = reply.work
    predicted_s = speed.cost.train_s(work.samples, work.batch_size, work.steps)
    if predicted_s <= 0:
        return _first_estimate(reply)
    scale = 1 + smoothing * (reply.compute_s / predicted_s - 1)
    return Speed(
        speed.fixed_s * scale,
        speed.sample_s * scale,
        speed.download_s + smoothing * (reply.download_s - speed.download_s),
        speed.upload_s + smoothing * (reply.upload_s - speed.upload_s),
    )
