"""The two ways to find clusters, apart from any training."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedplat.strategies.clustering import balanced, dendrogram


def objective(counts, owners, clusters):
    return np.square(balanced.pooled(counts, owners, clusters) - counts.sum(0) / clusters).sum()


def test_balancing_worked_by_hand():
    counts = np.array([[9.0, 0], [8, 0], [0, 7], [0, 6]])
    assert balanced.greedy(counts, 2).tolist() == [0, 1, 0, 1]
    assert objective(counts, balanced.swapped(counts, np.array([0, 0, 1, 1]), 2), 2) == 1


@given(st.integers(1, 30), st.integers(1, 30), st.integers(0, 99))
def test_sizes_are_even_and_no_swap_is_left_that_helps(clients, clusters, seed):
    rng, clusters = np.random.default_rng(seed), min(clusters, clients)
    counts = (rng.dirichlet([0.1] * 5, clients) * rng.integers(100, size=(clients, 1))).round()
    first, owners = balanced.greedy(counts, clusters), balanced.balance(counts, clusters)
    assert np.ptp(np.bincount(owners, minlength=clusters)) <= 1
    assert (found := objective(counts, owners, clusters)) <= objective(counts, first, clusters) + 1e-6
    for one, other in rng.integers(clients, size=(20, 2)):
        changed = owners.copy()
        changed[[one, other]] = owners[[other, one]]
        assert objective(counts, changed, clusters) >= found - 1e-6


def test_a_sketch_keeps_angles():
    rng = np.random.default_rng(0)
    base, other = rng.standard_normal((2, 50_000)).astype(np.float32)
    rows = dendrogram.sketches(np.stack([base, 5 * (base + other), other]), 0)
    assert (rows[1:] @ rows[0]).tolist() == pytest.approx([0.5**0.5, 0], abs=0.12)


@pytest.mark.parametrize("groups", [1, 2, 7])
def test_the_dendrogram_gives_the_number_of_clusters(groups):
    rng, owners = np.random.default_rng(0), np.arange(60) % groups
    deltas = (rng.standard_normal((groups, 2000))[owners] + rng.standard_normal((60, 2000))).astype(np.float32)
    found = dendrogram.cluster(rows := dendrogram.sketches(deltas, 0), None, 12, 1.5)
    assert found.owners.tolist() == owners.tolist() == [dendrogram.nearest(row, found.centres) for row in rows]
    assert sum(found.dendrogram["sizes"]) == 60


@pytest.mark.parametrize("value", [0.0, 3.0])
@pytest.mark.parametrize("clients", [1, 2, 9])
@pytest.mark.parametrize("clusters", [None, 20])
def test_identical_and_zero_updates_make_one_cluster(value, clients, clusters):
    rows = dendrogram.sketches(np.full((clients, 30), value, np.float32), 0)
    assert dendrogram.cluster(rows, clusters, 12, 1.5).owners.tolist() == [0] * clients


def test_one_pair_of_twins_makes_no_clusters():
    deltas = np.random.default_rng(0).standard_normal((8, 2000)).astype(np.float32)
    deltas[1] = deltas[0]
    assert not dendrogram.cluster(dendrogram.sketches(deltas, 0), None, 12, 1.5).owners.any()
