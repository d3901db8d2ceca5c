"""Clustering: balanced clusters on skewed labels, similar clusters on conflicting labels, drift, scale and real edges.

All of it takes about half an hour on 2 cores. `census` needs Linux.
"""

from __future__ import annotations

import argparse
import tempfile
from statistics import fmean

import numpy as np
from peaks import own_peak_mb
from sklearn.metrics import adjusted_rand_score
from sweep import Method, Runs, best, options, print_row, sweep

import fedplat
from fedplat.core import seeding

DRIFT_ROUND = 31


def last_ten(run: fedplat.Run) -> float:
    """The mean accuracy of the last ten rounds."""
    return 0.0 if run.summary["status"] == "diverged" else fmean(line["accuracy"] for line in run.rounds[-10:])


def rounds_to(run: fedplat.Run, accuracy: float) -> float:
    """Until the mean of the last five rounds is there, so that one lucky round does not count."""
    means = np.convolve([line["accuracy"] for line in run.rounds], np.ones(5) / 5, "valid")
    return next((place + 5 for place, mean in enumerate(means) if mean >= accuracy), np.inf)


def balanced(arguments: argparse.Namespace) -> None:
    rates, small = (0.05, 0.1, 0.2), {"strategy.clustering.clusters": 10}
    methods = {
        "fedavg": Method({}, rates),
        "cluster-balanced": Method({"strategy": "cluster-balanced"}, rates),
        "cluster-random": Method({"strategy": "cluster-random"}, rates),
        "fedavg, 3 epochs": Method({"train.epochs": 3}, rates),
        "fedavg, 180 rounds": Method({"rounds": 180}, rates),
        "cluster-balanced, 10 clusters": Method({"strategy": "cluster-balanced"} | small, (0.1,)),
        "cluster-random, 10 clusters": Method({"strategy": "cluster-random"} | small, (0.1,)),
    }
    results = sweep("label-skew.toml", methods, arguments)
    chosen = {name: best(by_rate, lambda runs: -fmean(map(last_ten, runs))) for name, by_rate in results.items()}
    levels = list(map(last_ten, chosen["fedavg"][1]))
    print_row(
        "Method", "Rate", "Last 10 rounds", "Against fedavg, by seed", "Rounds to fedavg's accuracy", "To the root"
    )
    for name, (rate, runs) in chosen.items():
        accuracies = list(map(last_ten, runs))
        gains = ", ".join(f"{100 * (own - level):+.1f}" for own, level in zip(accuracies, levels, strict=True))
        root = fmean(run.rounds[-1]["root_up_bytes"] or run.summary["up_bytes"] for run in runs)
        rounds = fmean(map(rounds_to, runs, levels))
        print_row(name, rate, f"{fmean(accuracies):.1%}", gains, f"{rounds:.0f}", f"{root / 1e6:,.0f} MB")


def rand_index(run: fedplat.Run, moved_share: float = 0.0) -> float:
    owners = {client: c["cluster"] for c in (run.clusters() or {}).get("clusters", ()) for client in c["members"]}
    clients = np.arange(run.experiment["data"]["clients"])
    moved = seeding.uniform(run.experiment["seed"], "drift", 0, clients) < moved_share
    return float(adjusted_rand_score((clients + moved) % 4, [owners.get(client, -1) for client in clients]))


def own_accuracy(runs: Runs, key: str = "client_accuracy") -> float:
    return fmean(0.0 if run.summary["status"] == "diverged" else run.summary[key] for run in runs)


def similar(arguments: argparse.Namespace) -> None:
    known = [list(range(group, 100, 4)) for group in range(4)]
    methods = {
        "one model": Method({}),
        "cluster-similar": Method({"strategy": "cluster-similar"}),
        "knowing the groups": Method({"strategy": "cluster-similar", "strategy.clustering.known": known}),
    }
    print_row("Method", "Rate", "Adjusted Rand index", "Clients' accuracy", "Worst tenth")
    for name, by_rate in sweep("groups.toml", methods, arguments).items():
        rate, runs = best(by_rate, lambda runs: -own_accuracy(runs))
        indices = ", ".join(f"{rand_index(run):.2f}" for run in runs)
        print_row(name, rate, indices, f"{own_accuracy(runs):.1%}", f"{own_accuracy(runs, 'worst_tenth'):.1%}")


def drift(arguments: argparse.Namespace) -> None:
    """At the rate that is best for `similar`."""
    settings = {"strategy": "cluster-similar", "rounds": DRIFT_ROUND + 19, "evaluate.every": 1}
    settings["labels.drift"] = [{"round": DRIFT_ROUND, "share": 0.25}]
    methods = {
        "drift": Method(settings, (0.2,)),
        "drift, not watched": Method(settings | {"strategy.clustering.drift_factor": "none"}, (0.2,)),
    }
    for name, by_rate in sweep("groups.toml", methods, arguments).items():
        for run in by_rate[0.2]:
            before, *after = (line["client_accuracy"] for line in run.rounds[DRIFT_ROUND - 2 :])
            back = next((place + 1 for place, accuracy in enumerate(after) if accuracy >= before - 0.02), "no")
            noticed, moved = (sum(line[key] for line in run.rounds) for key in ("drifted", "moved"))
            print(
                f"{name}: {before:.1%} before, {min(after):.1%} at worst, {after[-1]:.1%} after 20 rounds; "
                f"back in {back} rounds; {noticed} noticed, {moved} moved; Rand index {rand_index(run, 0.25):.2f}"
            )


def census(arguments: argparse.Namespace) -> None:
    settings = {"rounds": 6, "data.clients": 5000, "clients_per_round": 100, "strategy": "cluster-similar"}
    with tempfile.TemporaryDirectory() as out:
        run = fedplat.simulate(__file__.replace("clusters.py", "groups.toml"), overrides=settings, out=out)
        print(
            f"{run.rounds[-1]['aggregated']:,} clients in {run.rounds[-1]['clusters']} clusters, Rand index "
            f"{rand_index(run):.2f}, in {run.rounds[-1]['wall_s'] - run.rounds[-2]['wall_s']:.0f} s; peak memory "
            f"{own_peak_mb():,.0f} MB"
        )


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
    measures = {measure.__name__: measure for measure in (census, edges, similar, drift, balanced)}
    parser = options(__doc__, "clusters")
    parser.add_argument("--only", action="append", choices=list(measures))
    chosen = parser.parse_args()
    for name in chosen.only or measures:
        print(f"== {name}", flush=True)
        measures[name](chosen)
