"""Narrow models in a run, against a plain loop."""

import copy
from typing import ClassVar

import pytest
import torch
from torch import nn

import fedplat
from fedplat import parts
from tests.helpers import assert_same_run, clients_of, trained_by_hand, whole_and_resumed

SIZES, HIDDEN = [10, 20, 30], 8
DATA = clients_of(SIZES)


def network(hidden=HIDDEN):
    return nn.Sequential(nn.Linear(4, hidden), nn.ReLU(), nn.Linear(hidden, 3))


def planner_of(widths):
    class Widths(parts.Planner):
        def plan(self, context, cohort):
            return [parts.Plan(batch_size=40, steps=2, lr=0.1, width=widths[client]) for client in cohort]

    return Widths()


def by_hand(model, widths, rounds, rolls, scaling):
    state = copy.deepcopy(model.state_dict())
    for round in range(rounds):
        sums, holders = ({name: torch.zeros_like(own) for name, own in state.items()} for _ in range(2))
        for (inputs, labels), width in zip(DATA, widths, strict=True):
            own = (torch.arange(int(width * HIDDEN)) + round * rolls) % HIDDEN
            places = {"0.weight": own, "0.bias": own, "2.weight": (slice(None), own), "2.bias": slice(None)}
            scales = dict.fromkeys(state, 1.0) | {"2.weight": width**-scaling}
            narrow, start = network(len(own)), {name: state[name][places[name]] * scales[name] for name in state}
            narrow.load_state_dict(start)
            for name, trained in trained_by_hand(narrow, inputs, labels, steps=2, lr=0.1).items():
                sums[name][places[name]] += len(labels) * (trained - start[name]) / scales[name]
                holders[name][places[name]] += len(labels)
        state = {name: own + sums[name] / holders[name].clamp(min=1) for name, own in state.items()}
    return state


@pytest.mark.parametrize("engine", ["batched", "sequential"])
@pytest.mark.parametrize(
    ("recipe", "widths", "scaling"),
    [("heterofl", [1, 0.5, 0.25], 1), ("fedrolex", [0.25, 1, 0.5], 0.5), ("fedrolex", [0.5, 0.25, 0.25], 0)],
)
def test_each_entry_is_the_mean_of_those_who_held_it(simulate, engine, recipe, widths, scaling):
    model, strategy = network(), {"preset": recipe, "planner": planner_of(widths), "transform.scaling": scaling}
    run = simulate({"strategy": strategy, "engine.kind": engine, "rounds": 7}, model=model, data=DATA)
    torch.testing.assert_close(run.state_dict(), by_hand(model, widths, 7, recipe == "fedrolex", scaling))


def test_with_room_for_the_whole_model_it_is_fedavg(simulate):
    model = network()
    plain, narrow = (simulate({"strategy": name}, model=model, data=DATA) for name in ("fedavg", "fedrolex"))
    torch.testing.assert_close(narrow.state_dict(), plain.state_dict(), rtol=0, atol=0)


SMALL = {
    "model": {"kind": "mlp", "hidden": [64]},
    "fleet": {
        "gflops": 0.01,
        "devices": [{"name": str(width), "memory_mb": mb} for width, mb in {1: 1, 0.5: 0.05, 0.25: 0.028}.items()],
    },
}


def test_bytes_flops_and_memory_are_the_narrow_models(simulate):
    run = simulate(SMALL | {"strategy": "heterofl", "clients_per_round": 12, "rounds": 1, "fleet.step_ms": 1e-6})
    assert run.setup["selectable_clients"] == 12
    for task in run.tasks():
        hidden = 64 * float(task["device"])
        size = 75 * hidden + 10
        assert (task["down_bytes"], task["up_bytes"]) == (4 * size + 4,) * 2
        # The first layer needs no gradient of its inputs.
        flops = task["samples"] * (4 * 64 + 6 * 10) * hidden + 2 * size * task["steps"]
        assert task["compute_s"] == pytest.approx(flops / 1e7, rel=1e-3)
    assert simulate(SMALL | {"rounds": 1}).setup["selectable_clients"] == 4


@pytest.mark.parametrize(
    "strategy",
    [
        {"preset": "fedrolex", "codec": {"kind": "topk", "density": 0.2}, "downlink": "rounded"},
        {"preset": "heterofl", "codec": {"kind": "deft", "density": 0.2}, "downlink": "topk"},
        {"preset": "fedrolex", "codec": "qsgd", "schedule": {"kind": "buffered", "size": 4}},
        {"preset": "fedplat"},
    ],
    ids=lambda own: "-".join(map(str, own.values()))[:30],
)
def test_it_trains_and_resumes_with_codecs_and_schedules(simulate, strategy):
    whole, _, resumed = whole_and_resumed(simulate, SMALL | {"strategy": strategy, "rounds": 6}, 3)
    assert {task["device"] for task in whole.tasks() if task["outcome"] == "aggregated"} == {"1", "0.5", "0.25"}
    assert (whole.summary["refused"], whole.rounds[-1]["loss"] < whole.rounds[0]["loss"]) == (0, True)
    assert_same_run(resumed, whole)


def test_a_residual_follows_its_channels_as_the_window_rolls(simulate):
    def run(rounds, codec):
        strategy = {"preset": "fedrolex", "planner": planner_of([0.5]), "codec": codec, "transform.scaling": 0}
        return simulate({"strategy": strategy, "rounds": rounds}, model=model, data=DATA[:1])

    class Later(parts.Codec):
        """Nothing in the first round, and then everything."""

        def encode(self, update, context):
            return (update * (context.place.round > 1)).tobytes()

        def decode(self, message, context):
            return torch.frombuffer(bytearray(message), dtype=torch.float32).numpy()

    model = network()
    first = model.state_dict()["0.bias"]
    withheld = run(1, "dense").state_dict()["0.bias"] - first
    kept, lost = (run(2, Later(feedback=feedback)).state_dict()["0.bias"] for feedback in (True, False))
    # Channel 0 has left the window.
    torch.testing.assert_close(kept - lost, withheld * (torch.arange(HIDDEN) > 0))
    assert withheld[1:4].any()


def test_running_statistics_are_the_widest_clients(simulate):
    model = nn.Sequential(nn.Linear(4, HIDDEN), nn.BatchNorm1d(HIDDEN), nn.Linear(HIDDEN, 3))
    strategy = {"preset": "heterofl", "planner": planner_of([0.5, 1, 0.25])}
    found = simulate({"strategy": strategy, "rounds": 1}, model=model, data=DATA).state_dict()
    torch.testing.assert_close(
        found["1.running_var"], trained_by_hand(model, *DATA[1], steps=2, lr=0.1)["1.running_var"]
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "linear"}, "the model cannot be narrowed"),
        ({"strategy.aggregator": "median"}, "median needs updates of the whole model"),
        ({"strategy.objective": "scaffold"}, "scaffold needs updates of the whole model"),
        ({"strategy.clustering": "balanced"}, "balanced needs updates of the whole model"),
        ({"train.local": ["@last"]}, "a local layer keeps"),
        ({"train.only": ["3"], "strategy.transform.window": "rolling"}, "1.weight is frozen"),
    ],
)
def test_what_cannot_be_narrowed_is_refused_or_by_fedplat_left_whole(simulate, settings, message):
    settings = {"model": {"kind": "mlp", "hidden": [8]}, "rounds": 1} | settings
    with pytest.raises(fedplat.InputError, match=message):
        simulate({"strategy": "heterofl"} | settings)
    assert simulate({"strategy": "fedplat"} | settings).setup["narrow"] == []


def test_a_full_batch_narrows_no_device_that_can_hold_the_model(simulate):
    run = simulate({"strategy": "heterofl", "model": SMALL["model"], "fleet.memory_mb": 1, "train.batch_size": 10**6})
    assert {task["width"] for task in run.tasks()} == {1}


def test_a_model_that_no_device_holds_needs_a_rolling_window(simulate):
    settings = {"model": SMALL["model"], "fleet.memory_mb": 0.05, "rounds": 1}
    with pytest.raises(fedplat.InputError, match="would stay as they began"):
        simulate(settings | {"strategy": "fedplat"})
    assert simulate(settings | {"strategy": "fedrolex"}).summary["aggregated"] == 10


def test_running_statistics_go_on_once_the_widest_clients_have_left(simulate):
    model = nn.Sequential(nn.Linear(4, HIDDEN), nn.BatchNorm1d(HIDDEN), nn.Linear(HIDDEN, 3))
    strategy, counts = {"preset": "heterofl", "planner": planner_of([0.5, 1, 0.5])}, []
    settings = {"strategy": strategy, "rounds": 12, "fleet.leaves": [{"round": 2, "clients": [1]}]}
    simulate(
        settings,
        model=model,
        data=DATA,
        on_round=lambda info: counts.append(info.state_dict()["1.num_batches_tracked"]),
    )
    assert counts == [2] * 10 + [4, 6]


def test_a_resume_gives_narrow_models_the_checkpoints_frozen_weights(simulate):
    def run(model, rounds, **arguments):
        model[0].requires_grad_(False)
        strategy = {"preset": "heterofl", "planner": planner_of([0.5, 1, 0.25])}
        return simulate({"strategy": strategy, "rounds": rounds}, model=model, data=DATA, **arguments)

    whole = run(model := network(), 2)
    run(model, 1, out="resumed")
    # A script that is started again builds its module with other random weights.
    resumed = run(network(), 2, out="resumed", resume=True)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_the_clock_charges_a_narrow_model_for_an_algorithms_own_steps(simulate):
    class TwoPasses(parts.Algorithm):
        needs_whole_model: ClassVar[bool] = False

        def train(self, task):
            for inputs, labels in task.batches():
                (loss := sum(task.loss(task.forward(inputs), labels) for _ in range(2))).backward()
                yield loss

    strategy = {"preset": "heterofl", "objective": TwoPasses(), "transform.widths": [0.5]}
    setup = simulate({"strategy": strategy, "rounds": 1}, model=network(), data=DATA).setup
    assert setup["narrow"][0]["sample_flops"] == setup["sample_flops"] / 2


def test_a_window_rolls_over_a_layer_that_has_two_names(simulate):
    twice = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.BatchNorm1d(HIDDEN))
    model = nn.Sequential(nn.Linear(4, HIDDEN), twice, twice, nn.Linear(HIDDEN, 3))
    strategy = {"preset": "fedrolex", "planner": planner_of([0.25]), "transform.widths": [0.25]}
    found = simulate({"strategy": strategy, "rounds": 2}, model=model, data=DATA[:1]).state_dict()
    has_moved = (found["2.0.weight"] != twice[0].weight).any(1)
    assert has_moved.tolist() == [True] * 3 + [False] * 5
