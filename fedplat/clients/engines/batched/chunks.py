"""Divides a cohort into chunks of clients that can share their steps with little padding."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from torch import nn

from fedplat.clients.engines.batched.tuning import Tuning
from fedplat.clients.engines.batched.weight_forms import factored_rows
from fedplat.core.work import Work, batch_sizes
from fedplat.models.cost import ModelCost

#: A step's time in Python, and the time to move a byte, as the FLOPs that a core does meanwhile.
_STEP_FLOPS = 25e6
_FLOPS_A_BYTE = 10
#: An estimate of how many cores' arithmetic a GPU does.
GPU_CORES = 100
_FUSED_FLOPS = 10e6


def has_convolutions(module: nn.Module) -> bool:
    return any(parameter.ndim > 2 for parameter in module.parameters())


class Chunker:
    def __init__(
        self,
        module: nn.Module,
        cost: ModelCost,
        moments: int,
        tuning: Tuning,
        is_mlp: bool = False,
        is_cpu: bool = True,
    ) -> None:
        """An MLP's clients are trained one after another, so any of them may share a chunk."""
        is_native = tuning.kernels == "native"
        is_fused = is_native and has_convolutions(module)
        #: Whether even a chunk of one client is quicker than the sequential engine.
        self.suits_one = is_fused or is_mlp or (is_native and cost.sample_flops > _STEP_FLOPS)
        #: Lowered when memory runs out.
        self.most_clients = 2**31
        if is_fused and cost.sample_flops < _FUSED_FLOPS:
            # Most of what a small convolutional network keeps for its backward pass is then never formed.
            cost = replace(cost, sample_bytes=cost.sample_bytes / 5)
        self._cost, self._tuning, self._is_mlp = cost, tuning, is_mlp
        self._copies = 1 + moments
        self._step_flops = _STEP_FLOPS * (1 if is_cpu else GPU_CORES)
        # Reading layer.weight would run a parametrisation, which may change the module.
        linears = ((name, layer) for name, layer in module.named_modules() if isinstance(layer, nn.Linear))
        weights = ((f"{name}.weight".lstrip("."), layer._parameters.get("weight")) for name, layer in linears)
        self._matrices = {
            name: weight.shape
            for name, weight in weights
            if weight is not None and weight.requires_grad and moments < 2
        }

    def with_own(self, names: Collection[str]) -> Chunker:
        """Where each client starts from its own values of these parameters, which so cannot be factored."""
        other = copy.copy(self)
        other._matrices = {name: shape for name, shape in self._matrices.items() if name not in names}
        return other

    def client_bytes(self, work: Work, batch: int | None = None) -> float:
        batch, steps = batch or _width(work), work.steps
        rows, values = batch * steps, self._cost.trainable * self._copies
        for outputs, inputs in self._matrices.values():
            if rows <= factored_rows(outputs, inputs):
                values -= outputs * inputs * self._copies - rows * (outputs + inputs)
        return 4 * max(values, 0) + batch * self._cost.sample_bytes

    def split(self, work: Sequence[Work], pads: bool = True) -> Iterator[list[Work]]:
        """Chunks of clients with similar batch sizes, each with its longest-running client first.

        Unless it `pads`, a chunk's clients have batches of the same length in every step.
        """
        workers = self._tuning.workers
        most_bytes = 1e6 * min(self._tuning.chunk_mb, self._tuning.memory_mb / workers)
        if self._is_mlp and work:
            bands = [list(work)]
        elif pads:
            bands = self._bands(work)
        else:
            bands = _alike(work)
        for band in bands:
            left = sorted(band, key=lambda one: (-one.steps * (_width(one) if self._is_mlp else 1), one.client))
            batch = None if self._is_mlp else _width(band[-1])
            made = 0
            while left:
                most = max(1, min(int(most_bytes / self.client_bytes(left[0], batch)), self.most_clients))
                # Even chunks, so that the last is not a few clients paying for whole steps; as many for each worker.
                count = -(-len(left) // most)
                size = -(-len(left) // (count + -(made + count) % (workers if len(bands) < workers else 1)))
                yield left[:size]
                left, made = left[size:], made + 1

    def waves(self, work: Sequence[Work], pads: bool = True) -> Iterator[list[list[Work]]]:
        """The chunks that are trained side by side and then handed over together, the largest first."""
        wave, held_bytes = list[list[Work]](), 0.0
        for chunk in self.split(work, pads):
            # Whoever takes the updates may ask for them as a dense matrix, which is joined from a copy.
            needed = len(chunk) * (self.client_bytes(chunk[0]) + 8 * self._cost.trainable)
            if wave and (
                self._tuning.workers == 1
                or (len(wave) >= self._tuning.workers and held_bytes + needed > 1e6 * self._tuning.memory_mb)
            ):
                yield sorted(wave, key=_rows_trained, reverse=True)
                wave, held_bytes = [], 0.0
            wave, held_bytes = [*wave, chunk], held_bytes + needed
        if wave:
            yield sorted(wave, key=_rows_trained, reverse=True)

    def _bands(self, work: Sequence[Work]) -> list[list[Work]]:
        """Divide by batch size at the least cost. A wide band pays for padding, and each band for its own steps."""
        groups = [list(group) for _, group in itertools.groupby(sorted(work, key=_width), _width)]
        steps = [[one.steps for one in group] for group in groups]
        totals, longest = list(map(sum, steps)), list(map(max, steps))
        row_flops = self._cost.sample_flops + _FLOPS_A_BYTE * self._cost.sample_bytes
        # best[i] is the least cost of the first i groups, and where the last of their bands begins.
        best = [(0.0, 0)]
        for last, group in enumerate(groups):
            options, total, most = [], 0, 0
            for first in range(last, -1, -1):
                total, most = total + totals[first], max(most, longest[first])
                flops = self._step_flops * most + row_flops * _width(group[0]) * total
                options.append((best[first][0] + flops, first))
            best.append(min(options))
        bands, end = [], len(groups)
        while end:
            bands.append(list(itertools.chain(*groups[best[end][1] : end])))
            end = best[end][1]
        return bands


def _alike(work: Sequence[Work]) -> list[list[Work]]:
    groups: dict[tuple[int, int], list[Work]] = {}
    for one in work:
        full, short = batch_sizes(one)
        groups.setdefault((full, one.samples * (short < full)), []).append(one)
    return [groups[key] for key in sorted(groups)]


def _rows_trained(chunk: Sequence[Work]) -> int:
    return sum(one.steps * one.batch_size for one in chunk)


def _width(work: Work) -> int:
    return min(work.batch_size, work.samples)
