"""AdamW, clipping, the cosine and an algorithm's own steps, each against a plain PyTorch loop."""

import copy
import pickle
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import fedplat
from fedplat import parts
from tests.helpers import assert_same_run, clients_of, weight_gap, whole_and_resumed
from tests.threads import SMALL, deploy

MOON = Path(__file__).parents[3] / "examples" / "moon" / "moon.py"
CLIENTS = clients_of([6, 9, 14])
#: Each step is on all of a client's samples, so that their order does not matter.
WHOLE = {"rounds": 3, "clients_per_round": 3, "train": {"batch_size": 14, "epochs": 3}}


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 3))


def plain_loop(module, train_client):
    """FedAvg over three rounds. `train_client(own, round, client)` trains a copy of the global model."""
    module = copy.deepcopy(module)
    for round in range(3):
        trained = []
        for client in range(3):
            train_client(own := copy.deepcopy(module), round, client)
            trained.append(own.state_dict())
        shares = [len(labels) / 29 for _, labels in CLIENTS]
        module.load_state_dict({n: sum(s * t[n] for s, t in zip(shares, trained, strict=True)) for n in trained[0]})
    return dict(module.state_dict())


@pytest.mark.parametrize("engine", ["batched", "sequential"])
@pytest.mark.parametrize("mu", [0.0, 2.0])
@pytest.mark.parametrize(
    "train",
    [
        {"optimizer": "adamw", "weight_decay": 0.5, "lr": 0.02},
        {"optimizer": "adamw", "weight_decay": 0.5, "lr": 0.02, "clip_norm": 0.05, "eps": 0.01},
        {"clip_norm": 0.3, "lr": 0.5},
        {"clip_norm": 0.9, "lr": 0.2, "momentum": 0.8, "weight_decay": 0.1, "cosine_rounds": "all"},
        {"lr": 0.3, "cosine_rounds": 2, "cosine_floor": 0.25},
    ],
)
def test_it_is_torchs_optimiser_clipping_and_schedule(simulate, train, mu, engine):
    def train_client(own, round, client):
        first, (inputs, labels) = copy.deepcopy(own), CLIENTS[client]
        options = {key: value for key, value in train.items() if key in ("lr", "momentum", "weight_decay", "eps")}
        optimizer = (torch.optim.AdamW if "optimizer" in train else torch.optim.SGD)(own.parameters(), **options)
        if "cosine_rounds" in train:
            length, floor = {"all": 3, 2: 2}[train["cosine_rounds"]], train["lr"] * train.get("cosine_floor", 0)
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length, floor)
            for _ in range(round):
                optimizer.step()
                schedule.step()
        for _ in range(3):
            optimizer.zero_grad()
            moved = sum(
                (p - q.detach()).square().sum() for p, q in zip(own.parameters(), first.parameters(), strict=True)
            )
            (functional.cross_entropy(own(inputs), labels) + mu / 2 * moved).backward()
            nn.utils.clip_grad_norm_(own.parameters(), train.get("clip_norm", torch.inf))
            optimizer.step()

    settings = {f"train.{key}": value for key, value in train.items()} | {"engine.kind": engine}
    settings |= {"strategy.objective": {"kind": "proximal", "mu": mu}}
    run = simulate(WHOLE | settings, model=(module := network()), data=CLIENTS)
    torch.testing.assert_close(run.state_dict(), plain_loop(module, train_client), rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("model", ["mlp", "lenet"])
def test_clipping_is_the_same_on_both_engines_with_unequal_work_and_an_offset(simulate, model):
    clients = clients_of([7, 12, 30], (1, 16, 16))
    settings = {"rounds": 2, "model": model, "strategy": "scaffold", "train": {"batch_size": 5, "clip_norm": 0.2}}
    batched, sequential, unclipped = (
        simulate(settings | more, data=clients)
        for more in ({"engine.kind": "batched"}, {"engine.kind": "sequential"}, {"train.clip_norm": "none"})
    )
    assert weight_gap(batched, sequential) < 1e-5 < 1e-3 < weight_gap(batched, unclipped)


def test_a_cosine_keeps_its_length_on_a_resume_and_never_trains_at_a_rate_of_zero(simulate):
    whole, _, resumed = whole_and_resumed(simulate, {"rounds": 4, "train.cosine_rounds": "all"}, 2)
    assert_same_run(resumed, whole)
    with pytest.raises(fedplat.InputError, match="the rate is 0 after round 4"):
        fedplat.simulate(out=whole.path, resume=True, overrides={"rounds": 6})


def test_moon_follows_a_plain_loop_and_the_clock_charges_its_three_passes(simulate):
    last = {}

    def train_client(own, round, client):
        shared, (inputs, labels) = copy.deepcopy(own), CLIENTS[client]
        targets = [other[:-1](inputs).detach() for other in (shared, last.get(client, shared))]
        optimizer = torch.optim.SGD(own.parameters(), 0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            logits = torch.stack([functional.cosine_similarity(own[:-1](inputs), target) for target in targets], 1)
            contrast = functional.cross_entropy(logits / 0.5, torch.zeros(len(inputs), dtype=torch.long))
            (functional.cross_entropy(own(inputs), labels) + 5 * contrast).backward()
            optimizer.step()
        last[client] = own

    moon, module = runpy.run_path(MOON)["Moon"], network()
    run = simulate(WHOLE | {"strategy.objective": moon(mu=5.0)}, model=module, data=CLIENTS)
    torch.testing.assert_close(run.state_dict(), plain_loop(module, train_client), rtol=1e-3, atol=2e-5)
    plain = simulate({"rounds": 1}, model=module, data=CLIENTS)
    assert run.setup["sample_flops"] == plain.setup["sample_flops"] + 2 * (2 * 4 * 8)


class LastingAdagrad(parts.Algorithm):
    """Its sum of squared gradients lasts on the client. It has no `finish`."""

    def train(self, task):
        weight = next(task.module.parameters())
        for inputs, labels in task.batches():
            loss = task.loss(task.forward(inputs), labels)
            (gradient,) = torch.autograd.grad(loss, weight)
            squares = task.start.kept["squares"] = task.start.kept.get("squares", 0) + gradient.square()
            weight.detach().sub_(task.work.lr * gradient / (squares.sqrt() + 1e-3))
            yield loss.item()


OWN = {
    "moon": {"strategy.objective": f"{MOON}:Moon", "model": {"kind": "mlp", "hidden": [8]}, "strategy.codec": "topk"},
    "lasting": {"strategy.objective": LastingAdagrad()},
    "adamw": {"train": {"optimizer": "adamw", "lr": 0.01, "clip_norm": 0.5, "cosine_rounds": "all"}},
}


@pytest.mark.parametrize("name", OWN)
def test_deployed_and_resumed_runs_give_the_simulators_model(simulate, name):
    settings = {"rounds": 3, "data.clients": 2, "engine.kind": "sequential", "train.batch_size": 300} | OWN[name]
    whole, _, resumed = whole_and_resumed(
        lambda more, **rest: fedplat.simulate(SMALL, overrides=more, **rest), settings, 2
    )
    assert_same_run(resumed, whole)
    assert weight_gap(deploy(settings), whole) < 1e-6


def test_what_own_steps_keep_comes_back_in_the_next_task(simulate):
    seen = []

    class Counting(parts.Algorithm):
        def train(self, task):
            seen.append(int(task.start.kept.get("count", 0)))
            task.start.kept["count"] = torch.tensor(seen[-1] + 1)
            task.module.eval().requires_grad_(False)
            yield from (0.5 for _ in task.batches())

    run = simulate({"data.clients": 1, "strategy.objective": Counting()})
    assert (seen[-3:], run.rounds[-1]["train_loss"], run.summary["engine"]) == ([0, 1, 2], 0.5, "sequential")


@pytest.mark.parametrize(
    ("train", "settings", "message"),
    [
        (lambda self, task: None, {}, "should go through task.batches"),
        (lambda self, task: (inputs for inputs, _ in task.batches()), {}, "a loss is one number"),
        (lambda self, task: (1 / 0 for _ in task.batches()), {}, "its train raised ZeroDivisionError"),
        (LastingAdagrad.train, {"engine.kind": "batched"}, "takes its own steps"),
    ],
)
def test_a_mistake_in_own_steps_is_refused_before_the_run(simulate, train, settings, message):
    mine = type("Mine", (parts.Algorithm,), {"train": train, "__module__": __name__})()
    with pytest.raises(fedplat.InputError, match=message):
        simulate({"strategy.objective": mine} | settings)


@pytest.mark.parametrize("wrap", [lambda state: state, lambda state: {"epoch": 3, "model_state_dict": state}])
def test_a_pt_file_gives_the_first_weights(simulate, wrap):
    torch.save(wrap((saved := network()).state_dict()), "first.pt")
    run = simulate({"train.start_from": "first.pt"}, model=network(), data=CLIENTS)
    assert weight_gap(run, simulate(model=saved, data=CLIENTS)) == 0


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: torch.save(network(), "first.pt"), "such as a whole module"),
        (lambda: torch.save({"weight": Touches()}, "first.pt"), "could run code"),
        (lambda: Path("first.pt").write_bytes(pickle.dumps(Touches(), 2)), "could run code"),
        (lambda: Path("first.pt").write_bytes(b""), "is damaged"),
        (lambda: torch.save([1, 2], "first.pt"), "has no state dict"),
    ],
)
def test_a_pt_file_with_anything_else_is_refused_and_runs_no_code(simulate, write, message):
    write()
    with pytest.raises(fedplat.InputError, match=message):
        simulate({"train.start_from": "first.pt"}, model=network(), data=CLIENTS)
    assert not Path("ran").exists()
