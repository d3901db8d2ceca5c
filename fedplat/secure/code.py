"""What a sum of updates is made of. A code has both halves: a client's vector, and the server's reading of the sum."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedplat.core.context import Context
from fedplat.core.errors import MessageError
from fedplat.core.work import Work
from fedplat.secure.grid import Floats
from fedplat.secure.protocol.ring import Form, Vector


class Update(NamedTuple):
    """One client's, or the mean of a sum's."""

    delta: Floats
    loss: float
    #: How all of the buffers' values have changed, one after another.
    buffers: NDArray[np.float64]


class Seat(NamedTuple):
    """Where a client stands in a sum."""

    stream: int
    place: int
    clients: int
    samples: int
    #: What the server has told them all.
    terms: bytes


class VoidSum(Exception):
    """The sum cannot be trusted, for the reason in its text."""


class Reading(ABC):
    """The server's half, for one sum."""

    terms: bytes
    form: Form

    @abstractmethod
    def mean(self, total: Vector, places: Sequence[int]) -> Update:
        """Of the clients at these places in the cohort. It may raise `VoidSum`."""

    @abstractmethod
    def measures(self) -> dict[str, Any]: ...


class Code(ABC):
    #: The share of what a vector left out that joins the client's next update.
    feedback = 0.0
    #: Whether a client must not even show that its update is not finite. It sends zeros then.
    hides_failures = False
    #: The longest that a vector can be, in bytes.
    most_bytes: int

    @abstractmethod
    def vector(self, update: Update, seat: Seat) -> tuple[Vector, Floats | None]:
        """A client's vector, and with feedback what that leaves out of its delta."""

    @abstractmethod
    def reading(self, context: Context, cohort: Sequence[Work]) -> Reading: ...


def header_of(layout: struct.Struct, terms: bytes) -> tuple[tuple[Any, ...], bytes]:
    """The positive numbers that `terms` begin with, and the rest."""
    if len(terms) < layout.size or not all(1e-300 < value < 1e300 for value in layout.unpack_from(terms)):
        raise MessageError("the terms of its sum are cut short, or out of range")
    return layout.unpack_from(terms), terms[layout.size :]
