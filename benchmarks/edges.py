"""Assigning clients to edges: the length of a round under each recipe, and under the best assignment.

These are dry runs of benchmarks/edges.toml. In round 21 one edge slows fourfold: edge 0 on seed 0, edge 1 on seed 1,
and so on. "best" is a proven lower bound that the best assignment is within 1% of. It is worked out for each round from
that one on, from the true links and the round's own jitter.
"""

from __future__ import annotations

import argparse
import tempfile
import tomllib
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from best_assignment import shortest_s
from numpy.typing import NDArray
from suite_runs import print_row

import fedplat
from fedplat.config.load import Layer, resolve
from fedplat.config.merge import parse_assignments
from fedplat.core.weights import WHOLE
from fedplat.runner.prepare import fleet_of, prepare
from fedplat.simulation.edges import SimulatedEdges

WORKLOAD = Path(__file__).with_suffix(".toml")
EDGES = tomllib.loads(WORKLOAD.read_text(encoding="utf-8"))["fleet"]["edges"]
CHANGE, NEAR = 21, 1.1
SLOWS = {"slowdowns": [{"round": CHANGE, "factor": 4}]}
#: Each case's settings, its edges, and what befalls one of them. The first is the workload itself.
CASES: dict[str, tuple[dict[str, Any], list[dict[str, Any]], dict[str, Any]]] = {
    "slows": ({}, EDGES, SLOWS),
    "fails": ({}, EDGES, {"failures": [{"round": CHANGE}]}),
    "equal-edges": ({}, [{"mbps": 150}] * len(EDGES), SLOWS),
    "same-cohort": ({"fleet.leaves": [{"clients": list(range(80, 300))}]}, EDGES, SLOWS),
}
Lengths = NDArray[np.float64]


def lengths_s(run: fedplat.Run) -> Lengths:
    return np.diff([0.0, *(line["clock_s"] for line in run.rounds)])


def best_lengths_s(run: fedplat.Run, settings: dict[str, Any]) -> Lengths:
    """For the run's own cohorts. The times that it works from must give the run's own rounds too."""
    prepared = prepare(resolve([Layer.of(WORKLOAD), Layer.of(settings)]))
    experiment, fleet, rounds = prepared.experiment, prepared.experiment.fleet, defaultdict(list)
    population = fleet_of(experiment, prepared.local.data.sizes, prepared.variants[WHOLE])
    network, best_s = SimulatedEdges(fleet, experiment.seed), []
    for task in run.tasks():
        rounds[task["round"]].append(task)
    for (round, tasks), found_s in zip(rounds.items(), lengths_s(run), strict=True):
        if round < CHANGE:
            best_s.append(np.nan)
            continue
        clients, size = [task["client"] for task in tasks], max(task["down_bytes"] for task in tasks)
        factors, delays_s, byte_s = network.links(clients, round)
        shared_s = byte_s[:, None] * np.arange(1, len(tasks) + 1)
        times_s = np.full((len(tasks), *shared_s.shape), np.inf)
        for row, (task, device, listed) in enumerate(
            zip(tasks, population.conditions(clients, round), network.round_trips(clients), strict=True)
        ):
            training_s = device.cost.train_s(task["samples"], task["batch_size"], task["steps"])
            for edge in (edge for edge in listed if not fleet.edges[edge].is_down(round)):
                both = (np.maximum(own * factors[row, edge], shared_s[edge]) for own in device[1:3])
                times_s[row, edge] = training_s + 2 * (device.latency_s + delays_s[row, edge]) + size * sum(both)
        edges = np.array([task["cluster"] for task in tasks])
        relays_s = 2 * fleet.relay_s(size, len(set(edges)))
        own_s = times_s[np.arange(len(tasks)), edges, np.bincount(edges)[edges] - 1].max() + relays_s
        assert np.isinf(own_s) or np.isclose(own_s, found_s), (round, own_s, found_s)
        best_s.append(shortest_s(times_s, min(own_s, 2 * found_s)) + relays_s)
    return np.array(best_s)


def rounds_until_near(ratios: Lengths) -> float:
    """How many rounds after the change the first one within 10% of the best comes."""
    return next((float(later) for later, ratio in enumerate(ratios[CHANGE:], 1) if ratio <= NEAR), np.inf)


def measure(case: str, seeds: range, more: dict[str, Any]) -> None:
    (own, edges, change), lengths, moved = CASES[case], defaultdict[str, list[Lengths]](list), []
    for seed in seeds:
        changed = [edge | change if number == seed % len(edges) else edge for number, edge in enumerate(edges)]
        settings = own | {"seed": seed, "fleet.edges": changed}
        for kind in ("even", "nearest", "measured"):
            with tempfile.TemporaryDirectory() as folder:
                overrides = settings | {"strategy.preset": f"edge-{kind}"} | (more if kind == "measured" else {})
                run = fedplat.simulate(WORKLOAD, overrides=overrides, dry_run=True, out=Path(folder, "run"))
                lengths[kind].append(lengths_s(run))
                if kind == "measured":
                    lengths["best"].append(best_lengths_s(run, settings))
                    moved += [line["moved"] for line in run.rounds]
    print(f"\n{case}")
    print_row("Assignment", "Rounds 1 to 20", "Rounds 21 to 40", "All", "Over measured, and its range by seed")
    measured = np.array(lengths["measured"])
    for kind, found in ((kind, np.array(found)) for kind, found in lengths.items()):
        means = (f"{part.mean():.2f} s" for part in (found[:, : CHANGE - 1], found[:, CHANGE - 1 :], found))
        ratios = found.mean(1) / measured.mean(1)
        cells = *means, f"{found.mean() / measured.mean():.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"
        print_row(kind, *("" if "nan" in cell else cell for cell in cells))
    ratios, settled = measured / lengths["best"], slice(CHANGE + 4, None)
    print("Rounds until within 10% of the best, by seed:", *(f"{rounds_until_near(own):.0f}" for own in ratios))
    print(
        "Over the best, in rounds 21 to 26:", *(f"{ratio:.2f}" for ratio in ratios[:, CHANGE - 1 : CHANGE + 5].mean(0))
    )
    print("Over the best from round 26 on, by seed:", *(f"{ratio:.2f}" for ratio in ratios[:, settled].mean(1)))
    print(f"Of those rounds, {(ratios[:, settled] <= NEAR).mean():.0%} are within 10%.", end=" ")
    print(f"A round moves {np.mean(moved):.1f} clients.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--first-seed", type=int, default=0, help="from 100 for choosing constants")
    parser.add_argument("--seeds", type=int, default=len(EDGES))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for edge-measured alone")
    arguments = parser.parse_args()
    for name in arguments.cases:
        chosen = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
        measure(name, chosen, parse_assignments(arguments.set))
