"""Tasks, losses, metrics, Adam, saved weights and frozen layers."""

import copy
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import safetensors.torch
import torch
from sklearn import metrics as reference
from torch import nn

import fedplat
from fedplat.data.views import training_rows
from fedplat.models.metrics import Auc, SampleResults
from fedplat.models.registry import ResNet18
from tests.helpers import assert_same_run, clients_of, whole_and_resumed

QUIET = {"rounds": 2, "engine.device": "cpu", "output.report": False}


def net():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))


def weighted(outputs, labels):
    return nn.functional.cross_entropy(outputs, labels, torch.tensor([1.0, 5.0, 0.3]))


@pytest.mark.parametrize("engine", ["batched", "sequential"])
def test_adam_and_a_batchs_own_loss_are_torchs(engine):
    module, clients = nn.Sequential(nn.Linear(4, 30), nn.Tanh(), nn.Linear(30, 3)), clients_of([5, 9])
    train = {"optimizer": "adam", "lr": 0.01, "epochs": 3, "weight_decay": 0.1, "beta_1": 0.8}
    settings = QUIET | {"rounds": 1, "train": train, "task.loss": weighted, "engine.kind": engine}
    found, expected = fedplat.simulate(settings, model=module, data=clients).state_dict(), {}
    for inputs, labels in clients:
        own = copy.deepcopy(module)
        optimizer = torch.optim.Adam(own.parameters(), 0.01, (0.8, 0.999), weight_decay=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            weighted(own(inputs), labels).backward()
            optimizer.step()
        expected = {name: expected.get(name, 0) + len(labels) / 14 * value for name, value in own.state_dict().items()}
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("classes", [2, 4])
def test_f1_and_auc_are_scikit_learns_on_a_test_set_and_over_clients(classes):
    clients = clients_of([200] * 3, classes=classes)
    clients = [(inputs + labels[:, None] / 3, labels) for inputs, labels in clients]
    settings, module = QUIET | {"task.metrics": ["f1", "auc"]}, nn.Linear(4, classes)
    run = fedplat.simulate(settings, model=module, data=clients, test_data=clients[0])
    chances, labels = fedplat.predict(run, clients[0][0], model=module).iloc[:, 3:].to_numpy(), clients[0][1]
    assert run.summary["metrics"] == pytest.approx(
        {
            "f1": reference.f1_score(labels, chances.argmax(1), average="binary" if classes == 2 else "macro"),
            "auc": reference.roc_auc_score(labels, chances[:, 1] if classes == 2 else chances, multi_class="ovr"),
        }
    )
    held = fedplat.simulate(settings | {"evaluate.holdout": 0.5}, model=module, data=clients)

    rows = [np.setdiff1d(np.arange(200), training_rows(200, 0.5, 0, client)) for client in range(3)]
    pooled = [torch.cat([own[part][kept] for own, kept in zip(clients, rows, strict=True)]) for part in (0, 1)]
    assert held.summary["metrics"] == pytest.approx(fedplat.evaluate(held, pooled, model=module)["metrics"], abs=1e-3)


def test_regression_on_a_table_is_in_the_labels_own_units(simulate):

    x = np.linspace(0, 10, 120)
    (frame := pd.DataFrame({"x": x, "price": 5000 + 300 * x})).to_csv("t.csv", index=False)
    settings = {"data": {"kind": "table", "path": "t.csv", "label": "price", "clients": 4, "partition": "dirichlet"}}
    whole, _, resumed = whole_and_resumed(simulate, settings | {"task.kind": "regression", "rounds": 12}, 3)
    assert_same_run(resumed, whole)
    predictions = fedplat.predict(whole, frame[["x"]]).prediction
    assert predictions.to_numpy() == pytest.approx(frame.price.to_numpy(), rel=0.01)
    expected = reference.root_mean_squared_error(frame.price, predictions), reference.r2_score(frame.price, predictions)
    found = fedplat.evaluate(whole, "t.csv")["metrics"]
    assert (found["rmse"], found["r2"]) == pytest.approx(expected, rel=1e-2)


def test_the_lstm_learns_a_text_and_exports(simulate):
    Path("texts").mkdir()
    for name in "ab":
        Path(f"texts/{name}.txt").write_text("aab" * 101)
    settings = {"data": {"kind": "text", "path": "texts", "length": 8}, "model": {"kind": "lstm", "hidden": 16}}
    run = simulate(settings | {"rounds": 10, "train": {"optimizer": "adam", "lr": 0.03, "batch_size": 8}})
    # A model of pairs of letters gets two of three at most.
    assert run.summary["accuracy"] > 0.85
    Path("prompt.txt").write_text("aabaabaabaa")
    assert fedplat.predict(run, "prompt.txt").prediction.tolist() == ["b"]
    assert '"next-token"' in onnx.load(fedplat.export(run)).metadata_props[0].value


def test_next_token_is_batched_like_any_other():
    tokens = [torch.randint(9, (size, 6)) for size in (5, 8)]
    clients = [(own[:, :-1], torch.where(own[:, 1:] == 8, -100, own[:, 1:])) for own in tokens]
    module = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    runs = [fedplat.simulate(QUIET | {"engine.kind": k}, model=module, data=clients) for k in ("batched", "sequential")]
    torch.testing.assert_close(*(run.state_dict() for run in runs))


@pytest.mark.parametrize("norm", ["group", "batch"])
def test_resnet(norm, simulate):
    with torch.device("meta"):
        assert sum(p.numel() for p in ResNet18(norm=norm).build((3, 224, 224), 1000).parameters()) == 11_689_512
    run = simulate({"model": {"kind": "resnet18", "norm": norm, "width": 2}, "rounds": 1, "clients_per_round": 2})
    assert (run.summary["engine"], fedplat.export(run).name) == ("batched", "model.onnx")


def test_fine_tuning_sends_only_the_head():
    first, clients = net(), clients_of([20, 30])
    first[1].running_mean.fill_(0.3)
    safetensors.torch.save_file(first.state_dict() | {"3.weight": torch.zeros(7, 6)}, "w.safetensors")
    settings = QUIET | {"train": {"start_from": "w.safetensors", "only": ["3"]}}
    with pytest.raises(fedplat.InputError, match=r"'3.weight' of shape \(7, 6\).*train\.fresh"):
        fedplat.simulate(settings, model=net, data=clients)
    run = fedplat.simulate(settings | {"train.fresh": ["3"]}, model=net, data=clients)
    same = {name for name, value in run.state_dict().items() if value.equal(first.state_dict()[name])}
    assert same == first.state_dict().keys() - {"3.weight", "3.bias"}
    assert (run.summary["engine"], 4 * 21 <= next(run.tasks())["up_bytes"] < 4 * 21 + 8) == ("batched", True)


def test_a_model_that_onnx_would_change_is_not_exported():
    class Branching(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs) + float(inputs.sum())

    run = fedplat.simulate(QUIET, model=Branching(4, 3), data=clients_of([5]))
    with pytest.raises(fedplat.InputError, match="differ from PyTorch's"):
        fedplat.export(run, model=Branching(4, 3))
    assert not (run.path / "model.onnx").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task.loss": lambda outputs, labels: 1.0}, "a tensor with a gradient"),
        ({"task.loss": nn.MSELoss}, r"task\.loss: on outputs float32 of shape \(7, 10\)"),
        ({"task.metrics": ["acu"]}, "Did you mean 'auc'"),
        ({"task.metrics": ["mae"]}, "mae is for regression"),
        ({"task.metrics": [lambda outputs: 0]}, "should give one number"),
        ({"task.kind": "regression"}, "is for classification"),
        ({"train": {"optimizer": "adam"}, "strategy": "scaffold"}, "scaffold"),
        ({"train.only": ["head"]}, "nothing named 'head'"),
        ({"train.start_from": __file__}, "not a safetensors file"),
        ({"model": "lstm"}, "row of tokens"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_it_is_refused_before_the_run(settings, message, simulate):
    with pytest.raises(fedplat.InputError, match=message):
        simulate(settings)


def test_the_pooled_baseline_is_one_client_with_everything(simulate):
    whole_batch = {"train.batch_size": 2000, "evaluate.holdout": 0.2, "data.partition": "dirichlet"}
    pooled = simulate(whole_batch | {"baseline": "pooled", "strategy": "fedplat"})
    federated = simulate(whole_batch | {"clients_per_round": 12})
    torch.testing.assert_close(pooled.state_dict(), federated.state_dict())
    assert (pooled.summary["up_bytes"], pooled.summary["selected"], len(pooled.client_scores())) == (0, 3, 12)


def test_the_local_baseline_shares_nothing(simulate):
    clients, module = clients_of([20, 30]), nn.Linear(4, 3)
    both = fedplat.simulate(QUIET | {"baseline": "local"}, model=module, data=clients)
    alone = fedplat.simulate(QUIET | {"evaluate.holdout": 0.2}, model=module, data=clients[:1])
    torch.testing.assert_close(both.state_dict(0), alone.state_dict())
    assert both.client_scores()[0]["loss"] == pytest.approx(alone.summary["loss"], rel=1e-5)
    whole, _, resumed = whole_and_resumed(simulate, {"baseline": "local", "output.report": True}, 2)
    assert_same_run(resumed, whole)


@pytest.mark.parametrize(("scale", "shift"), [(0.01, 0), (30, 0), (10, 50)])
def test_auc_holds_for_timid_and_for_confident_models(scale, shift):
    labels = torch.arange(4000) % 2
    odds = (torch.randn(4000) + 1.5 * labels) * scale + shift
    rated, metric = SampleResults(*[labels] * 3, torch.stack([0 * odds, odds], 1), *[labels] * 4), Auc("auc", 2)
    expected = reference.roc_auc_score(labels, odds)
    assert (metric.exact(rated), metric.finish(metric.tally(rated))) == pytest.approx((expected, expected), abs=2e-3)
