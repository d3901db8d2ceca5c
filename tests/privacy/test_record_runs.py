"""Whole runs with privacy for each record."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import fedplat
from fedplat.clients.state.ledger import NoisySteps, SimulatedLedger, SiteLedger
from fedplat.server.checkpoint import Checkpoint
from fedplat.strategies.accounting import composed_epsilon
from tests.helpers import weight_gap
from tests.threads import deploy

SITES = {"data": {"clients": 3}, "train": {"batch_size": 100, "lr": 1.0, "epochs": 1}}


def private(rounds=4, **privacy):
    return SITES | {"rounds": rounds, "privacy": {"unit": "record"} | privacy}


def test_it_learns_within_its_target_and_keeps_no_loss_or_key(simulate):
    run = simulate(private(10, target_epsilon=8))
    spent = [line["epsilon"] for line in run.rounds]
    assert spent == sorted(set(spent))
    assert 7.9 < spent[-1] <= 8
    assert run.summary["accuracy"] > 0.5
    assert {line["train_loss"] for line in run.rounds} == {task["loss"] for task in run.tasks()} == {None}
    assert SimulatedLedger.KEY not in Checkpoint.load(run.path / "checkpoint.safetensors", torch.device("cpu")).clients


def test_the_seed_does_not_give_the_noise(simulate):
    assert weight_gap(simulate(private(1, noise=2)), simulate(private(1, noise=2))) > 1e-3


def test_the_accounts_outlast_an_extension_and_sites_then_decline(simulate):
    whole = [line["epsilon"] for line in simulate(private(4, noise=2)).rounds]
    limit = (whole[2] + whole[3]) / 2
    simulate(private(2, noise=2, max_epsilon=limit), out="run")
    run = simulate(private(4, noise=2, max_epsilon=limit), out="run", resume=True)
    assert [line["epsilon"] for line in run.rounds] == [*whole[:3], whole[2]]
    assert [line["aggregated"] for line in run.rounds] == [3, 3, 3, 0]


def test_a_real_site_keeps_its_own_account_whatever_run_a_server_begins():
    settings = private(2, noise=2) | {"data": {"clients": 2}}
    first, second = deploy(settings), deploy(settings | {"seed": 0, "train.lr": 0.5})
    spent = [SiteLedger(Path(f"state-{number}")).spent(number) for number in range(2)]
    assert second.summary["epsilon"] == pytest.approx(max(composed_epsilon(own, 1e-5) for own in spent))
    assert second.summary["epsilon"] > 1.3 * first.summary["epsilon"]


def test_a_ledger_adds_up_and_a_damaged_one_is_not_taken_for_empty():
    for steps in (NoisySteps(0.1, 2, 5), NoisySteps(0.5, 2, 1), NoisySteps(0.1, 2, 7)):
        SiteLedger(Path("state")).charge(0, steps)
    assert sorted(SiteLedger(Path("state")).spent(0)) == [(0.1, 2, 12), (0.5, 2, 1)]
    Path("state/privacy.json").write_text(json.dumps({"spent": [[0.1, 2, -12]]}))
    with pytest.raises(fedplat.InputError, match="is damaged, so the privacy that is spent is unknown"):
        SiteLedger(Path("state")).spent(0)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"privacy.noise": None}, "record needs privacy.target_epsilon or privacy.noise"),
        ({"privacy.clip_quantile": 0.5}, "it adapts the bound on clients' updates"),
        ({"privacy.max_epsilon": 0.01}, "one round would cost a site of"),
        ({"strategy": "amble"}, "may change a site's batch and steps"),
        ({"strategy": "fedbuff"}, "tasks outlast their round"),
        ({"strategy": "oort"}, "goes by sites' losses"),
        ({"strategy": "ditto"}, "a site's own model would be trained and scored outside its accountant"),
        ({"evaluate.holdout": 0.2}, "sites' own scores have no noise"),
        ({"baseline": "pooled"}, "it has no sites to keep accounts"),
    ],
)
def test_what_would_void_the_guarantee_is_refused(simulate, overrides, words):
    with pytest.raises(fedplat.InputError, match=words):
        simulate(private(noise=2) | overrides)


def test_batch_norm_is_refused(simulate):
    with pytest.raises(fedplat.InputError, match="layer 1 is a BatchNorm"):
        simulate(private(noise=2), model=nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 10)))
