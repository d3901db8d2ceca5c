"""Clusters in a deployment: run by the server itself, or by real edges."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import fedplat
from fedplat.api.keys import credentials_for
from fedplat.flower.node import edge
from fedplat.flower.node.loop import run_node
from fedplat.flower.protocol.content import Content
from fedplat.flower.protocol.payload import Payload
from tests.helpers import clients_of, weight_gap
from tests.processes import status_of, until
from tests.threads import SMALL, deploy, site_of

SEQUENTIAL = {"engine.kind": "sequential"}
TREE = {"data.clients": 4, "clients_per_round": 3, "strategy.clustering": {"kind": "edges", "rounds": 2}}


def deploy_tree(overrides, out="root", alter=None, **arguments):
    """A root, two edges and four clients, as threads. Building a model touches torch's globals, so they take turns."""
    overrides = TREE | overrides
    with ExitStack() as stack, ThreadPoolExecutor(7) as pool:
        sites = [site_of(stack, client, overrides) for client in range(4)]
        if alter:
            alter(sites)

        def address(process, folder):
            found = until(lambda: process.done() or status_of(folder))
            return process.result() if found is True else found["address"]

        root = pool.submit(
            fedplat.serve, SMALL, overrides=overrides | {"deploy.edges": True}, out=out, listen="0", **arguments
        )
        upper, nodes = address(root, out), []
        for number in (0, 1):
            own = {"number": number, "server": upper, "state": f"edge-{number}", "overrides": overrides}
            nodes.append(pool.submit(fedplat.edge, SMALL, listen="0", **own))
            lower = address(nodes[-1], f"edge-{number}")
            for site in sites[2 * number : 2 * number + 2]:
                nodes.append(pool.submit(run_node, site, credentials_for(lower, None, False, site.client), 2.0))
        run = root.result()
        for node in nodes:
            node.result()
        return run


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy.codec": "exdyna", "strategy.selector": "power-of-choice", "evaluate.holdout": 0.2},
        {
            "strategy.clustering.in_sequence": True,
            "strategy.transform": {"kind": "pufferfish", "warmup": 1},
            "model": "mlp",
        },
    ],
)
@pytest.mark.slow
def test_real_edges_equal_the_simulator_across_a_resume(simulate, settings):
    deploy_tree(settings | {"rounds": 2})
    run, simulated = (
        deploy_tree(settings | {"rounds": 4}, resume=True),
        simulate(TREE | settings | SEQUENTIAL | {"rounds": 4}),
    )
    assert weight_gap(run, simulated) == 0
    same = ("up_bytes", "down_bytes", "root_up_bytes", "root_down_bytes", "density", "client_accuracy", "selected")
    assert [[r[key] for key in same] for r in run.rounds] == [[r[key] for key in same] for r in simulated.rounds]
    assert [(s["client"], s["cluster"]) for s in run.client_scores()] == [
        (s["client"], s["cluster"]) for s in simulated.client_scores()
    ]


@pytest.mark.slow
def test_a_round_that_the_root_runs_again_starts_from_the_same_state(simulate):
    settings = {"strategy.codec": "micro", "rounds": 4}

    def keep_checkpoint(info):
        if info.round == 2:
            Path("earlier").write_bytes(Path("root/checkpoint.safetensors").read_bytes())

    deploy_tree(settings | {"rounds": 3}, on_round=keep_checkpoint)
    Path("earlier").replace("root/checkpoint.safetensors")
    assert weight_gap(deploy_tree(settings, resume=True), simulate(TREE | settings | SEQUENTIAL)) == 0


def test_amble_learns_from_what_edges_report():
    run = deploy_tree({"strategy": "amble", "clients_per_round": 4})
    assert {task["budget_s"] is None for task in run.tasks() if task["round"] > 1} == {False}


@pytest.mark.slow
def test_a_bad_report_costs_only_that_edges_share(monkeypatch, caplog):
    def lines(change):
        return lambda header, payload: (header | {"lines": change(header["lines"])}, payload)

    bad = [
        (lambda header, payload: (header | {"round": 9}, payload), "it is about round 9"),
        (lambda header, payload: (header, payload[:-1]), "it holds 2,603 bytes"),
        (lambda header, payload: (header, payload[:-4] + torch.tensor([math.nan]).numpy().tobytes()), "not finite"),
        (lines(lambda lines: lines[1:]), "its tasks are not those"),
        (lines(lambda lines: [line | {"client": 0} for line in lines]), "its tasks are not those"),
        (lines(lambda lines: [line | {"loss": 1e9} for line in lines]), "above evaluate.max_loss"),
        (lines(lambda lines: [line | {"compute_s": None} for line in lines]), "a client that did not reply"),
        (lines(lambda lines: [line | {"busy_s": -1.0} for line in lines]), "its header is malformed"),
    ]
    honest = edge.pack_report

    def pack_report(task, *rest):
        content = honest(task, *rest)
        if task.client == 1:
            header, payload = bad[task.round - 1][0](json.loads(content.header), bytes(content.payload.data))
            return Content(json.dumps(header), Payload(payload))
        return content

    monkeypatch.setattr(edge, "pack_report", pack_report)
    run = deploy_tree({"rounds": len(bad), "clients_per_round": 4})
    for task in run.tasks():
        assert task["outcome"] == ("refused" if task["cluster"] else "aggregated")
        assert not task["cluster"] or bad[task["round"] - 1][1] in task["cause"]
    assert "Round 1: the share of edge 1 is lost" in caplog.text
    assert run.summary["accuracy"] > 0.8


def test_a_clustering_that_would_move_an_edges_clients_is_refused():
    with pytest.raises(fedplat.InputError, match="the clustering 'balanced' does not keep to that"):
        fedplat.serve(overrides={"strategy": "cluster-balanced", "deploy.edges": True})
    with pytest.raises(fedplat.InputError, match="an edge's cluster is its own clients"):
        fedplat.edge(overrides={"strategy": "cluster-similar"}, number=0, listen="0")


@pytest.mark.parametrize(
    "settings",
    [
        {
            "strategy": "cluster-balanced",
            "strategy.clustering": {"clusters": 2, "noise": 2.0},
            "strategy.codec": "sage",
        },
        {"strategy": "cluster-similar", "strategy.clustering.warmup": 0, "strategy.codec": "sign", "labels.groups": 2},
    ],
)
def test_without_edges_the_server_runs_clusters_as_the_simulator_does_through_drift(simulate, settings):
    drift = [{"round": 4, "clients": [0], "change": "group" if "labels.groups" in settings else "mix"}]
    settings = settings | {
        "rounds": 5,
        "data.clients": 4,
        "train.lr": 0.5,
        "evaluate.holdout": 0.2,
        "labels.drift": drift,
    }
    run, simulated = deploy(settings), simulate(settings | SEQUENTIAL)
    assert weight_gap(run, simulated) == 0
    assert run.clusters() == simulated.clusters()
    assert [entry["client"] for entry in run.clusters()["drift"]][:1] == [0]
    assert run.summary["worst_tenth"] == simulated.summary["worst_tenth"]


def test_a_server_with_no_data_at_all_learns_and_stops_by_clients_own_scores():
    own = [(inputs, (inputs[:, 0] > 0).long()) for inputs, _ in clients_of([100, 150])]
    settings = {"rounds": 30, "data": {"kind": "own", "clients": 2, "shape": [4], "classes": 2}}
    run = deploy(settings | {"evaluate": {"holdout": 0.2, "target_accuracy": 0.9, "stop_at_target": True}}, own=own)
    assert run.summary["status"] == "target"
    assert [score["samples"] for score in run.client_scores()] == [20, 30]
    with pytest.raises(fedplat.InputError, match="'own' has no samples"):
        fedplat.simulate(settings)
