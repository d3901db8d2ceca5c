"""Clustering: balanced clusters on skewed labels, similar clusters on conflicting labels, drift, scale and real edges.

`balanced`, `balance`, `similar` and `drift` run the suites `label-skew`, `balance`, `groups` and `drift`, and add to
their tables. `census` needs Linux.
"""

from __future__ import annotations

import argparse
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from peaks import own_peak_mb
from scipy import stats
from sklearn.metrics import adjusted_rand_score
from suite_runs import Runs, last_ten, options, print_row, rate, reported_runs

import fedplat
from fedplat.core import seeding

DRIFT_ROUND = 31
SEEDS = (0, 1, 2)
MANY = {"data.clients": 5000, "clients_per_round": 100}
PARTITIONS = {"IID": "iid"} | {f"Dirichlet {alpha}": {"kind": "dirichlet", "alpha": alpha} for alpha in (0.5, 0.1)}


def rounds_to(run: fedplat.Run, accuracy: float) -> float:
    """Until the mean of the last five rounds is there, so that one lucky round does not count."""
    means = np.convolve([line["accuracy"] for line in run.rounds], np.ones(5) / 5, "valid")
    return next((place + 5 for place, mean in enumerate(means) if mean >= accuracy), np.inf)


def balanced(arguments: argparse.Namespace) -> None:
    variants = reported_runs("label-skew", arguments)
    levels = list(map(last_ten, variants["fedavg"]))
    print_row(
        "Method", "Rate", "Last 10 rounds", "Against fedavg, by seed", "Rounds to fedavg's accuracy", "To the root"
    )
    for name, runs in variants.items():
        accuracies = list(map(last_ten, runs))
        gains = ", ".join(f"{100 * (own - level):+.1f}" for own, level in zip(accuracies, levels, strict=True))
        root = fmean(run.rounds[-1]["root_up_bytes"] or run.summary["up_bytes"] for run in runs)
        rounds = fmean(map(rounds_to, runs, levels))
        print_row(name, rate(runs), f"{fmean(accuracies):.1%}", gains, f"{rounds:.0f}", f"{root / 1e6:,.0f} MB")


def balance(arguments: argparse.Namespace) -> None:
    variants = reported_runs("balance", arguments)
    print_row("Clusters", "Balanced (rate)", "Random (rate)", "Points gained, with a 95% interval")
    for name in dict.fromkeys(variant.partition(", ")[2] for variant in variants):
        pair = [variants[f"{kind}, {name}"] for kind in ("balanced", "random")]
        gains = [100 * (last_ten(one) - last_ten(other)) for one, other in zip(*pair, strict=True)]
        margin = stats.sem(gains) * stats.t.ppf(0.975, len(gains) - 1)
        cells = (f"{fmean(map(last_ten, runs)):.1%} ({rate(runs)})" for runs in pair)
        print_row(name, *cells, f"{fmean(gains):+.1f} ± {margin:.1f}")


def rand_index(run: fedplat.Run, moved_share: float = 0.0) -> float:
    """Among the clients that have a cluster, or else of all in one. A client with no samples never gets one."""
    owners = {client: c["cluster"] for c in (run.clusters() or {}).get("clusters", ()) for client in c["members"]}
    clients = np.array(list(owners) or range(run.experiment["data"]["clients"]))
    moved = seeding.uniform(run.experiment["seed"], "drift", 0, clients) < moved_share
    groups = (clients + moved) % run.experiment["labels"]["groups"]
    return float(adjusted_rand_score(groups, [owners.get(client, -1) for client in clients]))


def own_accuracy(runs: Runs, key: str = "client_accuracy") -> float:
    return fmean(0.0 if run.summary["status"] == "diverged" else run.summary[key] for run in runs)


def similar(arguments: argparse.Namespace) -> None:
    print_row("Method", "Rate", "Adjusted Rand index", "Clients' accuracy", "Worst tenth")
    for name, runs in reported_runs("groups", arguments).items():
        indices = ", ".join(f"{rand_index(run):.2f}" for run in runs)
        print_row(name, rate(runs), indices, f"{own_accuracy(runs):.1%}", f"{own_accuracy(runs, 'worst_tenth'):.1%}")


def drift(arguments: argparse.Namespace) -> None:
    for name, runs in reported_runs("drift", arguments).items():
        for run in runs:
            before, *after = (line["client_accuracy"] for line in run.rounds[DRIFT_ROUND - 2 :])
            back = next((place + 1 for place, accuracy in enumerate(after) if accuracy >= before - 0.02), "no")
            noticed, moved = (sum(line[key] for line in run.rounds) for key in ("drifted", "moved"))
            print(
                f"{name}, rate {rate(runs)}: {before:.1%} before, {min(after):.1%} at worst, "
                f"{after[-1]:.1%} after 20 rounds; back in {back} rounds; {noticed} noticed, {moved} moved; "
                f"Rand index {rand_index(run, 0.25):.2f}"
            )


def similar_runs(settings: dict[str, Any], seeds: tuple[int, ...] = SEEDS) -> Iterator[fedplat.Run]:
    """`cluster-similar` on the workload `groups`, by default until its census. A run is gone once the next begins."""
    for seed in seeds:
        with tempfile.TemporaryDirectory() as out:
            overrides = {"rounds": 6, "strategy": "cluster-similar", "seed": seed, "output.report": False} | settings
            yield fedplat.simulate(Path(__file__).with_name("groups.toml"), overrides=overrides, out=out)


def found(run: fedplat.Run) -> str:
    clusters = run.rounds[-1]["clusters"]
    return f"{rand_index(run):.3f} ({clusters})" if run.experiment["labels"]["groups"] > 1 else f"({clusters})"


def census(arguments: argparse.Namespace) -> None:
    for run in similar_runs(MANY):
        print(
            f"{run.rounds[-1]['aggregated']:,} clients in {run.rounds[-1]['clusters']} clusters, Rand index "
            f"{rand_index(run):.3f}, in {run.rounds[-1]['wall_s'] - run.rounds[-2]['wall_s']:.0f} s; peak memory "
            f"{own_peak_mb():,.0f} MB"
        )


def skew(arguments: argparse.Namespace) -> None:
    print_row("Clients", "Groups", "Labels", "Rand index (clusters), by seed", "Comparing whole updates, seed 0")
    for size, groups, (name, partition) in itertools.product((MANY, {"data.clients": 100}), (4, 1), PARTITIONS.items()):
        settings = size | {"labels.groups": groups, "data.partition": partition}
        whole = similar_runs(settings | {"strategy.clustering.compare": "updates"}, SEEDS[:1])
        cells = (", ".join(map(found, runs)) for runs in (similar_runs(settings), whole))
        print_row(size["data.clients"], groups, name, *cells)


def gather(arguments: argparse.Namespace) -> None:
    """A census of only the round's cohort, which is too few to show the groups."""
    settings = MANY | {"rounds": 40, "clients_per_round": 20, "strategy.clustering.census": 20}
    print_row("Labels", "gather", "Rand index (clusters), by seed")
    for name, most in itertools.product(list(PARTITIONS)[:2], (0, 5000)):
        runs = similar_runs(settings | {"data.partition": PARTITIONS[name], "strategy.clustering.gather": most})
        print_row(name, most, ", ".join(map(found, runs)))


def gain(arguments: argparse.Namespace) -> None:
    """What the clusters are worth to 5,000 clients, and what they cost, at the workload's own rate."""
    settings = MANY | {"rounds": 100, "evaluate.every": 100}
    known = [list(range(group, MANY["data.clients"], 4)) for group in range(4)]
    variants: dict[str, dict[str, Any]] = {
        "one model": {"strategy": "fedavg"},
        "cluster-similar": {},
        "knowing the groups": {"strategy.clustering.known": known},
    }
    print_row("Labels", "Method", "Clients' accuracy", "Upload")
    for labels, (name, own) in itertools.product(list(PARTITIONS)[:2], variants.items()):
        for run in similar_runs(settings | own | {"data.partition": PARTITIONS[labels]}, SEEDS[:1]):
            print_row(labels, name, f"{run.summary['client_accuracy']:.1%}", f"{run.summary['up_bytes'] / 1e9:.1f} GB")


def edges(arguments: argparse.Namespace) -> None:
    experiment = {"rounds": 5, "data.clients": 6, "strategy.clustering": "edges", "engine.threads": 1}
    with tempfile.TemporaryDirectory() as out:
        real = fedplat.launch(experiment, overrides={"deploy.edges": True}, out=f"{out}/real").state_dict()
        for engine in ("sequential", "batched"):
            simulated = fedplat.simulate(
                experiment, overrides={"engine.kind": engine}, out=f"{out}/{engine}"
            ).state_dict()
            gap = max(float((real[name] - value).abs().max()) for name, value in simulated.items())
            print(f"2 edges and 6 clients against the {engine} engine: the largest difference in a weight is {gap:.2g}")


if __name__ == "__main__":
    every = (census, skew, gather, gain, edges, similar, drift, balanced, balance)
    measures = {measure.__name__: measure for measure in every}
    parser = options(__doc__)
    parser.add_argument("--only", action="append", choices=list(measures))
    chosen = parser.parse_args()
    for name in chosen.only or measures:
        print(f"== {name}", flush=True)
        measures[name](chosen)
