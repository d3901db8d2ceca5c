"""Asynchronous schedules, against a case worked by hand."""

import copy

import pytest
import torch
from torch import nn

import fedplat
from tests.helpers import assert_same_run, clients_of, trained_by_hand
from tests.threads import deploy

# A task is one step, and takes 1 s for client 0 and 2.5 s for client 1.
SIZES = [10, 25]
TWO = {"train.batch_size": 100, "fleet": {"step_ms": 1e-6, "sample_ms": 100, "down_mbps": 1e9, "up_mbps": 1e9}}


def delta(module, client):
    trained = trained_by_hand(module, *clients_of(SIZES)[client], lr=0.1)
    return {name: trained[name] - value for name, value in module.state_dict().items()}


def moved(module, rule):
    after = copy.deepcopy(module)
    after.load_state_dict({name: rule(name, value) for name, value in module.state_dict().items()})
    return after


@pytest.mark.parametrize("codec", ["dense", {"kind": "randk", "density": 1.0}])
@pytest.mark.parametrize("schedule", [{"kind": "buffered", "size": 1}, {"kind": "mixing", "mixing": 0.5}])
def test_worked_by_hand(simulate, schedule, codec):
    versions = [nn.Linear(4, 3)]
    settings = TWO | {"rounds": 4, "strategy.schedule": schedule, "strategy.codec": codec}
    run = simulate(settings, model=versions[0], data=clients_of(SIZES))
    assert [line["clock_s"] for line in run.rounds] == pytest.approx([1, 2, 2.5, 3])
    assert [(task["client"], task["staleness"]) for task in run.tasks()] == [(0, 0), (0, 0), (1, 2), (0, 1)]
    assert [task["busy_s"] for task in run.tasks()] == pytest.approx([1, 1, 2.5, 1])
    assert [line["down_bytes"] // 63 for line in run.rounds] == [2, 3, 4, 5]
    assert run.summary["idle_share"] == 0
    for client, start in ((0, 0), (0, 1), (1, 0), (0, 2)):
        change, old = delta(versions[start], client), versions[start].state_dict()
        share = (len(versions) - start) ** -0.5

        def rule(name, now, change=change, old=old, share=share):
            if schedule["kind"] == "buffered":
                return now + share * change[name]
            return (1 - share / 2) * now + share / 2 * (old[name] + change[name])

        versions.append(moved(versions[-1], rule))
    torch.testing.assert_close(run.state_dict(), versions[-1].state_dict())


def test_a_buffer_is_the_plain_mean_and_closes_when_nobody_is_left(simulate):
    module = nn.Linear(4, 3)
    run = simulate(TWO | {"rounds": 1, "strategy": "fedbuff"}, model=module, data=clients_of(SIZES))
    expected = moved(module, lambda name, now: now + (delta(module, 0)[name] + delta(module, 1)[name]) / 2)
    torch.testing.assert_close(run.state_dict(), expected.state_dict())


def test_no_more_clients_are_at_work_than_a_round_wants(simulate):
    settings = {"rounds": 12, "data.clients": 40, "clients_per_round": 6, "fleet": "lognormal"}
    run = simulate(settings | {"strategy": {"preset": "fedbuff", "schedule.size": 4}})
    assert {line["aggregated"] for line in run.rounds} == {4}
    assert 0.85 * 6 < sum(task["busy_s"] for task in run.tasks()) / run.summary["clock_s"] <= 6
    assert len({task["client"] for task in run.tasks()}) > 25
    assert run.summary["engine"] == "batched"


def test_every_client_drops_out(simulate):
    run = simulate({"strategy": "fedbuff", "fleet.dropout": 1.0})
    assert [(line["dropped"], line["aggregated"]) for line in run.rounds] == [(12, 0)] * 3


def test_it_resumes_with_drafts_in_flight_and_on_disk(simulate):
    strategy = {"preset": "fedbuff", "schedule.size": 3, "codec": "sage", "downlink": "topk", "objective": "scaffold"}
    settings = {"rounds": 12, "clients_per_round": 6, "fleet": "phones", "strategy": strategy}
    run = simulate(settings | {"rounds": 3, "engine.feedback_mb": 0.02, "output.checkpoint_every": 1})
    for rounds in (7, 12):
        run = fedplat.simulate(overrides={"rounds": rounds}, out=run.path, resume=True)
    assert_same_run(run, simulate(settings))


@pytest.mark.parametrize("codec", ["dense", "topk"])
def test_a_server_resumes_with_its_tasks_in_flight(codec):
    settings = {"data.clients": 3, "strategy": "fedasync", "strategy.codec": codec, "strategy.downlink": "changes"}
    settings |= {"train.epochs": 0.1}
    deploy(settings | {"rounds": 4}, emulate="reference", out="out")
    run = deploy(settings | {"rounds": 10}, emulate="reference", out="out", resume=True)
    later = [task for task in run.tasks() if task["round"] > 4]
    assert {task["outcome"] for task in later} == {"aggregated"}
    assert any(task["round"] - task["staleness"] <= 4 for task in later), "a task from before the resume"
    assert run.rounds[-1]["loss"] < run.rounds[0]["loss"]


def test_a_fast_client_with_bad_data_does_not_end_the_run(simulate):
    clients = clients_of([2, 600, 600])
    clients[0][0].fill_(torch.nan)
    summary = simulate({"rounds": 20, "strategy": "fedasync"}, model=nn.Linear(4, 3), data=clients).summary
    assert summary["aggregated"] >= 10 > summary["refused"] - 1 > 0


def test_with_no_client_to_spare_a_buffer_is_a_barrier_and_as_idle(simulate):
    settings = {"data.clients": 6, "fleet": "lognormal"}
    buffered, barrier = (simulate(settings | {"strategy": name}).summary for name in ("fedbuff", "fedavg"))
    assert [buffered[key] for key in ("clock_s", "idle_share")] == pytest.approx(
        [barrier["clock_s"], barrier["idle_share"]]
    )
