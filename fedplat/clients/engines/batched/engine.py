"""The batched engine: it divides a cohort into chunks, and gives each core its own."""

from __future__ import annotations

import logging
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from fedplat.clients.algorithms.stage import offset_of
from fedplat.clients.engines.base import LocalTraining, OwnValues, Starts, draw_batches, no_starts
from fedplat.clients.engines.batched import native
from fedplat.clients.engines.batched.chunks import Chunker
from fedplat.clients.engines.batched.function_mode import suited_to_vmap
from fedplat.clients.engines.batched.mlp_detect import mlp_layers
from fedplat.clients.engines.batched.mlp_kernel import MLPTrainer
from fedplat.clients.engines.batched.padding import Padding
from fedplat.clients.engines.batched.trainer import Trainer
from fedplat.clients.engines.batched.tuning import Tuning
from fedplat.clients.engines.sequential import SequentialEngine
from fedplat.core import seeding
from fedplat.core.errors import describe, is_out_of_memory
from fedplat.core.updates import Measurable, Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Work
from fedplat.data.views import Shards
from fedplat.models.cost import ModelCost

log = logging.getLogger("fedplat")
T = TypeVar("T")
ParallelMap = Callable[[Callable[[Any], Tensor], Sequence[Any]], list[Tensor]]


class BatchedEngine:
    def __init__(self, local: LocalTraining, cost: ModelCost, tuning: Tuning | None = None) -> None:
        tuning = tuning or Tuning()
        self._local, self._tuning = local, tuning
        kernels = native.chosen(tuning.kernels)
        linears = mlp_layers(local) if kernels and tuning.precision == "float32" else None
        self._chunker = Chunker(
            local.module, cost, local.settings.step_copies, tuning, bool(linears), local.device.type == "cpu"
        )
        self._trainers = queue.SimpleQueue[Trainer | MLPTrainer]()
        self._padding = None if linears else Padding(local)
        if self._padding is not None and self._padding.stacked.obstacle:
            self._chunker.most_clients = 1
        for _ in range(tuning.workers):
            if self._padding is not None:
                self._trainers.put(Trainer(local, kernels, tuning, self._padding))
            elif kernels and linears:
                self._trainers.put(MLPTrainer(local, kernels, linears))
        self._pool = ThreadPoolExecutor(tuning.workers, initializer=_one_thread) if tuning.workers > 1 else None
        self._sequential = SequentialEngine(local)
        self._has_warned = False
        #: Whether clients have taken random numbers from a global generator that was seeded for their whole wave.
        self.has_shared_draws = False
        self._last_shards: tuple[object, Shards] | None = None

    @property
    def is_random(self) -> bool:
        """Whether the sequential engine would give another result, since it draws other random numbers."""
        return self._padding is not None and self._padding.is_random

    def train(
        self, work: Sequence[Work], weights: Weights, starts: Starts = no_starts, own: OwnValues | None = None
    ) -> Iterator[Updates]:
        chunker = self._chunker.with_own(own.names) if own else self._chunker
        for wave in chunker.waves(work, self._padding is None or self._padding.allows(work)):
            if len(wave) == 1 and len(wave[0]) == 1 and not (self._chunker.suits_one or self.is_random):
                yield from self._sequential.train(wave[0], weights, starts, own)
            else:
                yield from self._train_wave(wave, weights, starts, own)

    def _train_wave(
        self, wave: Sequence[Sequence[Work]], weights: Weights, starts: Starts, own: OwnValues | None
    ) -> Iterator[Updates]:
        local, first = self._local, wave[0][0]
        # They may come from a store that only one thread can read.
        offsets = {one.client: offset_of(local.algorithm, starts(one.client)) for chunk in wave for one in chunk}

        def attempt(chunk: Sequence[Work]) -> Updates | Exception:
            trainer = self._trainers.get()
            try:
                pool, shards = self._shards(chunk) if own or self._last_shards else local.shards(chunk)
                return trainer.train(chunk, pool, draw_batches(local.seed, chunk, shards), weights, offsets, own)
            except Exception as error:
                # Its frames hold the memory that may have run out.
                return error.with_traceback(None) if is_out_of_memory(error) else error
            finally:
                self._trainers.put(trainer)

        with ExitStack() as stack:
            # The MLP's kernel runs none of the user's code.
            if self._padding is not None:
                stack.enter_context(
                    seeding.seeded_module(local.seed, "layers", first.stream, first.client, local.device)
                )
                stack.enter_context(self._shared_flags())
            before = seeding.states() if self._padding and not self._padding.stacked.obstacle else None
            results = self._map(attempt, wave)
            self.has_shared_draws |= before is not None and before != seeding.states()
        if done := [result for result in results if isinstance(result, Updates)]:
            yield done[0] if len(done) == 1 else _joined(done, self._map)
        for chunk, result in zip(wave, results, strict=True):
            if isinstance(result, Exception):
                yield from self._try_again(chunk, weights, starts, own, result)

    def _shards(self, chunk: Sequence[Work]) -> Shards:
        """A task's next phase often has the same chunk, and some sources make their samples anew each time."""
        key, last = (chunk[0].round, [one.client for one in chunk]), self._last_shards
        if last is None or last[0] != key:
            last = self._last_shards = key, self._local.shards(chunk)
        return last[1]

    def _try_again(
        self, chunk: Sequence[Work], weights: Weights, starts: Starts, own: OwnValues | None, cause: Exception
    ) -> Iterator[Updates]:
        if is_out_of_memory(cause) and len(chunk) > 1:
            self._chunker.most_clients = (len(chunk) + 1) // 2
            log.warning("Memory ran out, so a chunk now has at most %d clients.", self._chunker.most_clients)
            yield from self.train(chunk, weights, starts, own)
            return
        # Clients that agreed on a branch in the self-check may disagree here. If the fault is the module's own, the
        # sequential engine meets it too, and raises it.
        yield from self._sequential.train(chunk, weights, starts, own)
        if not self._has_warned:
            self._has_warned = True
            log.warning("Some clients are trained one by one, since the batched engine met %s", describe(cause))

    def _map(self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        if self._pool is None or len(items) == 1:
            return list(map(function, items))
        threads = torch.get_num_threads()
        try:
            return list(self._pool.map(function, items))
        finally:
            # A worker that has just started has made its own number the default for new threads.
            torch.set_num_threads(threads)

    @contextmanager
    def _shared_flags(self) -> Iterator[None]:
        """Those that all threads share, which none may therefore set for itself."""
        is_cuda = self._local.device.type == "cuda"
        products: Any = torch.backends.cuda.matmul if is_cuda else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        before = products.fp32_precision
        if is_mixed := self._tuning.precision == "mixed":
            products.fp32_precision = "tf32" if is_cuda else "bf16"
        try:
            with suited_to_vmap():
                yield
        finally:
            if is_mixed:
                products.fp32_precision = before


def _one_thread() -> None:
    # The first call would otherwise put this thread's number back to the default.
    torch.get_num_threads()
    torch.set_num_threads(1)


@dataclass
class _ConcatenatedDeltas(Measurable):
    """Several chunks' deltas, each worked on by its own core."""

    chunks: Sequence[Updates]
    each: ParallelMap

    def finite(self) -> Tensor:
        return torch.cat(self.each(Updates.finite, self.chunks))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        pairs = zip(self.chunks, weights.split([len(chunk.work) for chunk in self.chunks]), strict=True)
        first, *others = self.each(lambda pair: pair[0].weighted_sum(pair[1]), list(pairs))
        for other in others:
            first += other
        return first

    def dense(self) -> Tensor:
        return torch.cat(self.each(Updates.deltas, self.chunks))

    @property
    def are_norms_cheap(self) -> bool:
        return all(chunk.are_norms_cheap for chunk in self.chunks)

    def norms(self, rows: Sequence[int], factors: Tensor | None) -> Tensor:
        first, wanted = 0, []
        for chunk in self.chunks:
            if own := [row - first for row in rows if first <= row < first + len(chunk.work)]:
                wanted.append((chunk, own))
            first += len(chunk.work)
        return torch.cat(self.each(lambda pair: pair[0].norms(pair[1], factors), wanted))


def _joined(chunks: Sequence[Updates], each: ParallelMap) -> Updates:
    buffers = {name: torch.cat([chunk.buffers[name] for chunk in chunks]) for name in chunks[0].buffers}
    work = [one for chunk in chunks for one in chunk.work]
    losses, own = torch.cat([chunk.losses for chunk in chunks]), [one for chunk in chunks for one in chunk.own]
    return Updates(work, losses, buffers, _ConcatenatedDeltas(chunks, each), own)
