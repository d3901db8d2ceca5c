"""What goes into a sum, and what the server reads from it. No masks are involved."""

import math
from fractions import Fraction

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedplat.core.context import Context
from fedplat.core.errors import MessageError
from fedplat.core.secret_draws import SecretDraws
from fedplat.core.weights import Layout
from fedplat.core.work import Training, Work
from fedplat.data.tables.summaries import CombinedSummary, Summary
from fedplat.secure import buffers, exact, set_union, side_sums
from fedplat.secure.code import Seat, Update, VoidSum
from fedplat.secure.grid import Grid, padded
from fedplat.secure.mean_code import MeanCode
from fedplat.secure.private_code import PrivateCode
from fedplat.secure.protocol.graph import Tolerance
from fedplat.secure.protocol.ring import Vector
from fedplat.secure.settings import Masks
from fedplat.secure.sketch import Sketch
from fedplat.strategies.accounting import LEAST_SKELLAM_DEVIATION, SKELLAM_WORTH
from fedplat.strategies.aggregators import Mean
from fedplat.strategies.privacy import Privacy

SHAPES = {"weight": (20, 30), "bias": (20,)}
SIZE = 620


def total_of(vectors):
    """As it travels, so that it wraps where the real one does."""
    total = Vector(vectors[0].form)
    for vector in vectors:
        total.add(Vector.unpacked(vector.form, vector.packed()))
    return total


class Sums:
    """Rounds of one code, with a server's state between them."""

    def __init__(self, code=None, **settings):
        self.code = code or MeanCode(Masks(planned=False, **settings), Layout(SHAPES, (), 0), 2, 0, Mean())
        self.state, self.round = {}, 0

    def mean(self, deltas, samples, changes=(0.0, 0.0), places=None, alter=lambda vectors: None):
        self.round += 1
        work = [Work(self.round, client, int(own), 10, 1, 0.1) for client, own in enumerate(samples)]
        self.reading = self.code.reading(Context(self.round, 0, Training(), None, self.state), work)
        places = range(len(work)) if places is None else places
        seats = [Seat(self.round, place, len(work), int(samples[place]), self.reading.terms) for place in places]
        updates = [Update(deltas[place].astype(np.float32), float(place), np.array(changes)) for place in places]
        alter(vectors := [self.code.vector(*pair)[0] for pair in zip(updates, seats, strict=True)])
        return self.reading.mean(total_of(vectors), places)


def deltas_of(seed, clients, size=1.0):
    rng = np.random.default_rng(seed)
    return size * (rng.standard_normal(SIZE) + rng.standard_normal((clients, SIZE)))


def gap(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@given(st.lists(st.floats(-1e45, 1e45).filter(lambda x: x == 0 or abs(x) > 1e-25), min_size=1, max_size=20))
def test_numbers_of_any_size_add_up_exactly(numbers):
    assert exact.from_words(sum(exact.to_words([one]) for one in numbers)) == [sum(map(Fraction, numbers))]


@pytest.mark.parametrize("number", [math.nan, math.inf, -1e60])
def test_a_number_that_does_not_fit_is_refused(number):
    with pytest.raises(MessageError, match="not finite, or is too large"):
        exact.to_words([number])


@given(st.integers(1, 10**6))
def test_padding_adds_little(size):
    assert size <= padded(size) <= 1.1 * size + 3


def test_the_rotation_spreads_a_single_entry_and_the_rounding_has_no_bias():
    spike = np.eye(1, 1000, 7, np.float32)[0]
    grid = Grid(0, 1, 1000, 400)
    rotated = grid.rotated(spike, 10.0)
    assert np.linalg.norm(rotated) == pytest.approx(10)
    assert abs(rotated).max() < 0.5
    assert gap(grid.restored(sum(grid.rounded(rotated, place) for place in range(400)), 1 / 4000), spike) < 0.1


@pytest.mark.parametrize(("clients", "size"), [(3, 1e-25), (3, 1e-3), (3, 1e25), (30, 1e-12), (1000, 1.0)])
def test_the_mean_is_right_or_void_and_at_most_the_first_sum_is_void(clients, size):
    sums, found = Sums(), []
    for round in range(4):
        deltas, samples = deltas_of(round, clients, size), np.random.default_rng(round).integers(1, 10, clients) ** 6
        try:
            mean = sums.mean(deltas, samples)
        except VoidSum:
            assert round == 0
            continue
        assert gap(mean.delta, np.average(deltas, 0, samples)) < 0.05
        assert mean.loss == pytest.approx(np.average(range(clients), 0, samples))
        found.append(sums.reading.measures()["bits"])
    assert found[-1] == 10 + math.ceil(math.log2(clients) / 2)


@given(st.lists(st.integers(-12, 12), min_size=2, max_size=5), st.integers(0, 2**16))
def test_no_jump_in_the_updates_size_gives_a_wrong_mean(powers, seed):
    sums = Sums()
    for power in powers:
        deltas = deltas_of(seed, 4, 3.0**power)
        try:
            mean = sums.mean(deltas, [5] * 4)
        except VoidSum:
            mean = sums.mean(deltas, [5] * 4)
        assert gap(mean.delta, deltas.mean(0)) < 0.6


@pytest.mark.parametrize(("factor", "cause"), [(30, "overflowed"), (1e30, "overflowed"), (1e-3, "drowned")])
def test_a_sum_that_misses_its_range_says_so(factor, cause):
    (sums := Sums()).mean(deltas_of(0, 3, 1e-3), [1, 1, 1])
    with pytest.raises(VoidSum, match=cause):
        sums.mean(deltas_of(0, 3, 1e-3 * factor), [1, 1, 1])


def test_huge_updates_that_cancel_do_not_pass_for_none():
    deltas = np.stack([np.full(SIZE, 1e20), np.full(SIZE, -1e20), np.ones(SIZE)])
    with pytest.raises(VoidSum, match="overflowed"):
        Sums().mean(deltas, [1, 1, 1])


def test_updates_of_zero_have_a_mean_of_zero():
    assert not Sums().mean(np.zeros((3, SIZE)), [1, 2, 3]).delta.any()


def test_a_damaged_vector_voids_the_sum():
    def damage(vectors):
        vectors[1].add(
            Vector(vectors[1].form, [np.eye(1, section.size) * (not n) for n, section in enumerate(vectors[1].form)])
        )

    with pytest.raises(VoidSum, match="damaged"):
        Sums().mean(deltas_of(0, 3, 1e-3), [1, 1, 1], alter=damage)


def test_the_mean_is_over_those_who_stayed():
    deltas = deltas_of(0, 4, 1e-3)
    assert gap(Sums().mean(deltas, [9, 1, 3, 50], places=[0, 2]).delta, (9 * deltas[0] + 3 * deltas[2]) / 12) < 1e-3


def test_buffers_of_any_size_come_through_after_at_most_one_void_sum():
    sums, deltas = Sums(), deltas_of(0, 3, 1e-3)
    assert sums.mean(deltas, [1, 2, 3], (1e-4, 7.0)).buffers == pytest.approx([1e-4, 7.0], rel=1e-4)
    with pytest.raises(VoidSum, match="overflowed"):
        sums.mean(deltas, [1, 2, 3], (1e15, 0.0))
    assert sums.mean(deltas, [1, 2, 3], (1e15, 0.0)).buffers == pytest.approx([1e15, 0.0])


def test_buffers_of_every_type_keep_it_and_what_did_not_change():
    start = {"f": torch.tensor([torch.inf, torch.nan, 1.0]), "n": torch.tensor(2**60), "b": torch.tensor([False])}
    ends = {"f": torch.tensor([torch.inf, torch.nan, 3.0]), "n": torch.tensor(2**60 + 1), "b": torch.tensor([True])}
    start["c"], ends["c"] = torch.tensor([1j]), torch.tensor([2 + 0j])
    (changes,) = buffers.changes({name: end[None] for name, end in ends.items()}, start, 1)
    assert len(changes) == buffers.value_count(start)
    torch.testing.assert_close(buffers.changed(start, changes), ends, rtol=0, atol=0, equal_nan=True)


@given(st.binary(max_size=60), st.integers(0, 60))
def test_malformed_terms_are_refused_or_give_a_vector(junk, keep):
    (sums := Sums(rank=2)).mean(deltas_of(0, 3, 1e-3), [1, 1, 1])
    terms = sums.reading.terms
    try:
        seat = Seat(1, 0, 3, 1, terms[:keep] + junk + terms[keep + len(junk) :])
        vector, _ = sums.code.vector(Update(np.ones(SIZE, np.float32), 0.0, np.zeros(2)), seat)
    except MessageError:
        return
    assert len(vector.packed()) <= sums.code.most_bytes


def test_the_sketch_is_a_projection_and_finds_a_matrix_of_its_rank():
    rng, sketch = np.random.default_rng(0), Sketch(SHAPES.values(), 2)
    low = np.append(rng.standard_normal((20, 2)) @ rng.standard_normal((2, 30)), np.ones(20)).astype(np.float32)
    first = sketch.directions(sketch.first_directions(rng))
    kept = sketch.rebuilt(coded := sketch.of(low, first), first)
    assert sketch.size == 120
    assert gap(kept, low) > 0.5
    assert abs(kept @ (low - kept)) < 1e-3 * (low @ low)
    second = sketch.directions(sketch.next_directions(coded, first))
    assert gap(sketch.rebuilt(sketch.of(low, second), second), low) < 0.01


@pytest.mark.parametrize("variance", [20.0, 900.0, 1e9])
def test_the_noise_is_skellams(variance):
    drawn = SecretDraws(bytes(32)).skellam(200_000, variance)
    edges = np.unique(np.round(np.linspace(-3.5, 3.5, 30) * math.sqrt(variance)))
    law = scipy.stats.skellam(variance / 2, variance / 2) if variance < 1e6 else scipy.stats.norm(0, variance**0.5)
    expected = np.diff(law.cdf(edges), prepend=0, append=1) * len(drawn)
    assert scipy.stats.chisquare(np.bincount(np.searchsorted(edges, drawn)), expected).pvalue > 1e-3


def test_the_accounts_cover_the_published_bound():
    order = np.arange(2, 2000)
    assert (order / 2 + (2 * order + 5) / (4 * LEAST_SKELLAM_DEVIATION**2) <= order / 2 / SKELLAM_WORTH**2).all()


def private(noise, size=SIZE, **tolerance):
    tolerance = Tolerance(**{"dropouts": 0.0, "colluders": 0.0, "min_clients": 3, "all_neighbours": True} | tolerance)
    return PrivateCode(Privacy(noise=noise, clip=0.5), tolerance, size, 0, 10)


@pytest.mark.parametrize(("places", "honest"), [(range(10), 10), (range(6), 6)])
def test_the_smallest_sum_that_can_be_unmasked_has_the_whole_noise_without_its_colluders(places, honest):
    """Of ten, three may drop out and one may collude, so the noise of six must do."""
    mean = Sums(private(2.0, 40_000, dropouts=0.3, colluders=0.1)).mean(np.zeros((10, 40_000)), [1] * 10, places=places)
    assert (mean.delta * len(places)).std() == pytest.approx(2.0 * 0.5 * math.sqrt(honest / 6), rel=0.025)


@given(st.floats(-30, 30), st.integers(0, 99), st.sampled_from([1, 5, SIZE]))
def test_no_update_has_integers_longer_than_the_bound(power, seed, size):
    code = private(1.0, size)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SecretDraws, "skellam", lambda self, count, variance: 0)
        update = Update(deltas_of(seed, 1, 10**power)[0, :size].astype(np.float32), 0.0, np.zeros(0))
        vector, _ = code.vector(update, Seat(seed, 0, 3, 1, np.float64(0.5).tobytes()))
    length, bound = np.linalg.norm(vector.signed()[0]), code.sizes(3).bound
    assert length <= bound
    assert length > 0.9 * bound or np.linalg.norm(update.delta) < 0.5


def test_private_clients_clip_and_their_noise_is_new_each_time():
    deltas = deltas_of(0, 3)
    first, second = (Sums(private(0.001)).mean(deltas, [1, 50, 900]).delta for _ in range(2))
    assert gap(first, (0.5 * deltas / np.linalg.norm(deltas, axis=1)[:, None]).mean(0)) < 0.05
    assert not np.array_equal(first, second)


@given(
    st.lists(st.sets(st.text(max_size=70) | st.sampled_from(["", "a", "é" * 14]), max_size=12), min_size=1, max_size=4)
)
def test_the_sum_of_tables_gives_the_union(sets):
    cells = set_union.cells_for(sum(1 for own in sets for _ in set_union.pieces_of(own)))
    assert set_union.union_in(sum(set_union.table_of(own, cells) for own in sets)) == set().union(*sets)


def test_a_large_table_is_read_and_one_that_is_too_full_is_not():
    words = {str(number) for number in range(2000)}
    assert set_union.union_in(set_union.table_of(words, set_union.cells_for(2000))) == words
    assert set_union.union_in(set_union.table_of(words, set_union.cells_for(200))) is None


@pytest.mark.parametrize(("offset", "spread"), [(0.0, 1e-9), (1e12, 1.0), (7.1, 0.0)])
def test_summed_moments_are_those_of_all_the_rows(offset, spread):
    parts = [offset + spread * np.random.default_rng(rows).standard_normal(rows) for rows in (3, 40, 500)]
    summaries = [Summary(len(x), {"x": (len(x), x.mean(), np.square(x - x.mean()).sum())}) for x in parts]
    terms, _ = side_sums.moments_terms(["x"])
    rows, _, (_, found) = side_sums.moments_in(total_of([side_sums.moments_vector(own, terms) for own in summaries]))
    tally = CombinedSummary()
    for own in summaries:
        tally.add("a site", own)
    assert (rows, found) == (543, pytest.approx(tally.summary().numbers["x"], rel=1e-4, abs=1e-24))
