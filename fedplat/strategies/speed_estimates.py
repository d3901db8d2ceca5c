"""What the server has learnt of clients' speeds, from their replies alone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fedplat.core.messages import Reply
from fedplat.core.work import StepCost

#: How many of the latest estimates stand in for a client that has never replied.
_RECENT = 64
#: Two messages tell latency from rate once their lengths differ by this share of the longer.
_APART = 0.25


class Link(NamedTuple):
    """One direction: a message of `size` bytes takes `seconds`, of which `latency_s` does not depend on its length."""

    size: int
    seconds: float
    latency_s: float = 0.0

    def time_s(self, size: int) -> float:
        return self.seconds + (self.seconds - self.latency_s) * (size / self.size - 1)

    def size_within(self, time_s: float) -> float:
        return (time_s - self.latency_s) / (self.seconds - self.latency_s) * self.size

    def followed(self, size: int, seconds: float, smoothing: float) -> Link:
        link = self
        if abs(size - self.size) > _APART * max(size, self.size):
            latency_s = self.seconds - self.size * (seconds - self.seconds) / (size - self.size)
            link = self._replace(latency_s=min(max(latency_s, 0.0), seconds, self.seconds))
        expected_s = link.time_s(size)
        moved_s = expected_s + smoothing * (seconds - expected_s)
        return Link(size, moved_s, min(link.latency_s, moved_s))


class Speed(NamedTuple):
    """A client's times for messages of given lengths."""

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


class Estimate(NamedTuple):
    fixed_s: float
    sample_s: float
    down: Link
    up: Link

    @classmethod
    def of(cls, numbers: Sequence[Any]) -> Estimate:
        return cls(numbers[0], numbers[1], Link(*numbers[2:5]), Link(*numbers[5:]))

    def numbers(self) -> tuple[float, ...]:
        return self.fixed_s, self.sample_s, *self.down, *self.up

    def speed(self, down_bytes: int, up_bytes: int) -> Speed:
        return Speed(self.fixed_s, self.sample_s, self.down.time_s(down_bytes), self.up.time_s(up_bytes))


class Speeds:
    """A view of the estimates that a part keeps in its state."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._known: dict[int, Sequence[float]] = state.setdefault("known", {})
        self._recent: list[Sequence[float]] = state.setdefault("recent", [])
        self._missed: dict[int, None] = state.setdefault("missed", {})

    def of(self, client: int) -> Estimate | None:
        known = self._known.get(client)
        return None if known is None else Estimate.of(known)

    def recent(self, down_bytes: int, up_bytes: int) -> list[Speed]:
        return [Estimate.of(numbers).speed(down_bytes, up_bytes) for numbers in self._recent]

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
            self._known[client] = (
                first_estimate(reply) if before is None else followed(before, reply, weight)
            ).numbers()
            self._recent.append(self._known[client])
            self._missed.pop(client, None)
        del self._recent[:-_RECENT]


def first_estimate(reply: Reply) -> Estimate:
    """The line through two points: the probe step, and the mean training step."""
    work, probe_batch = reply.work, reply.task.plan.probe_batch
    batch, step_s = work.seen / work.steps, reply.compute_s / work.steps
    if probe_batch and abs(batch - probe_batch) >= 0.5:
        sample_s = min(max((step_s - reply.probe_s) / (batch - probe_batch), 0.0), step_s / batch)
    else:
        # One point fixes no slope. Half of the step is taken as fixed.
        sample_s = step_s / batch / 2
    down, up = Link(max(reply.task.down_bytes, 1), reply.download_s), Link(max(reply.up_bytes, 1), reply.upload_s)
    return Estimate(max(step_s - sample_s * batch, 0.0), sample_s, down, up)


def followed(speed: Estimate, reply: Reply, smoothing: float) -> Estimate:
    """A moving average. Later replies rescale the line; the probe fixed its shape."""
    work = reply.work
    predicted_s = StepCost(speed.fixed_s, speed.sample_s).train_s(work.samples, work.batch_size, work.steps)
    if predicted_s <= 0:
        return first_estimate(reply)
    scale = 1 + smoothing * (reply.compute_s / predicted_s - 1)
    return Estimate(
        speed.fixed_s * scale,
        speed.sample_s * scale,
        speed.down.followed(max(reply.task.down_bytes, 1), reply.download_s, smoothing),
        speed.up.followed(max(reply.up_bytes, 1), reply.upload_s, smoothing),
    )
