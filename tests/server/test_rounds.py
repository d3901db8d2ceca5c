import json

import pytest
import torch
from torch import nn

import fedplat
from fedplat.core.run_format import RoundRecord, Status
from fedplat.server.stopping import Evaluation, Watch
from fedplat.strategies.aggregators import Mean
from tests import zoo
from tests.helpers import assert_same_run, clients_of, trained_by_hand


class Weightless(Mean):
    def weight(self, work):
        return 0


@pytest.mark.parametrize(
    "settings",
    [
        {"fleet.dropout": 1},
        {"fleet.dropout": 1, "strategy.preset": "amble"},
        {"strategy.schedule": {"kind": "deadline", "deadline_s": 1e-6}},
        {"strategy.aggregator": Weightless()},
    ],
)
def test_with_nothing_to_aggregate_the_model_stays(simulate, settings):
    module, clients = zoo.around(nn.BatchNorm1d(5)), clients_of([8, 8], **zoo.VECTOR)
    run = simulate(settings | {"train.weight_decay": 0.1}, model=module, data=clients, test_data=clients[0])
    torch.testing.assert_close(run.state_dict(), dict(module.state_dict()), rtol=0, atol=0)
    assert [(line["selected"], line["aggregated"]) for line in run.rounds] == [(2, 0)] * 3
    assert 0 < run.rounds[0]["clock_s"] < run.rounds[2]["clock_s"]


def test_a_run_learns_on_after_an_empty_round(simulate):
    run = simulate({"rounds": 30, "clients_per_round": 1, "fleet.dropout": 0.5, "strategy.optimizer.momentum": 0.5})
    for before, line in zip(run.rounds, run.rounds[1:], strict=False):
        assert (line["loss"] == before["loss"]) == (line["aggregated"] == 0)
    assert 5 < run.summary["dropped"] < 25


@pytest.mark.parametrize("engine", ["batched", "sequential"])
def test_a_non_finite_update_is_refused_and_counted(simulate, engine):
    module, clients = zoo.around(nn.BatchNorm1d(5)), clients_of([8, 8], **zoo.VECTOR)
    clients[0][0][3, 1] = float("nan")
    run = simulate({"rounds": 1, "engine.kind": engine}, model=module, data=clients)
    torch.testing.assert_close(run.state_dict(), trained_by_hand(module, *clients[1], lr=0.1))
    assert (run.summary["refused"], run.summary["aggregated"]) == (1, 1)
    assert {task["client"]: task["outcome"] for task in run.tasks()} == {0: "refused", 1: "aggregated"}


@pytest.mark.parametrize("engine", ["batched", "sequential"])
@pytest.mark.parametrize(
    "settings",
    [
        {"train.lr": 1e9},
        {"train.lr": 1e30},
        {"train.lr": 1e300},
        {"train.weight_decay": 1e300},
        {"strategy.optimizer.lr": 1e300},
    ],
)
def test_a_diverged_run_stops_and_says_so(simulate, tmp_path, engine, settings):
    with pytest.raises(fedplat.DivergedError, match=r"diverged.*train\.lr"):
        simulate(settings | {"rounds": 50, "model.kind": "mlp", "engine.kind": engine}, out=tmp_path / "out")
    run = fedplat.load_run(tmp_path / "out")
    assert (run.summary["status"], run.summary["rounds"] <= 3) == ("diverged", True)
    assert all(value.isfinite().all() for value in run.state_dict().values())
    for line in (run.path / "rounds.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)


def test_accuracy_and_loss_are_over_samples(simulate, monkeypatch):
    monkeypatch.setattr("fedplat.models.cost._SCORING_BYTES", 1)
    module = nn.Linear(2, 2, bias=False)
    module.weight.data = torch.eye(2)
    # Batches of 17 and 16 samples. The first is all right and the second all wrong.
    inputs, labels = torch.tensor([[1.0, 0.0]] * 33), torch.tensor([0] * 17 + [1] * 16)
    run = simulate({"fleet.dropout": 1}, model=module, data=[(inputs, labels)], test_data=(inputs, labels))
    assert run.summary["accuracy"] == 17 / 33
    assert run.summary["loss"] == pytest.approx(nn.functional.cross_entropy(inputs, labels).item())


def test_the_training_loss_is_over_samples(simulate):
    module, clients = nn.Linear(4, 3), clients_of([1, 25])
    run = simulate({"train.lr": 1e-9}, model=module, data=clients)
    inputs, labels = (torch.cat(columns) for columns in zip(*clients, strict=True))
    assert run.rounds[0]["train_loss"] == pytest.approx(nn.functional.cross_entropy(module(inputs), labels).item())


def test_a_seed_repeats_a_run_and_another_does_not(simulate):
    def noisy(classes):
        return nn.Sequential(nn.Flatten(), nn.Dropout(0.2), nn.Linear(64, classes))

    settings = {"fleet.preset": "phones", "strategy.preset": "amble", "data.partition": "dirichlet"}
    first = simulate(settings, model=noisy)
    torch.manual_seed(99)
    assert_same_run(simulate(settings, model=noisy), first)
    other = simulate(settings | {"seed": 1}, model=noisy)
    assert [t["client"] for t in other.tasks()] != [t["client"] for t in first.tasks()]
    assert other.setup["label_counts"] != first.setup["label_counts"]


@pytest.mark.parametrize(("every", "evaluated"), [(0, [5]), (1, [1, 2, 3, 4, 5]), (2, [2, 4, 5])])
def test_which_rounds_are_evaluated(simulate, every, evaluated):
    run = simulate({"rounds": 5, "evaluate.every": every})
    assert [line["round"] for line in run.rounds if line["accuracy"] is not None] == evaluated


def test_the_target(simulate):
    settings = {"rounds": 12, "evaluate.target_accuracy": 0.6}
    full, stopped = simulate(settings), simulate(settings | {"evaluate.stop_at_target": True})
    first = next(line for line in full.rounds if line["accuracy"] >= 0.6)
    assert 1 < first["round"] == stopped.summary["rounds"] < 12
    assert (full.summary["status"], stopped.summary["status"]) == ("finished", "target")
    for run in (full, stopped):
        reached = [run.summary[key] for key in ("rounds_to_target", "time_to_target_s", "up_bytes_to_target")]
        assert reached == [first["round"], first["clock_s"], first["up_bytes"]]
    assert simulate({"evaluate.target_accuracy": 1}).summary["time_to_target_s"] is None


def test_a_plateau(simulate):
    watch, stops = Watch(Evaluation(plateau_rounds=2, plateau_delta=0.05)), []
    blank = dict.fromkeys(RoundRecord.__slots__, 0)
    for round, accuracy in enumerate([0.5, 0.52, 0.6, 0.64, 0.3], 1):
        watch.add(RoundRecord(**blank | {"round": round, "accuracy": accuracy}))
        stops.append(watch.stop)
    assert stops == [None] * 4 + [Status.PLATEAU]
    summary = simulate({"rounds": 50, "train.lr": 1e-9, "evaluate.plateau_rounds": 4}).summary
    assert (summary["status"], summary["rounds"]) == ("plateau", 5)


@pytest.mark.parametrize("preset", ["fedavg", "amble-steps"])
def test_the_decayed_rate_reaches_clients(simulate, preset):
    run = simulate({"train": {"lr": 0.4, "lr_decay": 0.5}, "strategy.preset": preset})
    assert {(task["round"], task["lr"]) for task in run.tasks()} == {(1, 0.4), (2, 0.2), (3, 0.1)}


def test_a_callback_sees_each_round_once_it_is_on_disk_and_can_stop(simulate, tmp_path):
    seen = []

    def on_round(info):
        seen.append((info.round, len((tmp_path / "out" / "rounds.jsonl").read_text().splitlines()), info.state_dict()))
        if info.round == 2:
            info.stop()

    run = simulate({"rounds": 9, "evaluate.every": 0}, on_round=on_round, out=tmp_path / "out")
    assert [entry[:2] for entry in seen] == [(1, 1), (2, 2)]
    torch.testing.assert_close(seen[0][2], simulate({"rounds": 1}).state_dict(), rtol=0, atol=0)
    assert run.summary["status"] == "stopped"
    assert run.summary["accuracy"] == run.rounds[1]["accuracy"] == simulate({"rounds": 2}).summary["accuracy"]
