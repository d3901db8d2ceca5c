"""Selection from many clients has the same chances as from a few, and takes no pass over them."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedplat.core.context import Context
from fedplat.core.free_clients import FreeClients
from fedplat.core.work import Training
from fedplat.simulation.population import SimulatedPopulation
from fedplat.strategies import oort
from fedplat.strategies.client_table import ClientTable
from fedplat.strategies.selectors import Uniform, draw_by_samples, select_among

CLIENTS = st.sets(st.integers(0, 30))


def population_of(sizes):
    population = object.__new__(SimulatedPopulation)
    population._sizes, population._total = sizes, None
    return population


@given(st.one_of(CLIENTS, st.just(set(range(4, 20)))), CLIENTS)
def test_the_free_are_the_available_less_the_busy(available, busy):
    free, expected = FreeClients(np.array(sorted(available), np.int64), list(busy)), sorted(available - busy)
    assert free.array.tolist() == free.at(np.arange(len(free))).tolist() == expected
    assert free.holds(range(-1, 32)).tolist() == [client in expected for client in range(-1, 32)]
    assert free.without(expected[::2]).array.tolist() == expected[1::2]


def test_uniform_draws_as_from_an_array_and_a_subclass_is_given_one():
    class Last(Uniform):
        def select(self, context, available, count):
            return available[-count:].tolist()

    context, free = Context(1, 0, Training(), None, {}), FreeClients(np.arange(0, 90, 3), [6, 7, 87])
    drawn = context.rng("select").choice(free.array, 5, replace=False).tolist()
    assert select_among(Uniform(), context, free, 5) == drawn
    assert select_among(Last(), context, free, 2) == [81, 84]


def test_a_subclass_may_pass_on_clients_in_any_order():
    state = {"tried": {1: [9.0, 1.0, 1], 7: [1.0, 1.0, 1]}}
    context = Context(2, 0, Training(), population_of(np.ones(8, int)), state)
    selector = oort.Oort(exploration=0, min_exploration=0)
    assert selector.select(context, np.array([7, 3, 1, 5]), 1) == [1]


@pytest.mark.parametrize("busy_samples", [5000, 5 * 10**6], ids=["by rejection", "often by a pass"])
def test_each_next_client_is_drawn_by_its_samples(busy_samples):
    # Clients 0 and 1 hold a half and a quarter of the free clients' samples.
    population = population_of(np.array([4200, 2100, busy_samples, 0, *[1] * 2100]))
    free, rng = FreeClients(np.arange(2104), [2, 3]), np.random.default_rng(0)
    draws = [draw_by_samples(rng, population, free, 2) for _ in range(600)]
    assert all(first != second and free.holds([first, second]).all() for first, second in draws)
    found = Counter((min(first, 2), min(second, 2)) for first, second in draws)
    expected = {
        (0, 1): 1 / 4,
        (0, 2): 1 / 4,
        (1, 0): 1 / 6,
        (1, 2): 1 / 12,
        (2, 0): 1 / 8,
        (2, 1): 1 / 16,
        (2, 2): 1 / 16,
    }
    assert {pair: count / 600 for pair, count in found.items()} == pytest.approx(expected, abs=0.04)


@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=40), st.floats(0, 1))
def test_oorts_quantile_is_numpys(values, share):
    assert oort._quantile(np.array(values), share) == np.quantile(values, share)


@given(
    st.dictionaries(st.integers(0, 9), st.floats(0, 9)), st.lists(st.lists(st.integers(0, 12), unique=True), max_size=4)
)
def test_a_table_goes_on_from_an_earlier_releases_dict(known, batches):
    state = {"losses": dict(known)}
    for number, clients in enumerate(batches):
        ClientTable(state, "losses", 1).put(clients, {0: [number + client for client in clients]})
        known |= {client: number + client for client in clients}
    assert ClientTable(state, "losses", 1).get(0, range(13), -1.0).tolist() == [known.get(c, -1) for c in range(13)]


@pytest.mark.parametrize(
    "strategy",
    [
        {"preset": "oort"},
        {"preset": "fedbuff", "selector": "power-of-choice", "objective": "scaffold", "schedule": {"size": 2}},
        {"preset": "fedasync"},
    ],
    ids=lambda strategy: strategy["preset"],
)
def test_no_round_lists_the_population(simulate, monkeypatch, strategy):
    def watch(info):
        monkeypatch.setattr(FreeClients, "array", property(lambda free: pytest.fail("it listed the free clients")))
        monkeypatch.setattr(SimulatedPopulation, "samples", lambda *both: asked.append(len(both[1])) or samples(*both))
        if info.round == 3:
            raise KeyboardInterrupt

    asked, samples = [], SimulatedPopulation.samples
    data = {"kind": "synthetic", "clients": 2500, "max_samples": 60, "iid": True}
    settings = {"data": data, "strategy": strategy, "clients_per_round": 4, "rounds": 9, "evaluate.every": 0}
    with pytest.raises(KeyboardInterrupt):
        simulate(settings | {"engine.kind": "sequential"}, on_round=watch)
    assert 0 < max(asked) <= 6
