import numpy as np
import torch
from scipy import stats

from fedplat.core import seeding


def test_draws_are_uniform_and_normal():
    clients = np.arange(20_000)
    assert stats.kstest(seeding.uniform(0, "a", 1, clients), "uniform").pvalue > 0.01
    assert stats.kstest(seeding.uniform(0, "a", 1, [5], clients), "uniform").pvalue > 0.01
    assert all(stats.kstest(row, "norm").pvalue > 0.01 for row in seeding.normal(0, "a", 1, clients, 2))


def test_streams_are_unrelated():
    clients = np.arange(20_000)
    places = [(0, "a", 1, clients, 0), (1, "a", 1, clients, 0), (0, "b", 1, clients, 0), (0, "a", 2, clients, 0)]
    places += [(0, "a", 1, clients + 1, 0), (0, "a", 1, clients, 1)]
    correlations = np.corrcoef([seeding.uniform(*place) for place in places])
    assert np.abs(correlations - np.eye(len(places))).max() < 0.03


def test_a_clients_draws_do_not_depend_on_the_others():
    assert seeding.uniform(3, "a", 2, [9, 4, 7])[1] == seeding.uniform(3, "a", 2, [4])[0]


def test_torchs_generator_is_seeded_and_put_back():
    before = torch.get_rng_state()
    draws = []
    for client in (0, 0, 1):
        with seeding.seeded_torch(0, "a", 1, client):
            draws.append(torch.rand(1).item())
    assert draws[0] == draws[1] != draws[2]
    assert torch.equal(torch.get_rng_state(), before)
