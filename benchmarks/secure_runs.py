"""Simulated runs with secure aggregation, beside the same runs without it.

python benchmarks/secure_runs.py bytes stragglers privacy speed
"""

from __future__ import annotations

import argparse
import logging
import tempfile
from pathlib import Path
from statistics import fmean, median

import numpy as np
from suite_runs import QUIET, workers

import fedplat

HERE = Path(__file__).parent
SEEDS, TUNING_SEEDS = (0, 1, 2), (100,)


def run(workload: str, settings: dict, seed: int) -> fedplat.Run:
    logging.getLogger("fedplat").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        return fedplat.simulate(HERE / workload, overrides=QUIET | settings | {"seed": seed}, out=Path(folder, "run"))


def runs(pool, workload: str, settings: dict, seeds=SEEDS) -> list[fedplat.Run]:
    return list(pool.map(run, [workload] * len(seeds), [settings] * len(seeds), seeds))


def mean(found: list[fedplat.Run], key: str) -> float:
    return fmean(np.inf if one.summary[key] is None else one.summary[key] for one in found)


def voids(found: list[fedplat.Run]) -> str:
    rounds = [record for one in found for record in one.rounds]
    return f"{sum(bool(record.get('void')) for record in rounds)} of {len(rounds)} rounds void"


def bytes(pool) -> None:
    """Sixty rounds, and the upload until the accuracy first reaches 80%."""
    settings = {"rounds": 60, "evaluate.stop_at_target": False}
    names = ("fedavg", "secure", "secure-compressed")
    found = {name: runs(pool, "bytes.toml", settings | {"strategy.preset": name}) for name in names}
    for name, own in found.items():
        share = mean(own, "up_bytes") / mean(found["fedavg"], "up_bytes")
        gain = mean(found["fedavg"], "up_bytes_to_target") / mean(own, "up_bytes_to_target")
        print(
            f"{name}: {mean(own, 'accuracy'):.2%} after 60 rounds, with {share:.1%} of the upload and "
            f"{mean(own, 'down_bytes') / 1e6:,.0f} MB down; to 80% {mean(own, 'up_bytes_to_target') / 1e6:,.1f} MB, "
            f"{gain:.1f}x fewer, in {mean(own, 'time_to_target_s'):,.0f} s; {voids(own)}"
        )


def stragglers(pool) -> None:
    """Each variant takes the best of three rates, on another seed."""
    sketched = {"kind": "masks", "rank": 4, "bits": 8}
    variants = {
        "fedavg": {"strategy.preset": "fedavg"},
        "amble": {"strategy.preset": "amble"},
        "amble, secure": {"strategy.preset": "amble", "strategy.secure": True},
        "amble, secure and compressed": {"strategy.preset": "amble", "strategy.secure": sketched},
    }
    times = {}
    for name, settings in variants.items():
        tried = {
            lr: pool.submit(run, "stragglers.toml", settings | {"train.lr": lr}, *TUNING_SEEDS)
            for lr in (0.1, 0.2, 0.4)
        }
        lr = min(tried, key=lambda lr: mean([tried[lr].result()], "time_to_target_s"))
        own = runs(pool, "stragglers.toml", settings | {"train.lr": lr})
        times[name] = mean(own, "time_to_target_s")
        print(f"{name}, lr {lr}: {times[name]:.1f} s to 80%, {times['fedavg'] / times[name]:.1f}x sooner; {voids(own)}")


def privacy(pool) -> None:
    """A linear model on 500 clients, to an epsilon of 4. Each way takes the best of five bounds, on another seed."""
    common = {"data.clients": 500, "model": {"kind": "linear"}, "privacy.target_epsilon": 4.0, "fleet": "uniform"}
    common |= {"evaluate.stop_at_target": False}
    for cohort, rounds in ((500, 10), (100, 50)):
        for name, secure in {
            "central": False,
            "distributed": True,
            "distributed, for no dropouts or colluders": {"kind": "masks", "dropouts": 0.0, "colluders": 0.0},
        }.items():
            settings = common | {"clients_per_round": cohort, "rounds": rounds, "strategy.secure": secure}
            tried = {
                clip: pool.submit(run, "bytes.toml", settings | {"privacy.clip": clip}, *TUNING_SEEDS)
                for clip in (0.25, 0.5, 1.0, 2.0, 4.0)
            }
            clip = max(tried, key=lambda clip: tried[clip].result().summary["accuracy"])
            own = runs(pool, "bytes.toml", settings | {"privacy.clip": clip})
            print(
                f"{cohort} clients in each of {rounds} rounds, {name}: {mean(own, 'accuracy'):.2%} at epsilon "
                f"{mean(own, 'epsilon'):.2f}, with noise {own[0].experiment['privacy']['noise']} and clip {clip}"
            )


def speed(pool) -> None:
    """The median wall time of a round with no evaluation, in runs that take turns on one core."""
    common = {"rounds": 8, "evaluate.every": 0, "evaluate.stop_at_target": False, "evaluate.target_accuracy": "none"}
    for name, workload, model in [("bytes", "bytes.toml", {})] + [
        (f"speed, {kind}", "speed.toml", {"model.kind": kind}) for kind in ("mlp", "lenet")
    ]:
        times = {False: [], True: []}
        for seed in SEEDS:
            for secure, own in times.items():
                found = run(workload, common | model | {"strategy.secure": secure}, seed)
                own += np.diff([record["wall_s"] for record in found.rounds])[1:-1].tolist()
        plain_s, secure_s = map(median, times.values())
        print(f"{name}: {plain_s * 1e3:.0f} ms plain and {secure_s * 1e3:.0f} ms secure: {secure_s / plain_s:.2f}x")


def main() -> None:
    measures = {measure.__name__: measure for measure in (bytes, stragglers, privacy, speed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measures", nargs="+", choices=measures)
    names = parser.parse_args().measures
    with workers(2) as pool:
        for name in names:
            measures[name](pool)


if __name__ == "__main__":
    main()
