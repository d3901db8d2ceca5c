"""A linear code that all clients share: each weight matrix X is sent as its parts along a few directions.

With orthonormal directions U for its rows and V for its columns, a client sends X V, and U' X (1 - V V'). From their
sums the server rebuilds that much of the mean, and finds the next round's directions by a step of power iteration.
It is PowerSGD (Vogels et al., 2019) with both sides at once, so that it needs one sum a round.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fedplat.core.errors import MessageError
from fedplat.secure.grid import Floats

#: For each matrix, U and V.
Directions = list[tuple[Floats, Floats]]


class _Matrix(NamedTuple):
    #: Where it lies in the model's vector, and in the sketch.
    span: slice
    coded: slice
    rows: int
    columns: int


class Sketch:
    """Whatever it would not at least halve, such as a bias, is sent whole. With no `rank`, all is."""

    def __init__(self, shapes: Iterable[tuple[int, ...]], rank: int | None) -> None:
        self._rank, self._matrices, self._whole = rank or 0, list[_Matrix](), list[tuple[slice, slice]]()
        self.size = self._model_size = 0
        for shape in shapes:
            count, rows, columns = math.prod(shape), math.prod(shape[:1]), math.prod(shape[1:])
            is_matrix = 0 < 2 * self._rank * (rows + columns) <= count
            length = self._rank * (rows + columns) if is_matrix else count
            span, coded = slice(self._model_size, self._model_size + count), slice(self.size, self.size + length)
            if is_matrix:
                self._matrices.append(_Matrix(span, coded, rows, columns))
            else:
                self._whole.append((span, coded))
            self._model_size, self.size = span.stop, coded.stop

    @property
    def loses_anything(self) -> bool:
        return bool(self._matrices)

    def first_directions(self, rng: np.random.Generator) -> bytes:
        sides = (side for matrix in self._matrices for side in (matrix.rows, matrix.columns))
        return _packed(rng.standard_normal((side, self._rank), np.float32) for side in sides)

    def directions(self, packed: bytes) -> Directions:
        lengths = [self._rank * side for matrix in self._matrices for side in (matrix.rows, matrix.columns)]
        if len(packed) != 2 * sum(lengths) or not (abs(values := np.frombuffer(packed, "<f2")) <= 1).all():
            raise MessageError("its directions do not fit the model")
        sides = np.split(values.astype(np.float32), np.cumsum(lengths)[:-1]) if lengths else []
        bases = [side.reshape(-1, self._rank) for side in sides]
        return list(zip(bases[::2], bases[1::2], strict=True))

    def of(self, vector: Floats, directions: Directions) -> Floats:
        if not self._matrices:
            return vector
        coded = np.empty(self.size, np.float32)
        for span, place in self._whole:
            coded[place] = vector[span]
        for matrix, (left, right, by_columns, by_rows) in self._parts(coded, directions):
            whole = vector[matrix.span].reshape(matrix.rows, matrix.columns)
            by_columns[:] = whole @ right
            by_rows[:] = left.T @ whole - (left.T @ by_columns) @ right.T
        return coded

    def rebuilt(self, coded: Floats, directions: Directions) -> Floats:
        if not self._matrices:
            return coded
        vector = np.empty(self._model_size, np.float32)
        for span, place in self._whole:
            vector[span] = coded[place]
        for matrix, (left, right, by_columns, by_rows) in self._parts(coded, directions):
            whole = vector[matrix.span].reshape(matrix.rows, matrix.columns)
            np.matmul(np.hstack([by_columns, left]), np.vstack([right.T, by_rows]), out=whole)
        return vector

    def next_directions(self, coded: Floats, directions: Directions) -> bytes:
        found = []
        for _, (left, right, by_columns, by_rows) in self._parts(coded, directions):
            found += [by_columns, by_rows.T + right @ (by_columns.T @ left)]
        return _packed(found)

    def _parts(self, coded: Floats, directions: Directions) -> Iterator[tuple[_Matrix, tuple[Floats, ...]]]:
        for matrix, (left, right) in zip(self._matrices, directions, strict=True):
            by_columns, by_rows = np.split(coded[matrix.coded], [matrix.rows * self._rank])
            yield matrix, (left, right, by_columns.reshape(-1, self._rank), by_rows.reshape(self._rank, -1))


def _packed(sides: Iterable[Floats]) -> bytes:
    return b"".join(np.linalg.qr(side.astype(np.float64))[0].astype("<f2").tobytes() for side in sides)
