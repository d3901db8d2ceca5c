"""Clustering: balanced clusters on skewed labels, similar clusters on conflicting labels, drift, scale and real edges.

The first three run the suites `label-skew`, `groups` and `drift`, and add to their tables. `census` needs Linux.
"""

from __future__ import annotations

import argparse
import tempfile
from statistics import fmean

import numpy as np
from peaks import own_peak_mb
from sklearn.metrics import adjusted_rand_score
from suite_runs import Runs, last_ten, options, print_row, rate, reported_runs

import fedplat
from fedplat.core import seeding

DRIFT_ROUND = 31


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


def rand_index(run: fedplat.Run, moved_share: float = 0.0) -> float:
    owners = {client: c["cluster"] for c in (run.clusters() or {}).get("clusters", ()) for client in c["members"]}
    clients = np.arange(run.experiment["data"]["clients"])
    moved = seeding.uniform(run.experiment["seed"], "drift", 0, clients) < moved_share
    return float(adjusted_rand_score((clients + moved) % 4, [owners.get(client, -1) for client in clients]))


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
    parser = options(__doc__)
    parser.add_argument("--only", action="append", choices=list(measures))
    chosen = parser.parse_args()
    for name in chosen.only or measures:
        print(f"== {name}", flush=True)
        measures[name](chosen)
