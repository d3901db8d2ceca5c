"""A fleet's edges on the simulated clock, and the clusterings that place clients on them."""

from collections import Counter

import numpy as np
import pytest
from torch import nn

import fedplat
from fedplat import parts
from fedplat.simulation.edges import SimulatedEdges
from fedplat.simulation.fleet import Fleet
from tests.helpers import assert_same_run, clients_of, weight_gap, whole_and_resumed

#: The digits' linear model is 2,604 bytes, which take a second at this rate.
RATE = 2604 * 8e-6


def on_edges(kind, *edges, links=None, **settings):
    """Edges whose `mbps` are in models a second, and clients whose own links take 20 and whose training no time."""
    listed = [edge | {"mbps": edge.get("mbps", 1) * RATE} for edge in edges]
    fleet = {"edges": listed, "edge_links": links or {}, "step_ms": 1e-6, "down_mbps": 20 * RATE, "up_mbps": 20 * RATE}
    clustering = {"kind": kind, "clusters": len(edges), "rounds": 1} | settings
    return {"fleet": fleet | {"sample_ms": 0}, "strategy.clustering": clustering, "clients_per_round": 12}


def lengths(run):
    return np.diff([0, *(line["clock_s"] for line in run.rounds)]).round(2).tolist()


def loads(run, round):
    return Counter(task["cluster"] for task in run.tasks() if task["round"] == round)


def test_an_edges_clients_share_its_capacity_and_each_is_held_to_its_own_link(simulate):
    slowdowns = [{"round": 2, "until": 2, "factor": 4}, {"round": 4, "factor": 100, "links": 1.0}]
    settings = on_edges("edges", {"mbps": 3, "slowdowns": slowdowns}, {"mbps": 1000})
    run = simulate(settings | {"rounds": 4}, dry_run=True)
    assert lengths(run) == [2 * 6 / 3, 4 * 2 * 6 / 3, 2 * 6 / 3, 2 * 100 / 20]
    assert {round(task["download_s"], 3) for task in run.tasks() if task["cluster"] == 1} == {1 / 20}


def test_links_follow_from_the_seed_and_the_client_alone():
    edges, links = [{"share": 3.0}, {}, {}, {}], {"reach": 2, "hop_ms": 10.0, "spread": 0.5}
    network, many = (
        SimulatedEdges(Fleet.model_validate({"edges": edges, "edge_links": links}), 0),
        range(10**6, 10**6 + 4000),
    )
    trips, factors = network.round_trips(many), network.links(many, 1)[0]
    assert network.round_trips([many[7]]) == [trips[7]]
    assert (network.links([many[7]], 9)[0] == factors[7]).all()
    assert {(first - second) % 4 for first, second in trips} == {1, 3}
    assert [sum(own.values()) for own in trips] == pytest.approx([0.02] * len(many))
    assert np.mean([next(iter(own)) == 0 for own in trips]) == pytest.approx(0.5, abs=0.03)
    assert np.log(factors).std() == pytest.approx(0.5, abs=0.02)


def test_measured_finds_the_capacities_and_follows_a_slowdown_and_a_recovery(simulate):
    edges = {"mbps": 4, "slowdowns": [{"round": 5, "until": 9, "factor": 8}]}, {"mbps": 1}, {"mbps": 1}
    run = simulate(on_edges("measured", *edges, moves=0.25) | {"rounds": 14}, dry_run=True)
    assert [[loads(run, round)[edge] for edge in range(3)] for round in (1, 4, 9, 14)] == [
        [4, 4, 4],
        [8, 2, 2],
        [2, 5, 5],
        [8, 2, 2],
    ]
    assert max(line["moved"] for line in run.rounds) == 3
    assert run.rounds[3]["moved"] == 0


def test_nobody_moves_for_less_than_the_margin(simulate):
    def last_loads(margin):
        return loads(simulate(on_edges("measured", {"mbps": 1.4}, {}, margin=margin), dry_run=True), 3)

    assert (last_loads(0.1), last_loads(0.2)) == ({0: 7, 1: 5}, {0: 6, 1: 6})


def test_clients_whose_own_links_slow_down_move_and_the_others_stay(simulate):
    edges = {"mbps": 1000, "slowdowns": [{"round": 2, "factor": 10, "links": 0.4}]}, {"mbps": 1000}
    run = simulate(on_edges("measured", *edges) | {"rounds": 5}, dry_run=True)
    assert [lengths(run)[index] for index in (0, 1, 4)] == [0.1, 1.0, 0.1]
    assert loads(run, 5)[0] > 0


def test_an_edge_that_was_left_empty_is_tried_again_ever_more_seldom(simulate):
    edges = {"mbps": 10, "slowdowns": [{"until": 9, "factor": 100}]}, {"mbps": 10}
    run = simulate(on_edges("measured", *edges, moves=1.0, retry=2) | {"rounds": 20}, dry_run=True)
    assert [round for round in range(1, 19) if loads(run, round)[0]] == [1, 4, 9, 18]
    assert loads(run, 20)[0] > 4


def test_an_edge_whose_clients_are_all_late_is_left(simulate):
    settings = on_edges("measured", {"mbps": 10, "slowdowns": [{"round": 2, "factor": 1000}]}, {"mbps": 10}, moves=0.5)
    run = simulate(settings | {"rounds": 6, "strategy.schedule": {"kind": "deadline", "deadline_s": 3}}, dry_run=True)
    assert [run.rounds[index]["late"] for index in (0, 1, 5)] == [0, 6, 0]


@pytest.mark.parametrize("kind", ["measured", "even", "nearest"])
def test_a_failed_edge_costs_one_share_and_no_client_goes_out_of_reach(simulate, kind):
    edges = {}, {"failures": [{"round": 2, "until": 3}]}, {}, {}
    settings = on_edges(kind, *edges, links={"reach": 2, "hop_ms": 10}) | {"rounds": 5, "fleet.detect_s": 100}
    run = simulate(settings, dry_run=True)
    lost = [task for task in run.tasks() if task["outcome"] != "aggregated"]
    assert {(task["round"], task["cluster"], task["cause"]) for task in lost} == {(2, 1, "edge 1: it has failed")}
    assert (lengths(run)[1], loads(run, 3)[1], loads(run, 3).total()) == (100, 0, 12)
    assert loads(run, 5)[1] > 0
    fleet = Fleet.model_validate({key: settings["fleet"][key] for key in ("edges", "edge_links")})
    reached = SimulatedEdges(fleet, 0).round_trips(range(12))
    assert all(task["cluster"] in reached[task["client"]] for task in run.tasks())
    first = {task["client"]: task["cluster"] for task in run.tasks() if task["round"] == 1}
    assert kind != "nearest" or first == {client: min(own, key=own.get) for client, own in enumerate(reached)}


def test_a_client_sits_out_while_all_of_its_edges_are_down(simulate):
    edges = {"failures": [{"round": 1}]}, {"failures": [{"round": 3}]}
    run = simulate(on_edges("measured", *edges, links={"reach": 1}) | {"rounds": 4}, dry_run=True)
    stayed = loads(run, 1)[1]
    assert [(line["selected"], line["aggregated"]) for line in run.rounds] == [
        (12, stayed),
        (stayed, stayed),
        (stayed, 0),
        (0, 0),
    ]


def test_an_even_split_passes_clients_along_the_ring(simulate):
    settings = on_edges("even", *[{}] * 6, links={"reach": 3}) | {"data.clients": 60, "clients_per_round": 30}
    run = simulate(settings, dry_run=True)
    assert [set(loads(run, round).values()) for round in (1, 2, 3)] == [{5}] * 3


def test_with_one_inner_round_the_model_does_not_depend_on_the_assignment(simulate):
    common = {"strategy.codec": "topk", "clients_per_round": 8, "rounds": 4}
    settings = [on_edges(kind, {"mbps": 4}, {}, {}, links={"reach": 2}) | common for kind in ("measured", "nearest")]
    measured, nearest, flat = map(simulate, (*settings, common))
    assert sum(line["moved"] for line in measured.rounds) > 0
    assert loads(measured, 4) != loads(nearest, 4)
    assert max(weight_gap(measured, flat), weight_gap(nearest, flat)) < 1e-6


def test_it_resumes_with_a_planner_and_a_codec_of_two_exchanges(simulate):
    edges = (
        {"mbps": 40, "slowdowns": [{"round": 2, "factor": 80}]},
        {"mbps": 9, "failures": [{"round": 3}]},
        {"mbps": 9},
    )
    settings = on_edges("measured", *edges, links={"spread": 0.5}, rounds=2) | {"fleet.step_ms": 30, "rounds": 5}
    settings |= {"strategy.planner": "amble", "strategy.codec": "deft", "clients_per_round": 6}
    whole, _, resumed = whole_and_resumed(simulate, settings, 3)
    assert_same_run(resumed, whole)
    assert whole.rounds[3]["moved"] > 0
    with pytest.raises(fedplat.InputError, match="the list of edges differs"):
        fedplat.simulate(
            out="whole", resume=True, overrides={"fleet.edges": [{"mbps": e["mbps"] * RATE} for e in edges]}
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (on_edges("measured", {}, {}, clusters=3), "found 3, but fleet.edges lists 2"),
        (on_edges("balanced", {}, {}, links={"reach": 1}), "an edge that it cannot reach"),
        (on_edges("measured", {}, in_sequence=True), "clients that train at once"),
        (on_edges("even", {"failures": [{"round": 3, "until": 2}]}), r"edges\[0\].failures\[0\].until: found 2"),
        ({"fleet.edge_links.reach": 2}, "there are none"),
    ],
)
def test_what_cannot_work_is_refused(simulate, settings, message):
    with pytest.raises(fedplat.InputError, match=message):
        simulate(settings)


def test_a_users_clustering_that_names_no_edge_of_the_fleet_is_told_so(simulate):
    class Far(parts.Tiers):
        def assign(self, context, cohort):
            return [7] * len(cohort)

    settings = {"fleet.edges": [{}], "strategy.clustering": Far(clusters=1)}
    with pytest.raises(fedplat.RunError, match=r"on edge 7, and its edges are \[0\]"):
        simulate(settings, model=nn.Linear(4, 3), data=clients_of([5]))
