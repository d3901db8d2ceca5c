"""Clusters with inner rounds under a root."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.helpers import clients_of, trained_by_hand, weight_gap

SKEWED = {"data.clients": 24, "clients_per_round": 12, "data.partition": {"kind": "dirichlet", "alpha": 0.1}}
FULL_BATCH = {"train.batch_size": 2000}


def tiers(kind="balanced", **settings):
    return {"strategy.clustering": {"kind": kind, **settings}}


@pytest.mark.parametrize("kind", ["balanced", "random", "edges"])
@pytest.mark.parametrize("clusters", [3, 100])
def test_one_inner_round_is_fedavg_for_any_partition(simulate, kind, clusters):
    module = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 10))
    settings = SKEWED | {"strategy.optimizer.momentum": 0.5, "engine.kind": "sequential", "rounds": 2}
    run, flat = (simulate(settings | more, model=module) for more in (tiers(kind, clusters=clusters, rounds=1), {}))
    for name, value in flat.state_dict().items():
        torch.testing.assert_close(run.state_dict()[name], value, atol=1e-4 if value.is_floating_point() else 1, rtol=0)
    assert run.rounds[0]["clusters"] == min(clusters, 12)


def test_one_cluster_is_as_many_rounds_of_fedavg(simulate):
    everyone = FULL_BATCH | {"clients_per_round": 12}
    assert weight_gap(simulate(everyone | {"rounds": 2} | tiers(clusters=1)), simulate(everyone | {"rounds": 6})) < 1e-5


def test_members_in_sequence_worked_by_hand(simulate):
    module, clients = nn.Linear(4, 3), clients_of([5, 9])
    run = simulate(
        FULL_BATCH | {"rounds": 1} | tiers(clusters=1, rounds=2, in_sequence=True), model=module, data=clients
    )
    tasks = list(run.tasks())
    for task in tasks:
        module.load_state_dict(trained_by_hand(module, *clients[task["client"]], lr=0.1))
    torch.testing.assert_close(run.state_dict(), module.state_dict())
    assert [task["inner"] for task in tasks] == [0, 0, 1, 1]
    assert run.summary["clock_s"] == pytest.approx(sum(task["busy_s"] for task in tasks), rel=1e-3)


def timed(simulate, clustering, **fleet):
    # A message is 63 bytes, and takes 0.5 s on a client's link. The steps take 1, 2, 3 and 1 s.
    device = {"step_ms": 1e-6, "sample_ms": 100, "down_mbps": 1008e-6, "up_mbps": 1008e-6}
    settings = FULL_BATCH | {"rounds": 1, "fleet": device | fleet} | clustering
    return simulate(settings, model=nn.Linear(4, 3), data=clients_of([10, 20, 30, 10]))


@pytest.mark.parametrize(("root_mbps", "relay_s"), [("none", 0.1 + 0.25), (504e-6, 0.1 + 2)])
def test_the_clock_and_the_bytes_cover_both_tiers(simulate, root_mbps, relay_s):
    run = timed(simulate, tiers("edges", rounds=2), edge_mbps=2016e-6, edge_latency_ms=100, root_mbps=root_mbps)
    (line,), starts = run.rounds, {(t["client"], t["inner"]): t["start_s"] for t in run.tasks()}
    assert line["clock_s"] == pytest.approx(2 * relay_s + 2 * 4)
    assert [starts[key] - relay_s for key in ((0, 0), (0, 1), (3, 1))] == pytest.approx([0, 3, 4], abs=1e-5)
    assert [line[f"{tier}{way}_bytes"] // 63 for tier in ("", "root_") for way in ("up", "down")] == [8, 8, 2, 2]
    assert line["idle_share"] == pytest.approx(1 - 2 * (2 + 3 + 4 + 2) / 4 / line["clock_s"])


def test_with_no_tiers_the_whole_cohort_shares_the_roots_link(simulate):
    assert timed(simulate, {}, root_mbps=504e-6).summary["clock_s"] == pytest.approx(4 + 3 + 4)


def test_a_cluster_whose_members_all_drop_out_costs_only_its_share(simulate):
    settings = {"rounds": 1, "data.clients": 6, "fleet.devices": [{"name": "steady"}, {"name": "gone", "dropout": 1.0}]}
    run = simulate(settings | tiers("edges", clusters=6, rounds=1))
    assert [run.rounds[0][key] for key in ("dropped", "root_up_bytes", "root_down_bytes")] == [2, 4 * 2604, 6 * 2604]
    assert weight_gap(run, simulate(settings)) < 1e-6
    assert simulate({"fleet.dropout": 1.0} | tiers()).summary["aggregated"] == 0


def test_balanced_clusters_resemble_the_cohort_unless_the_counts_are_noise(simulate):
    def distance(clustering):
        settings = SKEWED | {"rounds": 1, "data.clients": 60, "clients_per_round": 40}
        counts = np.array(
            [cluster["label_counts"] for cluster in simulate(settings | clustering).clusters()["clusters"]]
        )
        return np.abs(counts - counts.mean(0)).sum()

    assert 1.5 * distance(tiers()) < min(distance(tiers("random")), distance(tiers(noise=1e4)))


def test_a_changed_label_mix_is_noticed_once(simulate):
    drift = [{"round": 2, "change": "mix", "clients": [3, 7]}]
    run = simulate({"clients_per_round": 12, "labels.drift": drift} | tiers(rounds=1, noise=0.5))
    assert [line["drifted"] for line in run.rounds] == [0, 2, 0]
    assert run.clusters()["drift"] == [{"round": 2, "client": 3}, {"round": 2, "client": 7}]


@pytest.mark.parametrize(("clients", "clusters"), [(10, 1), (30, 5)])
def test_extra_clients_are_dropped_as_with_no_clusters(simulate, clients, clusters):
    settings = {"data.clients": clients, "strategy": "overselect", "fleet": "lognormal"}
    assert {line["aggregated"] for line in simulate(settings | tiers(clusters=clusters, rounds=1)).rounds} == {10}
