"""A chunk of clients' updates: deltas of the flat vector, with their buffers and losses."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

from fedplat.core.weights import Weights
from fedplat.core.work import Work

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

T = TypeVar("T")
#: Given a client's place in a chunk, it writes that client's delta into a contiguous float32 array.
Writer = Callable[[int, "NDArray[np.float32]"], None]


class Deltas(Protocol):
    """One delta for each client of a chunk, in whatever form is cheapest."""

    def finite(self) -> Tensor:
        """For each client, whether its whole delta is finite."""

    def weighted_sum(self, weights: Tensor) -> Tensor: ...

    def dense(self) -> Tensor: ...


@runtime_checkable
class _Writable(Protocol):
    """Deltas that can be formed one at a time."""

    def writer(self) -> Writer: ...


@runtime_checkable
class _SideBySide(Protocol):
    """Deltas that are those of each parameter, one after another along the flat vector."""

    pieces: Sequence[Deltas]
    sizes: Sequence[int]


@runtime_checkable
class _InParts(Protocol):
    """Deltas that are those of several chunks. `each` maps a function over a list, on the threads that trained them."""

    chunks: Sequence[Updates]
    each: Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]


def _writer_of(deltas: Deltas) -> Writer:
    if isinstance(deltas, _Writable):
        return deltas.writer()
    if isinstance(deltas, _SideBySide):
        spans = itertools.starmap(slice, itertools.pairwise(itertools.accumulate(deltas.sizes, initial=0)))
        pieces = list(zip(map(_writer_of, deltas.pieces), spans, strict=True))

        def write_pieces(row: int, out: NDArray[np.float32]) -> None:
            for write, span in pieces:
                write(row, out[span])

        return write_pieces
    rows = deltas.dense().detach().cpu().numpy()

    def copy(row: int, out: NDArray[np.float32]) -> None:
        out[:] = rows[row]

    return copy


class Measurable(ABC):
    """Deltas that can give their norms. Those of any other form have none in the run's records."""

    @property
    def are_norms_cheap(self) -> bool:
        """Whether the norms take no more than a pass over values that are at hand."""
        return True

    @abstractmethod
    def norms(self, rows: Sequence[int], factors: Tensor | None) -> Tensor | None:
        """The Euclidean norms of the deltas at these ascending places in the chunk, each entry times its factor."""


def norms_of(deltas: object, rows: Sequence[int], factors: Tensor | None) -> Tensor | None:
    return deltas.norms(rows, factors) if isinstance(deltas, Measurable) else None


def has_cheap_norms(deltas: object) -> bool:
    return not isinstance(deltas, Measurable) or deltas.are_norms_cheap


@dataclass
class DenseDeltas(Measurable):
    """Deltas as a matrix, with a row for each client."""

    rows: Tensor

    def bound(self) -> Tensor:
        return self.rows.sum(1)

    def finite(self) -> Tensor:
        # One pass settles the usual case; only a sum that is not finite needs a look at each entry.
        quick = self.bound().isfinite()
        return quick if quick.all() else self.rows.isfinite().all(1)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return weights @ self.rows

    def dense(self) -> Tensor:
        return self.rows

    def norms(self, rows: Sequence[int], factors: Tensor | None) -> Tensor:
        chosen = self.rows if len(rows) == len(self.rows) else self.rows[list(rows)]
        norms: Tensor = (chosen if factors is None else chosen * factors).norm(dim=1)
        return norms


@dataclass
class _ScaledDeltas(Measurable):
    inner: Deltas
    #: One for each client.
    factors: Tensor

    def finite(self) -> Tensor:
        return self.inner.finite()

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return self.inner.weighted_sum(weights * self.factors)

    def dense(self) -> Tensor:
        return self.inner.dense() * self.factors[:, None]

    @property
    def are_norms_cheap(self) -> bool:
        return has_cheap_norms(self.inner)

    def norms(self, rows: Sequence[int], factors: Tensor | None) -> Tensor | None:
        norms = norms_of(self.inner, rows, factors)
        return None if norms is None else norms * self.factors[list(rows)].abs()


@dataclass
class _WidenedDeltas(Measurable):
    inner: Deltas
    held: Tensor
    #: One for each place that is held.
    factors: Tensor
    size: int

    def _spread(self, values: Tensor) -> Tensor:
        return values.new_zeros(*values.shape[:-1], self.size).index_copy_(-1, self.held, values * self.factors)

    def finite(self) -> Tensor:
        return self.inner.finite()

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return self._spread(self.inner.weighted_sum(weights))

    def dense(self) -> Tensor:
        return self._spread(self.inner.dense())

    @property
    def are_norms_cheap(self) -> bool:
        return has_cheap_norms(self.inner)

    def norms(self, rows: Sequence[int], factors: Tensor | None) -> Tensor | None:
        return norms_of(self.inner, rows, self.factors if factors is None else self.factors * factors[self.held])


@dataclass
class _WatchedDeltas:
    inner: Deltas
    on_sum: Callable[[Tensor], None]

    def finite(self) -> Tensor:
        return self.inner.finite()

    def weighted_sum(self, weights: Tensor) -> Tensor:
        self.on_sum(weights.clone())
        return self.inner.weighted_sum(weights)

    def dense(self) -> Tensor:
        return self.inner.dense()


@dataclass
class Updates:
    """What some clients learnt. `work`, `losses` and each of `buffers` have an entry for each client."""

    work: list[Work]
    losses: Tensor
    buffers: dict[str, Tensor]
    _deltas: Deltas
    #: From an engine that was given values of each client's own, what they have become. They are never passed on.
    own: list[dict[str, Tensor]] = field(default_factory=list)
    #: From clients of a narrow model, the places in the flat vector that they held. Their deltas are zero elsewhere.
    held: Tensor | None = None

    @classmethod
    def of_one(cls, work: Work, loss: float, delta: Weights) -> Updates:
        buffers = {name: buffer[None] for name, buffer in delta.buffers.items()}
        return cls([work], delta.vector.new_tensor([loss]), buffers, DenseDeltas(delta.vector[None]))

    def with_deltas(self, rows: Tensor) -> Updates:
        """The same clients' updates, with `rows` as their deltas."""
        return replace(self, _deltas=DenseDeltas(rows), own=[])

    def scaled(self, factors: Sequence[float]) -> Updates:
        """The same clients' updates, each times its factor."""
        return replace(self, _deltas=_ScaledDeltas(self._deltas, self.losses.new_tensor(factors)))

    def widened(self, held: Tensor, factors: Tensor, size: int, buffers: dict[str, Tensor]) -> Updates:
        """A narrow model's updates as the whole model's: times `factors`, and at the places `held` among `size`."""
        return replace(self, buffers=buffers, _deltas=_WidenedDeltas(self._deltas, held, factors, size), held=held)

    def watched(self, on_sum: Callable[[Tensor], None]) -> Updates:
        """The same updates. `on_sum` is given the weights of each `weighted_sum` that is taken of them."""
        return replace(self, _deltas=_WatchedDeltas(self._deltas, on_sum))

    def weighted_sum(self, weights: Sequence[float] | Tensor) -> Tensor:
        """The sum of weight x delta. Much cheaper than `deltas`, since it need not form them."""
        import torch

        return self._deltas.weighted_sum(torch.as_tensor(weights, dtype=self.losses.dtype, device=self.losses.device))

    def deltas(self) -> Tensor:
        """Every delta, as (clients, parameters)."""
        return self._deltas.dense()

    def writer(self) -> Writer:
        """Gives the deltas one at a time, on the host. Where it can, it never forms them as a matrix."""
        return _writer_of(self._deltas)

    def map_parts(self, function: Callable[[range, Updates], T], side_by_side: bool = True) -> list[T]:
        """`function` of each part that one thread trained, and its places in the chunk; on those threads if allowed."""
        if not isinstance(deltas := self._deltas, _InParts):
            return [function(range(len(self.work)), self)]
        ends = itertools.accumulate((len(part.work) for part in deltas.chunks), initial=0)
        parts = list(zip(itertools.starmap(range, itertools.pairwise(ends)), deltas.chunks, strict=True))
        return deltas.each(lambda part: function(*part), parts) if side_by_side else [function(*p) for p in parts]

    @property
    def are_norms_cheap(self) -> bool:
        return has_cheap_norms(self._deltas)

    def norms(self, rows: Sequence[int], factors: Tensor | None = None) -> Tensor | None:
        """As `Measurable.norms`; None if these deltas cannot say."""
        return norms_of(self._deltas, rows, factors)

    def finite(self) -> Tensor:
        return self._deltas.finite() & self.losses.isfinite()

    def only(self, keep: Tensor) -> Updates:
        """The updates of the clients for which `keep` is true."""
        return Updates(
            [work for work, kept in zip(self.work, keep.tolist(), strict=True) if kept],
            self.losses[keep],
            {name: buffer[keep] for name, buffer in self.buffers.items()},
            DenseDeltas(self.deltas()[keep]),
            held=self.held,
        )
