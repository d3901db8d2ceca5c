import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import hypergeom

from fedplat.secure.protocol import shamir
from fedplat.secure.protocol.graph import Graph, Tolerance, degree_and_threshold
from fedplat.secure.protocol.ring import Section, Vector


@given(st.lists(st.integers(0, 2**32 - 1), min_size=2, max_size=12, unique=True), st.data())
def test_a_secret_takes_just_its_threshold_of_shares(holders, data):
    threshold, secret = data.draw(st.integers(2, len(holders))), shamir.new_secret()
    shares, chosen = shamir.split(secret, holders, threshold), data.draw(st.permutations(holders))
    assert shamir.combine({one: shares[one] for one in chosen[:threshold]}) == secret
    assert shamir.combine({one: shares[one] for one in chosen[: threshold - 1]}) != secret


@pytest.mark.parametrize("bits", [1, 7, 8, 9, 14, 16, 17, 24, 31, 32, 33, 63, 64])
def test_a_vector_takes_its_bits_and_wraps_at_them(bits):
    form, half = [Section(37, bits), Section(0, 5), Section(8, 3)], 2 ** (bits - 1)
    values = [np.random.default_rng(bits).integers(-half, half, 37), np.arange(0), np.arange(-4, 4)]
    packed = Vector(form, values).packed()
    assert 0 <= len(packed) - (37 * bits + 8 * 3) / 8 < 7
    twice = Vector.unpacked(form, packed)
    assert all(map(np.array_equal, twice.signed(), values))
    twice.add(Vector(form, values))
    assert twice.signed()[0].tolist() == [(2 * value + half) % (2 * half) - half for value in values[0].tolist()]


def test_a_mask_is_even_never_repeats_and_cancels():
    vector = Vector([Section(2**18, 16), Section(2**18, 16)])
    vector.add_masks([(bytes(32), 1)])
    words = np.concatenate(vector.signed())
    assert np.bincount(words % 16) == pytest.approx(np.full(16, len(words) / 16), rel=0.03)
    assert len(np.unique(words.astype(np.int16).view(np.int64))) == len(words) / 4
    vector.add_masks([(bytes(32), -1)])
    assert not np.concatenate(vector.signed()).any()


@pytest.mark.parametrize(
    ("clients", "dropouts", "colluders", "expected"),
    [(2, 0, 0, None), (3, 0.34, 0, (2, 3)), (4, 0.25, 0.25, (3, 3)), (10, 0.3, 0.3, (9, 7)), (10, 0.3, 0.4, None)],
)
def test_few_sites_are_all_neighbours(clients, dropouts, colluders, expected):
    assert degree_and_threshold(clients, Tolerance(dropouts, colluders, 3)) == expected


@pytest.mark.parametrize("clients", [100, 1000, 10_000])
@pytest.mark.parametrize(("dropouts", "colluders"), [(0.05, 0.05), (0.1, 0.05), (0.2, 0.1)])
def test_a_large_cohorts_neighbours_meet_the_stated_chances(clients, dropouts, colluders):
    degree, threshold = degree_and_threshold(clients, Tolerance(dropouts, colluders, 3))
    assert degree < min(clients - 1, 400)
    gone, hostile = (hypergeom(clients - 1, round(share * clients), degree) for share in (dropouts, colluders))
    assert clients * gone.sf(degree - threshold) <= 2**-20 < clients * gone.sf(degree - threshold - 1)
    in_a_row = math.prod((round((dropouts + colluders) * clients) - n) / (clients - 1 - n) for n in range(degree // 2))
    assert clients * (hostile.sf(2 * threshold - degree - 2) + in_a_row) <= 2**-40
    assert degree_and_threshold(clients, Tolerance(dropouts, colluders, 3, all_neighbours=True))[0] == clients - 1


@given(st.integers(3, 150), st.binary(max_size=4))
def test_neighbours_are_mutual(count, seed):
    graph = Graph.of(cohort := list(range(0, 3 * count, 3)), Tolerance(0.05, 0.02, 3), seed)
    near = {client: graph.neighbours(client) for client in cohort}
    assert {len(own) for own in near.values()} == {graph.degree}
    assert all(client in near[other] for client in cohort for other in near[client])
