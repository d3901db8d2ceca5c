"""The scores of tasks with several labels for a sample, against scikit-learn's, and targets on any of them."""

import json

import numpy as np
import onnx
import pytest
import torch
from sklearn import metrics
from torch.utils.data import default_collate

import fedplat
from fedplat.data.views import training_rows
from tests.threads import deploy
from tests.workloads import WORKLOADS
from tests.zoo import Apply

BY_SKLEARN = {
    "f1": metrics.f1_score,
    "dice": metrics.f1_score,
    "precision": metrics.precision_score,
    "recall": metrics.recall_score,
    "miou": metrics.jaccard_score,
}


def answers(name, module, items):
    """The right ones and the module's, as scikit-learn takes them."""
    inputs, labels = default_collate(items)
    outputs = module(inputs).detach()
    if name == "multi-label":
        return labels.numpy(), (outputs > 0).numpy(), outputs.numpy()
    given = (outputs > 0 if outputs.shape[1] == 1 else outputs.argmax(1)).flatten()
    labels = (labels.argmax(1) if name == "soft labels" else labels).flatten()
    return labels[labels != 255].long().numpy(), given[labels != 255].long().numpy(), None


@pytest.mark.parametrize("on_clients", [False, True], ids=["test set", "clients"])
@pytest.mark.parametrize("name", ["multi-label", "segmentation", "a binary mask", "soft labels"])
def test_they_are_scikit_learns(simulate, name, on_clients):
    workload, has_auc = WORKLOADS[name](), name == "multi-label"
    settings = workload.settings | {"task": {"metrics": [*BY_SKLEARN, *["auc"] * has_auc], "per_label": True}}
    settings |= {"evaluate.holdout": 0.5 * on_clients}
    run = simulate(
        settings, model=workload.module, data=workload.clients, test_data=None if on_clients else workload.test
    )
    workload.module.load_state_dict(run.state_dict())
    held_out = [
        item
        for client, own in enumerate(workload.items[:3])
        for row, item in enumerate(own)
        if row not in training_rows(len(own), 0.5, 0, client)
    ]
    right, given, scores = answers(name, workload.module, held_out if on_clients else workload.items[3])
    expected, is_binary = {}, name == "a binary mask"
    for key, function in BY_SKLEARN.items():
        each = function(right, given, average=None, zero_division=0)
        expected[key] = each[1] if is_binary and key != "miou" else each.mean()
        expected |= {f"{key.replace('miou', 'iou')}/{label}": value for label, value in enumerate(each)}
    if has_auc:
        each = metrics.roc_auc_score(right, scores, average=None)
        expected |= {"auc": each.mean()} | {f"auc/{label}": value for label, value in enumerate(each)}
    assert run.summary["metrics"] == pytest.approx(expected, abs=1e-6)
    assert run.summary["accuracy"] == pytest.approx(metrics.accuracy_score(right, given))


def test_real_clients_send_the_counts_that_simulated_ones_do(simulate):
    workload = WORKLOADS["segmentation"]()
    settings = workload.settings | {"evaluate.holdout": 0.4, "deploy.min_rows": 1, "data.clients": 3}
    arguments = {"model": workload.module, "test_data": workload.test}
    deployed = deploy(settings, own=workload.clients, **arguments)
    del settings["data.clients"]
    simulated = simulate(settings, data=workload.clients, **arguments)
    assert deployed.summary["metrics"] == pytest.approx(simulated.summary["metrics"])


def test_a_site_whose_labels_look_like_another_tasks_is_refused(caplog):
    workload = WORKLOADS["multi-label"]()
    own = [(inputs, torch.eye(3)[labels.argmax(1)]) for inputs, labels in workload.clients[:1]]
    with pytest.raises(fedplat.RunError):
        deploy({"data.clients": 1, "deploy.wait_s": 1}, own=own, model=workload.module, test_data=workload.test)
    assert "look like those of classification, and the server's of multi-label" in caplog.text


@pytest.mark.parametrize(
    ("name", "metric", "sign"), [("an autoencoder", "loss", 1), ("MSELoss", "rmse", 1), ("MSELoss", "r2", -1)]
)
def test_a_target_and_a_plateau_of_any_metric(simulate, name, metric, sign):
    workload = WORKLOADS[name]()

    def run(**evaluate):
        settings = workload.settings | {"rounds": 6, "train.lr": 0.02, "evaluate": {"metric": metric} | evaluate}
        return simulate(settings, model=workload.module, data=workload.clients, test_data=workload.test)

    values = [((line["metrics"] or {}) | line)[metric] for line in run().rounds]
    assert (sign * np.diff(values) < 0).all()
    summary = run(target=(values[2] + values[3]) / 2, stop_at_target=True).summary
    assert (summary["status"], summary["rounds_to_target"], summary["target_metric"]) == ("target", 4, metric)
    assert run(plateau_rounds=2, plateau_delta=1e-9).summary["status"] == "finished"
    assert run(plateau_rounds=2, plateau_delta=1e-9, lower_is_better=sign < 0).summary["rounds"] == 3


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("an autoencoder", {"evaluate.plateau_rounds": 2}, "is of accuracy, which.*Name one of loss"),
        ("segmentation", {"evaluate.metric": "iou"}, "Name one of accuracy, loss, dice, miou"),
        ("segmentation", {"evaluate": {"metric": "dice", "target_accuracy": 0.5}}, "second target"),
        ("segmentation", {"task.metrics": ["auc"]}, "auc is for classification or multi-label"),
        ("segmentation", {"model": "linear"}, r"returned the shape \(3, 3\), but 3 classes need .* \(3, 3, 6, 6\)"),
        ("multi-label", {"attack.kind": "label-flip"}, "needs classes, and the task is multi-label"),
        ("multi-label", {"task.loss": torch.nn.NLLLoss()}, r"outputs float32 of shape \(7, 3\) and labels float32"),
        ("an autoencoder", {"task.loss": "none"}, "no default.*no labels"),
    ],
)
def test_refusals(simulate, name, settings, message):
    workload = WORKLOADS[name]()
    model = None if "model" in settings else workload.module
    with pytest.raises(fedplat.InputError, match=message):
        simulate(workload.settings | settings, model=model, data=workload.clients, test_data=workload.test)


def test_masks_of_0_and_255_are_refused(simulate):
    with pytest.raises(fedplat.InputError, match="divide the masks by 255"):
        simulate(data=[(torch.rand(4, 1, 5, 5), torch.randint(2, (4, 5, 5)) * 255)])


def trained(simulate, name):
    workload = WORKLOADS[name]()
    run = simulate(workload.settings, model=workload.module, data=workload.clients)
    workload.module.load_state_dict(run.state_dict())
    return run, workload.module, workload.items[3]


def test_predictions_of_masks_labels_and_tags(simulate):
    run, module, items = trained(simulate, "segmentation")
    inputs = default_collate(items)[0]
    assert np.array_equal(np.stack(fedplat.predict(run, inputs, model=module)["prediction"]), module(inputs).argmax(1))
    run, module, items = trained(simulate, "multi-label")
    frame = fedplat.predict(run, inputs := default_collate(items)[0], model=module)
    np.testing.assert_allclose(frame[["p(0)", "p(1)", "p(2)"]], chances := module(inputs).sigmoid().detach(), 1e-5)
    assert list(frame["prediction"]) == [";".join(map(str, np.flatnonzero(row > 0.5))) for row in chances]
    run, module, items = trained(simulate, "tags")
    found = fedplat.predict(run, [ids for ids, _ in items], model=module)["prediction"]
    assert [own.tolist() for own in found] == [module(ids).argmax(1).tolist() for ids, _ in items]


def test_a_module_of_several_inputs_predicts_and_is_exported(simulate):
    run, module, items = trained(simulate, "dict items")
    batch = {key: value for key, value in default_collate(items).items() if key != "labels"}
    assert (
        list(fedplat.predict(run, batch, model=module)["prediction"].astype(int)) == module(**batch).argmax(1).tolist()
    )
    graph = onnx.load(fedplat.export(run, model=module))
    (found,) = onnx.reference.ReferenceEvaluator(graph).run(None, {key: own.numpy() for key, own in batch.items()})
    np.testing.assert_allclose(found, module(**batch).detach(), atol=1e-5)
    assert [own["name"] for own in json.loads(graph.metadata_props[0].value)["inputs"]] == list(batch)


def test_what_a_loss_ignores_is_not_scored(simulate):
    module = torch.nn.Embedding.from_pretrained(9 * torch.eye(4)[[1, 1, 2, 3, 1, 2, 3]], freeze=False)
    module, ids = torch.nn.Sequential(module, Apply(lambda scores: scores.mT)), torch.randint(7, (8, 6))
    client = ids, torch.tensor([0, 1, 2, 3, 1, 2, 3])[ids]
    run = simulate(
        {"task.loss": torch.nn.CrossEntropyLoss(ignore_index=0)}, model=module, data=[client], test_data=client
    )
    assert (run.summary["accuracy"], run.summary["metrics"]["dice"]) == (1, 1)


def test_samples_are_padded_for_scoring_no_further_than_for_training(simulate):
    workload = WORKLOADS["padding that counts"]()
    run = simulate({"train.batch_size": 1}, model=workload.module, data=workload.clients, test_data=workload.test)
    workload.module.load_state_dict(run.state_dict())
    losses = [workload.plain_loss(workload.module, workload.collate([item])).item() for item in workload.items[3]]
    assert run.summary["loss"] == pytest.approx(np.mean(losses))
