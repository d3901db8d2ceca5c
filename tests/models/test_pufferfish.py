import copy

import pytest
import torch
from torch import nn

import fedplat
from fedplat.core.weights import assign
from fedplat.models.transforms import low_rank
from tests import zoo
from tests.helpers import assert_same_run, clients_of

NOTHING_TO_SHRINK = ("crossing", "lstm", "gru", "rnn", "upsampling", "counting", "hooked", "by-hand", "numpy-sizes")
PUFFER = {"rounds": 8, "strategy": "pufferfish", "model": {"kind": "mlp", "hidden": [32, 32]}}


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(7, 5), (2, 3, 7)),
        (nn.Conv1d(2, 4, 3, bias=False, padding="same"), (2, 2, 9)),
        (nn.Conv2d(3, 6, (3, 2), stride=2, padding=1, dilation=2, padding_mode="reflect"), (2, 3, 9, 8)),
    ],
)
def test_full_rank_gives_the_same_outputs_and_less_loses_the_dropped_singular_values(layer, shape):
    module, inputs = nn.Sequential(layer), torch.randn(shape)
    values = torch.linalg.svdvals(layer.weight.flatten(1))

    def at(rank):
        low_rank.factorise(split := copy.deepcopy(module), {"0": rank})
        assign(split, low_rank.split_weights(module.state_dict(), {"0": rank}))
        return split

    torch.testing.assert_close(at(len(values))(inputs), module(inputs))
    error = low_rank.whole_state(at(2))["0.weight"] - layer.weight
    torch.testing.assert_close(error.square().sum(), values[2:].square().sum())


def test_the_switch_comes_after_a_quarter_and_the_model_loads_into_the_users_module(simulate):
    module = nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 16), nn.ReLU(), nn.Linear(16, 3)
    )
    clients = clients_of([20, 30], shape=(1, 6, 6))
    run = simulate({"rounds": 8, "strategy": "pufferfish"}, model=module, data=clients, test_data=clients[0])
    assert run.setup["factorised"] == {"ranks": {"0": 2, "4": 4}, "parameters": 2 * 17 + 8 + 16 + 4 * 144 + 16 + 51}
    lengths = {task["round"]: task["up_bytes"] for task in run.tasks()}
    assert lengths[1] == lengths[2] > 3 * lengths[3] == 3 * lengths[8]
    assert run.summary["engine"] == "batched"
    module.load_state_dict(run.state_dict())
    loss = nn.functional.cross_entropy(module.eval()(clients[0][0]), clients[0][1])
    assert loss.item() == pytest.approx(run.summary["loss"], rel=1e-5)
    assert torch.linalg.matrix_rank(module[4].weight, rtol=1e-5) == 4


@pytest.mark.parametrize("stop", [1, 2, 3])
def test_a_resume_on_either_side_of_the_switch_with_every_kind_of_state(simulate, stop):
    strategy = {"codec": "exdyna", "downlink": "topk", "planner": "amble", "optimizer.momentum": 0.5}
    settings = PUFFER | {"fleet": "phones"} | {f"strategy.{key}": value for key, value in strategy.items()}
    short = simulate(settings, on_round=lambda info: info.round == stop and info.stop())
    assert_same_run(fedplat.simulate(out=short.path, resume=True), simulate(settings))


def test_a_longer_run_keeps_its_warm_up(simulate):
    run = fedplat.simulate(overrides={"rounds": 16}, out=simulate(PUFFER).path, resume=True)
    assert_same_run(run, simulate(PUFFER | {"rounds": 16, "strategy.transform.warmup": 2}))
    other = fedplat.simulate(run.path / "experiment.toml", overrides={"strategy": "fedavg", "rounds": 1}, out="other")
    assert other.setup["factorised"] is None


def test_layers_that_must_stay_whole(simulate):
    assert list(simulate(PUFFER | {"strategy.transform.keep_first": 1}).setup["factorised"]["ranks"]) == ["3"]
    with pytest.raises(fedplat.InputError, match="finds no layer that it can shrink"):
        simulate({"strategy": "pufferfish"})
    first, tied, frozen, masked = (nn.Linear(8, 8) for _ in range(4))
    masked.register_buffer("mask", torch.ones(8))
    tied.weight, frozen.weight.requires_grad = first.weight, False
    module = nn.Sequential(first, tied, frozen, nn.Linear(8, 8), masked, nn.Linear(8, 7), nn.Linear(7, 7))
    assert low_rank.choose_ranks(module, lambda own: own(torch.randn(2, 8)), 0.25, 0) == {"3": 2}


@pytest.mark.parametrize("name", [name for name in zoo.BATCHABLE if name not in NOTHING_TO_SHRINK])
def test_a_users_module_goes_through_the_switch(simulate, name):
    build, form = zoo.BATCHABLE[name]
    settings = {"rounds": 2, "strategy.transform": {"kind": "pufferfish", "warmup": 1}}
    run = simulate(settings, model=build(), data=clients_of([6, 9], **form))
    assert (run.summary["aggregated"], run.summary["engine"]) == (4, "batched")
    build().load_state_dict(run.state_dict())
