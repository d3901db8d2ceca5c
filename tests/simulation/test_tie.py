"""Fleets whose devices follow the clients' data, phones that are seldom online, and the time that codecs take."""

import numpy as np
import pytest
from scipy.stats import spearmanr

import fedplat
from fedplat.config.load import Layer, resolve
from fedplat.models.cost import ModelCost
from fedplat.simulation.population import SimulatedPopulation
from fedplat.simulation.tie import label_scores

CLIENTS = np.arange(4000)
COUNTS = np.random.default_rng(0).dirichlet([0.2] * 10, len(CLIENTS))
SCORES = label_scores(COUNTS, 0)


def population(**fleet):
    settings, cost = resolve([Layer.of({"fleet": fleet})]).fleet, ModelCost(1000, 4000, 1e7, 100)
    return SimulatedPopulation(settings, np.ones(len(CLIENTS), int), cost, 0, 0, scores=SCORES)


@pytest.mark.parametrize("strength", [0, 0.5, 1])
def test_the_strength_is_the_correlation_and_the_spread_stays(strength):
    devices = population(preset="lognormal", tie={"speed": strength, "link": 1 - strength}).conditions(CLIENTS, 1)
    speeds, links = np.log([(device.cost.fixed_s, device.up_byte_s) for device in devices]).T
    assert [np.corrcoef(own, SCORES)[0, 1] for own in (speeds, links)] == pytest.approx(
        [strength, 1 - strength], abs=0.04
    )
    assert [speeds.std(), links.std()] == pytest.approx([0.9, 0.5], rel=0.04)


def test_the_slow_classes_of_device_go_to_the_same_clients_in_the_same_shares():
    names = np.array(population(preset="phones", tie={"speed": 1}).device_names(CLIENTS))
    fast, middle, slow = (SCORES[names == f"phone-{name}"] for name in ("fast", "middle", "slow"))
    assert (len(fast), len(middle), len(slow)) == (1000, 2000, 1000)
    assert fast.max() < middle.min() < middle.max() < slow.min()


def test_clients_with_the_same_labels_have_like_scores():
    pure = label_scores(np.eye(5).repeat(20, 0), 0).reshape(5, 20)
    assert abs(spearmanr(pure.min(1), pure.max(1)).statistic) == pytest.approx(1)
    assert (np.sort(pure.min(1))[1:] > np.sort(pure.max(1))[:-1]).all()


@pytest.mark.parametrize("strength", [0, 1])
def test_phones_are_seldom_online_and_some_never(strength):
    phones = population(preset="phones-online", tie={"availability": strength})
    online = [phones.online(1, hour * 3600) for hour in range(24)]
    never = np.setdiff1d(CLIENTS, np.concatenate(online))
    assert np.mean(list(map(len, online))) / len(CLIENTS) == pytest.approx(0.08, abs=0.005)
    assert len(never) / len(CLIENTS) == pytest.approx(0.29, abs=0.02)
    assert SCORES[never].mean() == pytest.approx(1.18 * strength, abs=0.1)


def test_in_a_run_the_slowest_clients_hold_other_classes_than_the_fastest(simulate):
    settings = {"data": {"clients": 30, "partition": {"kind": "dirichlet", "alpha": 0.1}}, "clients_per_round": 30}

    def overlap(strength):
        run = simulate(settings | {"rounds": 1, "fleet": {"preset": "lognormal", "tie.speed": strength}}, dry_run=True)
        tasks = sorted(run.tasks(), key=lambda task: task["compute_s"] / (10 * task["steps"] + task["samples"]))
        counts = np.array([run.setup["label_counts"][str(task["client"])] for task in tasks])
        fast, slow = (own.sum(0) / own.sum() for own in (counts[:10], counts[-10:]))
        return np.minimum(fast, slow).sum()

    assert overlap(1) < 0.2 < 0.35 < overlap(0)


@pytest.mark.parametrize("key", ["speed", "link", "availability"])
def test_a_tie_with_nothing_to_act_on_is_refused(simulate, key):
    with pytest.raises(fedplat.InputError, match=rf"fleet\.tie\.{key}"):
        simulate({f"fleet.tie.{key}": 0.5})


def test_the_clock_charges_encoding_and_decoding_but_not_dense_messages(simulate):
    def extra_s(strategy):
        slow, free = (
            next(iter(simulate({"rounds": 1, "strategy": strategy, "fleet.codec_ns": ns}).tasks())) for ns in (1e5, 0)
        )
        return [slow[key] - free[key] for key in ("download_s", "upload_s")]

    assert extra_s({}) == [0, 0]
    assert extra_s({"codec": "topk"}) == pytest.approx([0, 650e-4])
    # No matrix of this model is large enough to be rounded, so the message has four bytes for each value.
    assert extra_s({"downlink": "rounded"}) == pytest.approx([2610e-4, 0], rel=0.01)


def test_a_client_keeps_its_device_when_the_model_is_factorised(simulate):
    # The second device is the slower one with the whole model, and the faster one with its factors.
    devices = [{"name": "fixed", "step_ms": 0.6}, {"name": "by-flops", "step_ms": 0.01, "gflops": 1}]
    settings = {
        "strategy": {"preset": "pufferfish", "transform.warmup": 1},
        "model": {"kind": "mlp", "hidden": [32, 128]},
        "fleet": {"tie.speed": 1, "devices": devices},
    }
    run = simulate(settings | {"rounds": 2, "clients_per_round": 12}, dry_run=True)
    assert len({(task["client"], task["device"]) for task in run.tasks()}) == 12
