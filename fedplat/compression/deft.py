"""DEFT (Yoon and Oh, ICPP 2023): k is shared among fragments by their norms, and fragments among clients by cost.

Ours: the server packs the fragments by the norms of the last round's combined update, since it sees no other.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Sequence

import numpy as np

from fedplat.compression import wire
from fedplat.compression.base import CodecContext, Cohort, Decoder
from fedplat.compression.bits import Ints
from fedplat.compression.norms import squared_norm
from fedplat.compression.partitioned import Partitioned, PartitionedDecoder, Spans
from fedplat.compression.quantisers import Floats
from fedplat.core.errors import MessageError


def fragments(sizes: Sequence[int], workers: int) -> Spans:
    """Each tensor is a fragment. One larger than a worker's share of the vector is cut into a piece for each."""
    spans, share = [], sum(sizes) / workers
    for start, size in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False):
        pieces = min(workers if size > share else 1, size)
        spans += [(start + size * piece // pieces, start + size * (piece + 1) // pieces) for piece in range(pieces)]
    return spans


def norms_of(vector: Floats, spans: Spans) -> list[float]:
    return [math.sqrt(squared_norm(vector[start:stop])) for start, stop in spans]


def budgets(norms: Sequence[float], spans: Spans, k: int) -> list[int]:
    """In descending order of norm, each fragment gets its share of the k that remains, from 1 to its size."""
    shares, remaining = [0] * len(spans), sum(norms)
    for fragment in sorted(range(len(spans)), key=lambda fragment: -norms[fragment]):
        (start, stop), norm = spans[fragment], norms[fragment]
        shares[fragment] = min(max(int(k * norm / remaining + 1e-9) if remaining > 0 else 0, 1), stop - start)
        k, remaining = k - shares[fragment], remaining - norm
    return shares


def bins(spans: Spans, shares: Sequence[int], workers: int, k: int) -> list[list[int]]:
    """The costliest fragment goes to the lightest bin, until none is left. One that is selected whole enters none.

    Ours: if those would take more than half of k, they enter bins too, or they could crowd out the rest for good.
    """
    whole = sum(share for (start, stop), share in zip(spans, shares, strict=True) if share == stop - start)
    costs = {
        fragment: (stop - start) * (math.log2(share) if share > 1 else 1)
        for fragment, ((start, stop), share) in enumerate(zip(spans, shares, strict=True))
        if share < stop - start or 2 * whole > k
    }
    packed: list[list[int]] = [[] for _ in range(workers)]
    loads = [(0.0, worker) for worker in range(workers)]
    for fragment in sorted(costs, key=lambda fragment: -costs[fragment]):
        load, worker = loads[0]
        packed[worker].append(fragment)
        heapq.heapreplace(loads, (load + costs[fragment], worker))
    return [sorted(own) for own in packed]


class Deft(Partitioned):
    """After DEFT: each client takes an exact top-k within its fragments of the model, with budgets by their norms."""

    kind: str = "deft"

    def nominate(self, update: Floats, k: int, context: CodecContext) -> Ints:
        (workers, *own), _ = wire.read_brief(context.brief, 1)
        spans = fragments(context.sizes, max(workers, 1))
        if any(fragment >= len(spans) for fragment in own):
            raise MessageError("its brief names a fragment that the model does not have")
        shares = budgets(norms_of(update, spans), spans, k)
        chosen = (spans[f][0] + context.loops.largest(update[slice(*spans[f])], shares[f]) for f in own)
        return np.concatenate([np.zeros(0, np.int64), *chosen])

    def decoder(self, cohort: Cohort) -> Decoder:
        return _DeftDecoder(self, cohort)


class _DeftDecoder(PartitionedDecoder):
    def __init__(self, codec: Deft, cohort: Cohort) -> None:
        super().__init__(codec, cohort)
        workers = len(self.cohort)
        self._spans = fragments(self.sizes, workers)
        # With nothing to go by, every entry is taken to be alike.
        known = self.state.get("workers") == workers and any(self.state["norms"])
        norms = self.state["norms"] if known else [math.sqrt(stop - start) for start, stop in self._spans]
        self._bins = bins(self._spans, budgets(norms, self._spans, self.k), workers, self.k)

    def spans(self, partition: int) -> Spans:
        return [self._spans[fragment] for fragment in self._bins[partition]]

    def briefs(self) -> list[bytes]:
        workers = len(self.cohort)
        return [wire.write_brief([workers, *self._bins[self.partition_of(slot)]]) for slot in range(workers)]

    def certain(self) -> Ints:
        whole = sorted(set(range(len(self._spans))).difference(*self._bins))
        return np.concatenate([np.zeros(0, np.int64), *(np.arange(*self._spans[fragment]) for fragment in whole)])

    def observe(self, delta: Floats) -> None:
        self.state.update(workers=len(self.cohort), norms=norms_of(delta, self._spans))
