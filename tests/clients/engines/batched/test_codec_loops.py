"""The codecs' loops in C give the same bits as those in NumPy, at each width of vector."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedplat.clients.engines.batched import native
from fedplat.clients.engines.batched.codec_loops import NativeLoops
from fedplat.compression import bits
from fedplat.compression.loops import PORTABLE, Loops
from fedplat.core.errors import MessageError
from tests.engines import kernels_of

LANES = [None, pytest.param(4, marks=pytest.mark.slow), pytest.param(8, marks=pytest.mark.slow)]
SEEDS, SIZES = st.integers(0, 2**16), st.sampled_from([1, 2, 63, 64, 65, 1000, 20_481, 50_003])
SHARES = st.sampled_from([0.0, 0.001, 0.01, 0.2, 0.9, 1.0])


@pytest.fixture(params=LANES, scope="module")
def lanes(request):
    return request.param


def native_loops(lanes):
    return NativeLoops(kernels_of(lanes) if lanes else native.kernels())


@st.composite
def vectors(draw):
    rng, size = np.random.default_rng(draw(SEEDS)), draw(SIZES)
    values = rng.standard_cauchy(size)
    match draw(st.sampled_from(["spread", "tied", "mostly zero", "subnormal", "large where sampled"])):
        case "tied":
            values = values.round().clip(-2, 2)
        case "mostly zero":
            values *= rng.random(size) < 0.005
        case "subnormal":
            values *= 1e-43
        case "large where sampled":
            values[:: size // 4096 | 1] *= 1e6
    return values.astype(np.float32)


@given(vectors(), SHARES)
def test_the_largest_are_those_that_a_stable_sort_gives(lanes, values, share):
    k = max(int(share * len(values)), 1)
    first = np.argsort(-np.abs(values), kind="stable")[:k]
    for loops in (native_loops(lanes), PORTABLE):
        assert np.array_equal(loops.largest(values, k), np.sort(first[values[first] != 0]))


@given(vectors(), st.sampled_from([1.0, 0.7, 0.0]))
def test_a_residual_is_rounded_before_it_is_added(lanes, values, factor):
    found, residual = values.copy(), values[::-1].copy()
    native_loops(lanes).add(found, residual, factor)
    assert found.tobytes() == (values + residual * np.float32(factor)).tobytes()


@pytest.mark.parametrize(("value", "is_tame"), [(1e15, True), (-1e19, True), (2e19, False), (np.nan, False)])
def test_what_is_tame(lanes, value, is_tame):
    for place in (0, 50, 98):
        values = np.ones(99, np.float32)
        values[place] = value
        assert native_loops(lanes).is_tame(values) == PORTABLE.is_tame(values) == is_tame


def read(loops, message, count, size):
    try:
        return loops.read_gaps(reader := bits.Reader(message), count, size).tolist(), len(reader)
    except MessageError as error:
        return str(error)


@given(SEEDS, st.sampled_from([1, 2, 50, 5000]), st.sampled_from([0.0, 0.5, 3.0]), st.sampled_from([0, 1, 100]))
def test_gaps_are_written_and_read_alike_even_if_damaged(lanes, seed, count, spread, scale):
    rng, loops = np.random.default_rng(seed), native_loops(lanes)
    indices = np.cumsum((scale * rng.lognormal(0, spread, count)).astype(np.int64) + 1) - 1
    message, size = loops.write_gaps(indices), int(indices[-1]) + 1
    assert message == PORTABLE.write_gaps(indices)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(Loops, "read_gaps")
        assert read(loops, message + b"more", count, size) == (indices.tolist(), 4)
    for place in [0, 1, *rng.integers(len(message), size=4)]:
        damaged = bytearray(message)
        damaged[place] ^= 1 << rng.integers(8)
        claims = count + int(rng.integers(2)), size
        assert read(loops, bytes(damaged), *claims) == read(PORTABLE, bytes(damaged), *claims)
