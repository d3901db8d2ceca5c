"""Attacks, defences and differential privacy."""

import json
import shutil
import stat
from pathlib import Path

import dp_accounting
import numpy as np
import pytest
import torch
from torch import nn

import fedplat
from fedplat.core.updates import DenseDeltas, Updates
from fedplat.core.work import Work
from fedplat.server.checkpoint import Checkpoint
from fedplat.strategies.robust import Clipped, Median, MultiKrum, TrimmedMean
from tests.helpers import assert_same_run, clients_of, fitting, whole_and_resumed

ROWS = [[1.0, 0], [2, 0], [0, 3], [3, 4], [-600, 800]]


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        (Median(), [1, 3]),
        (TrimmedMean(trim=0.2), [1, 7 / 3]),
        (Clipped(norm=2.5), [(1 + 2 + 1.5 - 1.5) / 5, (2.5 + 2 + 2) / 5]),
        (Clipped(), [(1 + 2 + 1.8 - 1.8) / 5, (3 + 2.4 + 2.4) / 5]),
        (MultiKrum(hostile=0.2), [1.5, 1.75]),
        (MultiKrum(hostile=0.2, keep=1), [1, 0]),
    ],
)
def test_a_defence_worked_by_hand(part, expected):
    def chunk(*clients):
        work = [Work(1, client, 10**client, 1, 1, 0.1) for client in clients]
        return Updates(work, torch.zeros(len(work)), {}, DenseDeltas(torch.tensor([ROWS[c] for c in clients])))

    assert part.combine(None, [chunk(4, 0), chunk(1, 2, 3)]).tolist() == pytest.approx(expected)
    assert (part.combine(None, [chunk(0)]).tolist(), part.combine(None, [])) == ([1, 0], None)


def moved(settings, clients=None):
    module = nn.Linear(4, 3)
    nn.init.zeros_(module.weight), nn.init.zeros_(module.bias)
    run = fedplat.simulate(
        {"rounds": 1, "output.report": False} | settings, model=module, data=clients or clients_of([30])
    )
    return torch.cat([run.state_dict()[name].flatten() for name in ("weight", "bias")])


def test_what_attackers_send():
    def sent(kind, **more):
        return moved({"attack": {"kind": kind, "share": 1.0, **more}})

    honest, ((inputs, labels),) = moved({}), clients_of([30])
    torch.testing.assert_close([sent("sign-flip", scale=3.0), sent("scaled")], [-3 * honest, 10 * honest])
    torch.testing.assert_close((sent("noise") - honest).norm(), 10 * honest.norm())
    torch.testing.assert_close(
        [sent("label-flip"), sent("scaled", round=2)], [moved({}, [(inputs, 2 - labels)]), honest]
    )


def test_a_defence_holds_where_the_mean_falls(simulate):
    settings = {"rounds": 8, "train.lr": 0.5, "attack": {"kind": "sign-flip", "scale": 10.0}, "strategy.codec": "fp16"}
    defended, _, resumed = whole_and_resumed(simulate, settings | {"strategy.aggregator": "multi-krum"}, 4)
    assert (defended.summary["accuracy"] > 0.85, simulate(settings).summary["accuracy"] < 0.3) == (True, True)
    assert len(defended.setup["attackers"]) == 2
    assert_same_run(resumed, defended)


def test_a_backdoor_and_its_success(simulate):
    def success(share):
        settings = {"rounds": 10, "train.lr": 0.5, "attack": {"kind": "backdoor", "share": share, "target": 3}}
        return simulate(settings).summary["metrics"]["backdoor_success"]

    assert (success(0.0) < 0.1, success(0.5) > 0.7) == (True, True)


PRIVATE = {"privacy": {"noise": 1.2, "clip": 0.5}, "clients_per_round": 4, "rounds": 6}


def test_epsilon_is_the_accountants_and_the_run_resumes(simulate):
    whole, _, resumed = whole_and_resumed(simulate, PRIVATE, 3)
    assert_same_run(resumed, whole)
    accountant = dp_accounting.rdp.RdpAccountant()
    accountant.compose(dp_accounting.PoissonSampledDpEvent(4 / 12, dp_accounting.GaussianDpEvent(1.2)), 6)
    assert whole.summary["epsilon"] == pytest.approx(accountant.get_epsilon(1e-5))
    assert simulate(PRIVATE).state_dict()["1.bias"].ne(whole.state_dict()["1.bias"]).all()


def test_the_key_outlasts_a_change_of_the_models_shape(simulate):
    whole, _, resumed = whole_and_resumed(
        simulate, PRIVATE | {"strategy": "pufferfish", "rounds": 3} | fitting("pufferfish"), 1
    )
    assert_same_run(resumed, whole)


def test_the_key_is_only_in_an_unfinished_checkpoint_and_no_record_names_a_client(simulate):
    path = Path("unfinished.safetensors")

    def keep(info):
        shutil.copy("run/checkpoint.safetensors", path)

    run = simulate(PRIVATE | {"output.report": True}, out="run", on_round=keep)
    parts = Checkpoint.load(path, torch.device("cpu")).parts
    others = b"".join(file.read_bytes() for file in run.path.iterdir())
    for key in (parts[name]["key"] for name in ("selector", "privacy")):
        assert (len(key), key in others, key.hex().encode() in others) == (32, False, False)
    assert (list(run.tasks()), run.setup["label_counts"], run.setup["data_hash"]) == ([], {}, None)
    assert ({line["train_loss"] for line in run.rounds}, stat.S_IMODE(path.stat().st_mode)) == ({None}, 0o600)
    assert "the data" not in json.dumps(run.setup)


def test_cohorts_are_coins_and_every_round_has_its_noise():
    module, steps = nn.Linear(500, 4), []
    settings = {"rounds": 120, "clients_per_round": 2, "privacy": {"noise": 3.0, "clip": 0.1}, "train.lr": 1e-9}
    run = fedplat.simulate(
        settings | {"output.report": False, "engine.kind": "sequential", "privacy.keep_records": True},
        model=module,
        data=clients_of([1] * 20, (500,)),
        on_round=lambda info: steps.append(info.state_dict()["weight"]),
    )
    # The draws are secret, so these bounds are six deviations wide or more.
    sizes = np.array([line["aggregated"] for line in run.rounds])
    assert (1.25 < sizes.mean() < 2.75, sizes.min() < 2 < sizes.max()) == (True, True)
    assert torch.stack(steps).diff(dim=0).std((1, 2)).tolist() == pytest.approx([3 * 0.1 / 2] * 119, rel=0.12)


def test_one_client_moves_the_sum_by_at_most_the_clip():
    delta = moved({"privacy": {"noise": 1e-3, "clip": 0.01}, "train.lr": 100.0})
    assert float(delta.norm()) == pytest.approx(0.01, rel=0.02)


@pytest.mark.parametrize(
    "settings",
    [
        *(
            {"strategy": name}
            for name in ("oort", "amble", "overselect", "cluster-balanced", "fedbuff", "scaffold", "topk")
        ),
        {"strategy.aggregator": "median"},
        {"evaluate.holdout": 0.2},
        {"fleet.availability.hours": 8},
        {"data": {"kind": "table", "path": "t.csv"}},
    ],
)
def test_what_would_void_the_guarantee_is_refused(settings, simulate):
    with pytest.raises(fedplat.InputError, match="void the privacy guarantee"):
        simulate(PRIVATE | settings)


def test_buffers_and_a_passed_budget_are_refused(simulate):
    with pytest.raises(fedplat.InputError, match="averaged with no noise"):
        simulate(PRIVATE | {"model": {"kind": "resnet18", "norm": "batch", "width": 1}})
    with pytest.raises(fedplat.InputError, match="would spend an epsilon of"):
        simulate(PRIVATE | {"privacy.max_epsilon": 1.0})
