"""Which layers are local, what a run does with them, and the models that it leaves."""

import itertools
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fedplat
from fedplat import parts
from fedplat.clients.personal.layers import local_names
from fedplat.core.weights import Layout
from tests.clients.personal.test_recipes import CLIENTS, settings_of
from tests.helpers import assert_same_run, clients_of, fitting
from tests.personal_loop import assert_as_plain_loop, mlp, normed


def names_in(module, *patterns):
    return set(local_names(module, "train.local", patterns, lambda copy: copy(torch.ones(2, 4))))


def test_the_last_layer_and_the_norms_are_found_in_any_module():
    class ScaleNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(4))

        def forward(self, inputs):
            return inputs * self.gain

    assert names_in(normed(), "@last") == {"head.weight", "head.bias"}
    assert names_in(normed(), "@norm") == {name for name in normed().state_dict() if name.startswith("norm.")}
    assert names_in(nn.Linear(4, 3), "@last") == {"weight", "bias"}
    module = nn.Sequential(nn.Linear(4, 4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), ScaleNorm())
    assert names_in(module, "@last") == {name for name in module.state_dict() if name.startswith("1.")}
    assert names_in(module, "@norm") == {"2.gain"}


@given(st.sets(st.sampled_from(["head", "body", "norm", "*.bias", "norm.running_*", "@norm", "@last"])))
def test_each_tensor_is_local_or_travels_and_never_both(patterns):
    layout = Layout.of(module := normed(), sorted(names_in(module, *patterns)))
    assert sorted([*layout.shapes, *layout.buffer_names, *layout.local]) == sorted(module.state_dict())
    assert len(layout.read(module).vector) == layout.size


def test_a_tied_tensor_is_local_under_both_names(simulate):
    module = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))
    module[2].weight = module[0].weight
    own = simulate({"train.local": ["2"]}, model=module, data=CLIENTS).state_dict(client=1)
    assert own["0.weight"].equal(own["2.weight"])
    assert not own["0.weight"].equal(module[0].weight)


class Phased(parts.Objective):
    given: list

    def phases(self):
        return self.given


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.local": ["haed"]}, "train.local: the model has nothing named 'haed'"),
        ({"strategy": "fedbn"}, "strategy.local: @norm stands for the normalisation layers, and the model has none"),
        ({"train": {"local": ["1"], "only": ["3"]}, "model.kind": "mlp"}, "'1' names nothing that trains"),
        ({"strategy.objective": "fedrep"}, "fedrep trains local layers. Name some in train.local"),
        ({"strategy": "fedper", "strategy.codec": "topk"}, "every layer is local, so topk has nothing to compress"),
        ({"strategy": "fedper", "strategy.transform": "pufferfish"}, "pufferfish works on one model"),
        ({"strategy": "fedper", "privacy.noise": 1.0}, "strategy.local: it would void the privacy guarantee"),
        ({"strategy": "finetune", "privacy.noise": 1.0}, "under finetune each client has a model of its own"),
        ({"strategy": "fedper", "evaluate": {"holdout": 0.0, "target_accuracy": 0.5}}, "only clients can score"),
        ({"strategy.objective": Phased(given=[parts.Phase(), parts.Phase("local")])}, "phases should end in"),
        ({"strategy.objective": Phased(given=[parts.Phase("head"), parts.Phase()])}, "trains all, shared, local or"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(simulate, settings, message):
    with pytest.raises(fedplat.InputError, match=message):
        simulate(settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "ditto", "engine.feedback_mb": 0},
        {"strategy": "fedrep", "strategy.planner": "amble", "strategy.codec": "topk", "strategy.downlink": "topk"},
        {"strategy": "fedbn", "strategy.schedule": {"kind": "buffered", "size": 2}},
        {"strategy": "fedper", "strategy.clustering": {"kind": "edges", "rounds": 2}},
        {"strategy": "scaffold", "train.local": ["head"]},
        {"strategy": "fedper", "strategy.clustering": {"kind": "similar", "warmup": 0, "clusters": 2}},
    ],
)
def test_a_resumed_run_gives_every_client_the_same_model(simulate, settings):
    module, common = normed(), {"rounds": 4, "clients_per_round": 3, "fleet": {"preset": "lognormal", "dropout": 0.1}}
    common |= {"engine.kind": "sequential"}

    def run(overrides, **arguments):
        return simulate(common | settings | overrides, model=module, data=CLIENTS, **arguments)

    whole = run({})
    run({"rounds": 2}, out="resumed")
    assert_same_run(resumed := run({}, out="resumed", resume=True), whole)
    for client in range(len(CLIENTS)):
        torch.testing.assert_close(resumed.state_dict(client=client), whole.state_dict(client=client), rtol=0, atol=0)


def test_a_late_clients_layers_stay_as_they_were(simulate):
    settings = settings_of("fedper", fleet="lognormal", **{"strategy.schedule.extra": 1.0})
    for codec in ("dense", {"kind": "topk", "density": 1.0, "feedback": False}):
        run = simulate(settings | {"strategy.codec": codec}, model=(module := mlp()), data=CLIENTS)
        assert run.summary["late"]
        assert_as_plain_loop(run, "fedper", module, CLIENTS, ["4"])


def test_a_personal_model_that_diverges_ends_the_run(simulate):
    with pytest.raises(fedplat.RunError, match="diverged"):
        simulate({"strategy": "ditto", "strategy.objective.mu": 1e30})


def test_the_clock_charges_for_every_phase_and_the_bytes_leave_local_layers_out(simulate):
    def first_task(recipe, **more):
        settings = {"strategy": recipe, "rounds": 1, "evaluate.holdout": 0.2, "model.kind": "mlp", "model.hidden": [16]}
        return next(simulate(settings | more, dry_run=True).tasks())

    plain, fedper, fedrep = map(first_task, ("fedavg", "fedper", "fedrep"))
    assert first_task("ditto", **{"strategy.objective.work": 2.0})["compute_s"] == pytest.approx(3 * plain["compute_s"])
    # In matrix products, the head's phase is one forward pass and its gradient, and the body's lacks that gradient.
    body, head = 64 * 16, 16 * 10
    share = ((body + 2 * head) + (2 * body + 2 * head)) / (2 * body + 3 * head)
    assert fedrep["compute_s"] == pytest.approx(share * plain["compute_s"])
    assert fedper["compute_s"] == plain["compute_s"]
    assert [plain[key] - fedper[key] for key in ("up_bytes", "down_bytes")] == [4 * (head + 10)] * 2


def test_a_clients_own_model_is_the_one_that_was_scored_and_can_be_used(simulate):
    # Each client has one class, and only its own head can know which.
    clients = [(inputs, torch.full_like(labels, n)) for n, (inputs, labels) in enumerate(clients_of([30] * 3))]
    settings = {"strategy": "fedper", "rounds": 1, "clients_per_round": 1, "train": {"batch_size": 2, "lr": 0.2}}
    run = simulate(settings, model=mlp, data=clients, test_data=clients[0])
    assert run.summary["accuracy"] == run.summary["worst_tenth"] == 1
    for client, samples in enumerate(clients):
        assert fedplat.evaluate(run, samples, model=mlp, client=client)["accuracy"] == 1
    assert set(fedplat.predict(run, clients[0][0], model=mlp, client=2)["prediction"]) == {"2"}
    assert fedplat.export(run, model=mlp, client=1).name == "client-1.onnx"
    for arguments, message in [
        ({}, "with --client"),
        ({"client": 3}, "from 0 to 2"),
        ({"client": 0, "cluster": 0}, "not both"),
    ]:
        with pytest.raises(fedplat.InputError, match=message):
            fedplat.evaluate(run, clients[0], model=mlp, **arguments)


@pytest.mark.parametrize("recipe", ["ditto", "finetune", "fedper"])
def test_a_client_that_neither_trained_nor_was_scored_gets_the_common_model_until_it_is_fitted(
    simulate, caplog, recipe
):
    run = simulate({"strategy": recipe, "rounds": 1, "clients_per_round": 2, "evaluate.clients": 1} | fitting("fedper"))
    seen = {row["client"] for row in itertools.chain(run.tasks(), run.client_scores())}
    others, client = [run.state_dict(client=other) for other in seen], min(set(range(12)) - seen)
    common = run.state_dict() | {name: sum(own[name] for own in others) / len(seen) for name in run.setup["local"]}
    torch.testing.assert_close(run.state_dict(client=client), common)
    assert ("--set evaluate.clients=12" in caplog.text) == (recipe != "ditto")
    again = fedplat.simulate(out=run.path, resume=True, overrides={"evaluate.clients": 12})
    assert again.state_dict(client=client)["3.weight"].equal(common["3.weight"]) == (recipe == "ditto")


def test_a_suite_gives_the_share_of_clients_that_do_better_than_alone(monkeypatch):
    monkeypatch.setattr("fedplat.reports.style.saved", lambda draw, *kinds: dict.fromkeys(kinds, b"<svg/>"))
    base = {"rounds": 2, "data.clients": 6, "model": "linear", "train.batch_size": 60, "engine.kind": "sequential"}
    variants = ["finetune", {"name": "alone", "set": {"baseline": "local"}}]
    result = fedplat.bench({"base": base, "variants": variants}, out="suite", jobs=0)
    own, alone = (fedplat.load_run(Path("suite", folder)).client_scores() for folder in result.frame().folder)
    better = sum(one["accuracy"] > other["accuracy"] for one, other in zip(own, alone, strict=True))
    assert better
    assert [row["better_than_alone"] for row in result.rows] == [better / 6, None]
    assert "better than alone" in Path("suite/table.md").read_text()
