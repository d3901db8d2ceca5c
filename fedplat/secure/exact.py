"""Numbers of any size as words that add up without rounding. It suits a few numbers, whose scale nobody knows."""

from __future__ import annotations

import math
from collections.abc import Iterable
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from fedplat.core.errors import MessageError

#: A number is a multiple of 2 ** -_POINT, in WORDS digits. The digits of 2 ** 23 clients add up within 64 bits.
WORDS, _DIGIT, _POINT = 8, 40, 150
LARGEST = 2.0 ** (WORDS * _DIGIT - _POINT - 1)

Number = float | Fraction


def to_words(numbers: Iterable[Number]) -> NDArray[np.int64]:
    words = []
    for number in numbers:
        if not abs(float(number)) < LARGEST:
            raise MessageError("one of its numbers is not finite, or is too large for a secure sum")
        whole = round(number * 2**_POINT if isinstance(number, Fraction) else math.ldexp(number, _POINT))
        words += [(whole >> shift) % 2**_DIGIT for shift in range(0, (WORDS - 1) * _DIGIT, _DIGIT)]
        words.append(whole >> (WORDS - 1) * _DIGIT)
    return np.array(words, np.int64)


def from_words(words: NDArray[np.int64]) -> list[Fraction]:
    each = words.reshape(-1, WORDS).tolist()
    return [Fraction(sum(word << place * _DIGIT for place, word in enumerate(own)), 2**_POINT) for own in each]
