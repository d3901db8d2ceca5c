"""Stands between clients' updates and the aggregator: refuses what is not finite, and averages buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from fedplat.core.errors import RunError
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights


class Validated:
    """Iterate over it once for the finite updates. Afterwards it knows each client's loss, and who was refused.

    `screen` sees each chunk of finite updates, and may say which of them are to be used. A chunk that lacks a
    buffer, as a narrow model's may, has no part in that buffer's mean.
    """

    def __init__(
        self, chunks: Iterable[Updates], weights: Weights, screen: Callable[[Updates], Sequence[bool] | None]
    ) -> None:
        self._chunks, self._screen = chunks, screen
        self._buffers = {name: _BufferMean(start) for name, start in weights.buffers.items()}
        self.losses: dict[int, float] = {}
        self.refused: set[int] = set()
        #: The samples of each client whose update was passed on.
        self.passed: dict[int, int] = {}

    def __iter__(self) -> Iterator[Updates]:
        for chunk in self._chunks:
            finite = chunk.finite()
            means = {name: mean for name, mean in self._buffers.items() if name in chunk.buffers}
            for name, mean in means.items():
                finite = finite & mean.acceptable(chunk.buffers[name])
            if not finite.all():
                self.refused.update(w.client for w, kept in zip(chunk.work, finite.tolist(), strict=True) if not kept)
                if not finite.any():
                    continue
                chunk = chunk.only(finite)
            self.losses.update(zip((work.client for work in chunk.work), chunk.losses.tolist(), strict=True))
            if (keep := self._screen(chunk)) is not None and len(keep) != len(chunk.work):
                raise RunError(f"strategy.clustering gave {len(keep)} verdicts on {len(chunk.work)} updates.")
            if keep is not None and not all(keep):
                if not any(keep):
                    continue
                chunk = chunk.only(finite.new_tensor(keep))
            self.passed.update((work.client, work.samples) for work in chunk.work)
            for name, mean in means.items():
                mean.add(chunk.buffers[name], [work.counts_for for work in chunk.work])
            yield chunk

    def mean_buffers(self) -> dict[str, Tensor]:
        return {name: mean.result() for name, mean in self._buffers.items()}


def is_sound(delta: Weights, start: Weights) -> bool:
    """Whether one delta, with its buffers, would be accepted and could be added to others."""
    buffers = (_BufferMean(start.buffers[name]).acceptable(buffer[None]) for name, buffer in delta.buffers.items())
    return bool(delta.vector.dot(delta.vector).isfinite()) and all(buffers)


class _BufferMean:
    """The mean of one buffer, weighted by samples.

    An entry that no client changed keeps its exact value, even if infinite. Integers move by their mean change,
    rounded, so that a large counter loses no digits to floating point.
    """

    def __init__(self, start: Tensor) -> None:
        self._start = start
        self._whole = not (start.is_floating_point() or start.is_complex())
        self._sum = torch.zeros_like(start, dtype=torch.promote_types(start.dtype, torch.float64))
        self._changed = torch.zeros_like(start, dtype=torch.bool)
        self._samples = 0.0

    def _changes(self, values: Tensor) -> Tensor:
        return (values != self._start) & ~(values.isnan() & self._start.isnan())

    def acceptable(self, values: Tensor) -> Tensor:
        return (values.isfinite() | ~self._changes(values)).reshape(len(values), self._start.numel()).all(1)

    def add(self, values: Tensor, samples: list[float]) -> None:
        self._changed |= self._changes(values).any(0)
        terms = values.long() - self._start.long() if self._whole else values
        weights = self._sum.new_tensor(samples).view(-1, *[1] * self._start.ndim)
        self._sum += (terms * weights).sum(0)
        self._samples += sum(samples)

    def result(self) -> Tensor:
        mean = self._sum / (self._samples or 1)
        if self._whole:
            mean = self._start.long() + mean.round().long()
        return torch.where(self._changed, mean.to(self._start.dtype), self._start)
