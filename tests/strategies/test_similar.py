"""A model for each cluster of similar clients, and evaluation on clients' own samples."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import fedplat
from fedplat.strategies.clustering import by_labels, dendrogram, evidence, output_layer
from fedplat.strategies.clustering.base import Clusters
from fedplat.strategies.clustering.succession import succeed
from tests.helpers import assert_same_run, clients_of, weight_gap

GROUPS = {
    "rounds": 8,
    "clients_per_round": 9,
    "train.lr": 0.5,
    "labels.groups": 3,
    "evaluate.holdout": 0.2,
    "strategy": {"preset": "cluster-similar", "clustering.warmup": 2},
}


def members(run):
    return sorted(cluster["members"] for cluster in run.clusters()["clusters"])


def test_it_finds_the_groups_and_saves_each_model_with_its_members(simulate):
    run, joint = simulate(GROUPS), simulate(GROUPS | {"strategy": "fedavg"})
    assert members(run) == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]
    assert [line["selected"] for line in run.rounds[:4]] == [9, 9, 12, 9]
    assert run.summary["worst_tenth"] > 0.7 > 0.45 > joint.summary["client_accuracy"]
    assert run.summary["accuracy"] == pytest.approx(run.summary["client_accuracy"], abs=0.01)
    assert {score["client"] % 3 == score["cluster"] for score in run.client_scores()} == {True}
    torch.testing.assert_close(run.state_dict(), run.state_dict(0))
    assert not run.state_dict(0).keys() ^ run.state_dict(2).keys()
    with pytest.raises(fedplat.InputError, match="no model for cluster 3"):
        run.state_dict(3)
    known = simulate(GROUPS | {"strategy.clustering.known": members(run)})
    assert known.summary["client_accuracy"] == pytest.approx(run.summary["client_accuracy"], abs=0.05)


def test_without_groups_there_is_one_cluster_and_it_is_fedavg(simulate):
    settings = GROUPS | {"labels.groups": 1, "clients_per_round": 12}
    run = simulate(settings)
    assert members(run) == [list(range(12))]
    assert weight_gap(run, simulate(settings | {"strategy": "fedavg"})) < 1e-5


def test_a_client_never_seen_is_assigned_by_an_update_that_is_not_used(simulate):
    run = simulate(GROUPS | {"data.clients": 15, "rounds": 10, "strategy.clustering.census": 10})
    assert members(run) == [list(range(group, 15, 3)) for group in range(3)]
    assert sum(task["outcome"] == "unused" and task["cluster"] is None for task in run.tasks()) == 5


def test_clients_that_change_group_are_noticed_and_moved_even_if_that_empties_a_cluster(simulate):
    settings = GROUPS | {
        "rounds": 12,
        "labels.drift": [{"round": 7, "clients": [0, 3, 6, 9]}],
        "strategy.codec": {"kind": "topk", "density": 0.5},
    }
    run = simulate(settings)
    assert members(run) == [[], [0, 1, 3, 4, 6, 7, 9, 10], [2, 5, 8, 11]]
    assert {(entry["client"], entry["from"], entry["to"]) for entry in run.clusters()["drift"]} == {
        (client, 0, 1) for client in (0, 3, 6, 9)
    }
    assert [sum(line[key] for line in run.rounds) for key in ("drifted", "moved")] == [4, 4]
    assert run.rounds[6]["worst_tenth"] < 0.2 < 0.7 < run.summary["worst_tenth"]
    short = simulate(settings | {"rounds": 7})
    assert_same_run(fedplat.simulate(overrides={"rounds": 12}, out=short.path, resume=True), run)
    assert (short.clusters(), short.client_scores()) == (run.clusters(), run.client_scores())


def test_a_census_that_nobody_answers_is_taken_again(simulate):
    run = simulate(GROUPS | {"rounds": 5, "fleet.dropout": 1.0})
    assert [line["selected"] for line in run.rounds] == [9, 9, 12, 12, 12]
    assert run.clusters() is None


def test_clients_scores_worked_by_hand(simulate):
    module = nn.Linear(4, 3)
    # Each client's samples are all alike, so it does not matter which are held out.
    clients = [
        (x.repeat(size, 1), y.repeat(size)) for (x, y), size in zip(clients_of([1] * 12), range(1, 13), strict=True)
    ]
    run = simulate({"rounds": 1, "evaluate.holdout": 0.25, "fleet": "phones"}, model=module, data=clients)
    module.load_state_dict(run.state_dict())
    right = np.array([float(module(x[0]).argmax() == y[0]) for x, y in clients[1:]])
    scores, held = run.client_scores(), [max(size // 4, 1) for size in range(2, 13)]
    assert [(s["client"], s["samples"], s["accuracy"]) for s in scores] == list(
        zip(range(1, 12), held, right, strict=True)
    )
    assert 0 < right.mean() < 1
    found = [run.summary[key] for key in ("accuracy", "client_accuracy", "worst_tenth", "client_spread")]
    assert found == pytest.approx(
        [np.average(right, weights=held), right.mean(), np.sort(right)[:2].mean(), right.std()]
    )
    assert {task["samples"] for task in run.tasks() if task["client"] == 11} <= {9}
    assert len(simulate({"evaluate": {"holdout": 0.1, "clients": 5}}).client_scores()) == 5


def test_drift_just_after_the_census_is_noticed_too(simulate):
    run = simulate(GROUPS | {"rounds": 14, "clients_per_round": 12, "labels.drift": [{"round": 4, "clients": [0]}]})
    assert members(run)[0] == [0, 1, 4, 7, 10]


def test_a_census_outlasts_a_deadline_and_shares_the_roots_link(simulate):
    strategy = {"strategy.codec": "topk", "strategy.schedule": {"kind": "deadline", "deadline_s": 3}}
    run = simulate(GROUPS | strategy | {"rounds": 4, "fleet.root_mbps": 0.1})
    assert [line["aggregated"] for line in run.rounds] == [9, 9, 12, 9]
    assert run.rounds[2]["clock_s"] - run.rounds[1]["clock_s"] > 2 * 12 * 2604 * 8 / 0.1e6


def test_a_client_with_bad_data_has_no_score(simulate):
    clients = clients_of([10, 10, 10])
    clients[1][0].fill_(torch.nan)
    run = simulate({"evaluate.holdout": 0.2}, model=nn.Linear(4, 3), data=clients)
    assert [score["client"] for score in run.client_scores()] == [0, 2]


def census_of(groups, alpha, clients=160, samples=10, rename=lambda labels, group: (labels + 2 * group) % 10):
    """The updates of an untrained softmax layer after one step, for clients whose mixes of classes are Dirichlet."""
    rng = np.random.default_rng(0)
    classes = np.array([rng.choice(10, samples, p=mix) for mix in rng.dirichlet([alpha] * 10, clients)])
    features = 2 + rng.standard_normal((10, 30))[classes] + rng.standard_normal((clients, samples, 30))
    errors = np.eye(10)[rename(classes, np.arange(clients)[:, None] % groups)] - 0.1
    weights = np.einsum("csl,csf->clf", errors, features)
    return np.concatenate([weights.reshape(clients, -1), errors.sum(1)], 1).astype(np.float32)


def by_label(deltas, count=None, min_gap=1.5):
    layers = output_layer.read(deltas, (10, 30), 0)
    return by_labels.cluster(layers, count, 12, min_gap, np.random.default_rng(0))[0].owners.tolist()


@pytest.mark.parametrize(("groups", "alpha"), [(4, 100), (4, 0.5), (1, 100), (1, 0.05)])
def test_few_samples_show_the_groups_and_not_the_skew_where_whole_updates_do_not(groups, alpha):
    deltas, truth = census_of(groups, alpha), [client % groups for client in range(160)]
    assert by_label(deltas) == truth
    whole = dendrogram.cluster(dendrogram.sketches(deltas, 0), None, 12, 1.5).owners.tolist()
    assert (whole == truth) == ((groups, alpha) == (1, 100))


def test_two_labels_that_changed_places_are_a_conflict_unless_min_gap_is_high():
    deltas = census_of(2, 100, 20, 100, lambda labels, group: np.where(labels < 2, labels ^ group, labels))
    assert by_label(deltas) == [0, 1] * 10
    assert by_label(deltas, min_gap=100) == [0] * 20


def test_clients_beyond_those_searched_join_the_clusters(monkeypatch):
    monkeypatch.setattr(by_labels, "_SEARCHED", 40)
    assert by_label(census_of(2, 100)) == [0, 1] * 80


@pytest.mark.parametrize("count", [None, 20])
@pytest.mark.parametrize("clients", [1, 9])
@pytest.mark.parametrize("factor", [0, 1])
def test_identical_and_zero_layers_make_one_cluster(factor, clients, count):
    assert by_label(factor * census_of(1, 1, clients=1).repeat(clients, 0), count) == [0] * clients


@pytest.mark.parametrize(
    ("classes", "loss", "shape"),
    [(7, nn.CrossEntropyLoss(), (7, 13)), (2, nn.CrossEntropyLoss(), None), (7, nn.BCEWithLogitsLoss(), None)],
)
def test_only_a_softmax_layer_of_several_classes_is_found(classes, loss, shape):
    module = nn.Sequential(nn.Linear(5, 13), nn.ReLU(), nn.Linear(13, classes))
    loss(module(torch.randn(6, 5)), torch.eye(classes)[torch.arange(6) % classes]).backward()
    assert output_layer.shape_in(torch.cat([p.grad.flatten() for p in module.parameters()]).numpy()) == shape


def test_a_wide_layer_is_shortened_and_keeps_its_angles():
    base, other = np.random.default_rng(0).standard_normal((2, 10 * 1001)).astype(np.float32)
    layers = output_layer.read(np.stack([base, base + other]), (10, 1000), 0)
    assert layers.shape == (2, 10, 410)
    assert (layers[0] * layers[1]).sum() == pytest.approx(0.5**0.5, abs=0.05)


def test_new_clusters_go_on_from_the_models_of_their_members():
    clusters = Clusters({0: 0, 1: 1, 2: 1, 3: 1, 4: 2, 5: 0}, {0: "a", 1: "b", 2: "c"})
    assert succeed(clusters, {0: 2, 1: 0, 2: 0, 3: 1, 4: 2, 5: 2}) == [1, 3, 0]
    assert clusters == Clusters({0: 0, 1: 1, 2: 1, 3: 3, 4: 0, 5: 0}, {0: "a", 1: "b", 2: "c", 3: "b"})


def test_later_clients_show_groups_that_the_census_was_too_small_for(simulate):
    settings = GROUPS | {"data.clients": 15, "rounds": 14, "clients_per_round": 3, "strategy.clustering.census": 3}
    settings |= {"evaluate.every": 0}
    run, short = simulate(settings), simulate(settings | {"rounds": 4})
    assert [len(members(simulate(settings | {"strategy.clustering.gather": 0}))), len(members(short))] == [1, 2]
    assert sorted({client % 3 for client in own} for own in members(run) if own) == [{0}, {1}, {2}]
    assert sum(line["moved"] for line in run.rounds) > 0
    assert_same_run(fedplat.simulate(overrides={"rounds": 14}, out=short.path, resume=True), run)
    assert short.clusters() == run.clusters()


def test_an_update_with_no_layer_does_not_hide_the_layer_of_the_next():
    context, (delta, *_) = SimpleNamespace(state={}, seed=0), census_of(1, 1, clients=1)
    evidence.look_for_layer(context, noise := np.random.default_rng(0).random((1, 310), np.float32))
    context.state["sketches"] = {0: evidence.read(context, noise)[0]}
    evidence.look_for_layer(context, delta[None])
    assert context.state["sketches"][0].shape == evidence.read(context, delta[None])[0].shape == (10, 31)


def test_comparing_whole_updates_finds_the_groups_too(simulate):
    run, whole = (simulate(GROUPS | {"rounds": 3, "strategy.clustering.compare": by}) for by in ("labels", "updates"))
    assert members(whole) == members(run)
    assert [found.clusters()["dendrogram"]["compare"] for found in (run, whole)] == ["labels", "updates"]
