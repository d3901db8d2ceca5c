"""The clock, against cases worked by hand. The model has 15 parameters, so a message is 63 bytes, with its header."""

import numpy as np
import pytest
import torch
from torch import nn

import fedplat
from fedplat.clients.devices import Device
from fedplat.config import presets
from fedplat.config.load import Layer, resolve
from fedplat.models.cost import ModelCost
from fedplat.simulation.population import SimulatedPopulation
from tests.helpers import clients_of

# A download takes 0.1 + 0.5 s, an upload 0.1 + 1 s, and a step 1 s + 0.1 s a sample.
DEVICE = {"step_ms": 1000, "sample_ms": 100, "latency_ms": 100, "down_mbps": 1008e-6, "up_mbps": 504e-6}
COST = ModelCost(trainable=1000, stored_bytes=4000, sample_flops=1e6, sample_bytes=1000)


@pytest.fixture
def timed(simulate):
    def run(sizes, overrides=None, **fleet):
        base = {"rounds": 2, "train.batch_size": 10, "fleet": DEVICE | fleet}
        return simulate(base | (overrides or {}), model=nn.Linear(4, 3), data=clients_of(sizes))

    return run


def population(preset, clients, **fleet):
    settings = resolve([Layer.of({"fleet": {"preset": preset, **fleet}})]).fleet
    return SimulatedPopulation(settings, np.ones(clients, int), COST, False, 0)


def test_a_barrier_round(timed):
    run = timed([10, 25])
    # Client 0 is busy for 0.6 + 2 + 1.1 s, and client 1 for 0.6 + (2 + 2 + 1.5) + 1.1 s.
    assert [line["clock_s"] for line in run.rounds] == pytest.approx([7.2, 14.4])
    assert run.summary["idle_share"] == pytest.approx(1 - (3.7 + 7.2) / 2 / 7.2)
    assert [(line["up_bytes"], line["down_bytes"]) for line in run.rounds] == [(126, 126), (252, 252)]
    task = next(task for task in run.tasks() if task["client"] == 1)
    assert (task["download_s"], task["compute_s"], task["upload_s"], task["busy_s"]) == (0.6, 5.5, 1.1, 7.2)


@pytest.mark.parametrize(("deadline_s", "length_s", "aggregated"), [(5, 5, 1), (3.7, 3.7, 1), (60, 7.2, 2)])
def test_a_deadline(timed, deadline_s, length_s, aggregated):
    run = timed([10, 25], {"rounds": 5, "strategy.schedule": {"kind": "deadline", "deadline_s": deadline_s}})
    assert run.summary["clock_s"] == pytest.approx(5 * length_s)
    assert {(line["aggregated"], line["late"]) for line in run.rounds} == {(aggregated, 2 - aggregated)}
    assert (run.summary["up_bytes"], run.summary["down_bytes"]) == (5 * 63 * aggregated, 5 * 126)


def test_overselect_drops_the_slowest(timed):
    run = timed([10 * n for n in range(1, 14)], {"clients_per_round": 10, "strategy.preset": "overselect"})
    assert (run.rounds[0]["selected"], run.rounds[0]["aggregated"]) == (13, 10)
    assert {task["client"] for task in run.tasks() if task["outcome"] == "late"} == {10, 11, 12}
    assert run.rounds[0]["clock_s"] == pytest.approx(1.7 + 10 * 2)


def test_grace_counts_from_the_majoritys_reply(timed):
    run = timed([10, 20, 500], {"strategy.schedule.grace": 2})
    assert (run.rounds[0]["clock_s"], run.rounds[0]["late"]) == (pytest.approx(2 * 5.7), 1)


def test_a_dropout_is_noticed_late(timed):
    at_once, late = (timed([10], {"rounds": 1}, dropout=1, detect_s=s).summary for s in (0, 30))
    assert 0 < at_once["clock_s"] < 3.7
    assert late["clock_s"] == pytest.approx(at_once["clock_s"] + 30)
    assert late["idle_share"] == pytest.approx(30 / late["clock_s"])


def test_a_slowdown_lasts_for_its_rounds(timed):
    run = timed([10, 10], {"rounds": 4}, slowdowns=[{"round": 2, "until": 3, "factor": 5, "clients": [1]}])
    assert np.diff([0, *(line["clock_s"] for line in run.rounds)]) == pytest.approx([3.7, 11.7, 11.7, 3.7])


def test_a_batch_is_halved_until_it_fits(timed):
    # The model and two copies take 180 bytes, and a sample 32, so 7 fit.
    (task,) = timed([40], {"rounds": 1, "train.batch_size": 20}, memory_mb=420e-6).tasks()
    assert (task["batch_size"], task["steps"], task["epochs"]) == (5, 8, 1)


def test_devices_too_small_for_the_model(timed, caplog):
    with pytest.raises(fedplat.InputError, match="memory_mb"):
        timed([10], memory_mb=1e-4)
    run = timed([10] * 8, devices=[{"name": "tiny", "memory_mb": 1e-4}, {"name": "roomy"}])
    assert {task["device"] for task in run.tasks()} == {"roomy"}
    assert "tiny" in caplog.text


def test_step_cost_scales_with_flops():
    cost = Device(step_ms=2, sample_ms=1, gflops=0.5).step_cost(COST)
    assert (cost.fixed_s, cost.sample_s) == pytest.approx((0.002 + 2000 / 5e8, 0.001 + 1e6 / 5e8))


def test_the_lognormal_fleet_is_as_defined():
    fleet, clients = population("lognormal", 20_000), list(range(20_000))
    devices = fleet.conditions(clients, 1)
    slowness = np.array([device.cost.fixed_s for device in devices]) / 0.03
    assert [device.cost.sample_s for device in devices] == pytest.approx(0.003 * slowness)
    assert (np.log(slowness).mean(), np.log(slowness).std()) == pytest.approx((0, 0.9), abs=0.02)
    link = np.log([8 / device.up_byte_s / 32e6 for device in devices])
    assert (link.mean(), link.std()) == pytest.approx((0, 0.5), abs=0.02)
    assert all(d.up_byte_s == d.down_byte_s and d.latency_s == 0 and d.drops_at is None for d in devices)
    assert fleet.conditions(clients, 2) == devices


def test_jitter_and_dropout_are_drawn_for_each_task():
    fleet = population("uniform", 1, jitter=0.3, dropout=0.2)
    tasks = [fleet.conditions([0], round)[0] for round in range(1, 1500)]
    assert np.log([task.cost.fixed_s for task in tasks]).std() == pytest.approx(0.3, abs=0.02)
    assert np.mean([task.drops_at is not None for task in tasks]) == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("clients", [8, 1000])
def test_classes_keep_to_their_shares(clients):
    names = population("phones", clients).device_names(list(range(clients)))
    counts = [names.count(f"phone-{name}") for name in ("fast", "middle", "slow")]
    assert counts == pytest.approx([clients / 4, clients / 2, clients / 4], abs=1 + clients / 500)


@pytest.mark.parametrize("name", presets.DEVICES.names())
def test_each_profile_is_valid_and_says_where_it_comes_from(name):
    assert "estimate" in Device(**presets.DEVICES.open(name).table).source.lower()


def test_the_clock_and_the_cohorts_do_not_depend_on_the_engine(simulate):
    settings = {"rounds": 8, "fleet.preset": "mixed", "strategy.preset": "amble", "data.partition": "dirichlet"}
    batched, sequential = (
        simulate(settings | {"engine": engine}) for engine in ({"threads": 2}, {"kind": "sequential"})
    )
    trained = {"loss": 0, "norm": 0}
    assert [t | trained for t in batched.tasks()] == [t | trained for t in sequential.tasks()]
    torch.testing.assert_close(batched.state_dict(), sequential.state_dict())


def test_overselect_says_when_there_are_no_extra_clients(timed, caplog):
    assert timed([10, 10], {"strategy.preset": "overselect"}).summary["late"] == 0
    assert "would select 3 clients, but only 2" in caplog.text
