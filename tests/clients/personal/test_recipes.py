"""Each personal recipe against a plain loop, and the cases in which it must be FedAvg or training alone."""

from functools import partial

import pytest
import torch

from tests.helpers import clients_of, weight_gap
from tests.personal_loop import BATCH, LR, MU, assert_as_plain_loop, mlp, normed

CLIENTS = clients_of([10, 7, 12, 6, 8])
SETTINGS = {"rounds": 3, "clients_per_round": 2, "train": {"lr": LR, "batch_size": BATCH}, "evaluate.holdout": 0.0}
STRENGTHS = {"ditto": "mu", "fedprox": "mu", "feddyn": "alpha"}


@pytest.fixture(autouse=True)
def _no_fallback(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if "one by one" in record.message]


def settings_of(recipe, **more):
    strength = {f"strategy.objective.{STRENGTHS[recipe]}": MU} if recipe in STRENGTHS else {}
    return SETTINGS | {"strategy": recipe} | strength | more


@pytest.mark.parametrize("engine", ["batched", "sequential"])
@pytest.mark.parametrize(
    ("recipe", "build", "local"),
    [
        ("fedbn", normed, ["norm"]),
        ("fedper", normed, ["head"]),
        ("fedper", mlp, ["4"]),
        ("fedrep", normed, ["head"]),
        ("fedrep", mlp, ["4"]),
        ("ditto", normed, []),
        ("ditto", mlp, []),
        ("feddyn", normed, []),
        ("finetune", normed, []),
    ],
)
def test_a_recipe_is_its_plain_loop(simulate, engine, recipe, build, local):
    run = simulate(settings_of(recipe, engine={"kind": engine}), model=(module := build()), data=CLIENTS)
    assert run.summary["engine"] == engine
    trained = [client for cohort in assert_as_plain_loop(run, recipe, module, CLIENTS, local) for client in cohort]
    # Some client has trained twice, and some never.
    assert len(set(trained)) < min(len(trained), len(CLIENTS))


@pytest.mark.parametrize("engine", ["batched", "sequential"])
@pytest.mark.parametrize(
    ("recipe", "build", "local", "train", "options"),
    [
        ("fedprox", normed, ["norm", "head"], {"clip_norm": 0.5}, {"clip": 0.5}),
        ("feddyn", normed, ["head"], {"momentum": 0.5}, {"optimizer": partial(torch.optim.SGD, momentum=0.5)}),
        ("ditto", mlp, ["0"], {}, {}),
        ("fedrep", mlp, ["2"], {}, {}),
        (
            "fedrep",
            normed,
            ["norm"],
            {"optimizer": "adam", "eps": 0.1},
            {"optimizer": partial(torch.optim.Adam, eps=0.1)},
        ),
        ("finetune", mlp, ["4"], {}, {}),
    ],
)
def test_local_layers_go_with_any_algorithm_and_optimiser(simulate, engine, recipe, build, local, train, options):
    more = {"engine.kind": engine, "train.local": local} | {f"train.{key}": value for key, value in train.items()}
    run = simulate(settings_of(recipe, **more), model=(module := build()), data=CLIENTS)
    assert_as_plain_loop(run, recipe, module, CLIENTS, local, **options)


@pytest.mark.parametrize(
    "settings",
    [{"strategy": "fedper", "train.local": []}, {"strategy": "fedrep", "train.local": []}, {"strategy": "ditto"}],
)
def test_with_nothing_local_the_global_model_is_fedavgs(simulate, settings):
    run, fedavg = (simulate({"evaluate.holdout": 0.2} | own) for own in (settings, {}))
    assert weight_gap(run, fedavg) == 0
    assert [run.summary[key] for key in ("up_bytes", "down_bytes")] == [fedavg.summary["up_bytes"]] * 2


@pytest.mark.parametrize("build", [normed, mlp])
def test_with_everything_local_clients_train_alone(simulate, build):
    settings, module = {"clients_per_round": 5, "train.batch_size": 3}, build()
    run, alone = (
        simulate(settings | own, model=module, data=CLIENTS) for own in ({"train.local": ["*"]}, {"baseline": "local"})
    )
    for client in range(5):
        torch.testing.assert_close(run.state_dict(client=client), alone.state_dict(client=client), rtol=1e-3, atol=2e-5)
    assert run.summary["accuracy"] == alone.summary["accuracy"]
    assert {task["up_bytes"] for task in run.tasks()} == {3}
