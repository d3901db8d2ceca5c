"""Whether a recipe learns what only slow devices hold, and whether it overtrains a few small sites.

The second needs public data that fedplat does not ship:
  --heart DIR   the four processed files of the UCI Heart Disease data (Janosi, Steinbrunn, Pfisterer and Detrano, 1988)
"""

from __future__ import annotations

import argparse
import functools
import logging
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from own_data import COLUMNS
from suite_runs import print_row
from torch import nn

import fedplat
from fedplat.data import downloads
from fedplat.data.readers import idx

CLIENTS, ROUNDS, SCORED_ROUNDS, SEEDS = 200, 80, 10, (0, 1, 2)
QUIET = {"engine.threads": 1, "output.report": False}
YOGI = {"kind": "yogi", "lr": 0.007, "beta_1": 0.7, "tau": 3e-4}
OURS = {"fedavg": "fedavg", "amble": "amble", "fedplat": "fedplat"}
RIVALS = {
    "overselect": "overselect",
    "oort": "oort",
    "oort with Yogi": {"preset": "oort", "optimizer": YOGI},
    "fedbuff": "fedbuff",
    "power-of-choice": "power-of-choice",
    "amble with the plain mean": {"preset": "amble", "aggregator": "mean"},
}


class Fleet(NamedTuple):
    """So many clients are slow, by this factor, and they alone hold these classes."""

    slow: int
    classes: tuple[int, ...]
    factor: float = 8
    up_mbps: float = 32


FLEETS = [
    Fleet(60, (0, 4, 7)),
    Fleet(20, (1, 8)),
    Fleet(40, (3, 6, 9)),
    Fleet(100, (0, 2, 5, 7, 8)),
    Fleet(130, (1, 2, 3, 4, 5, 6)),
    Fleet(60, (0, 4, 7), factor=60),
    Fleet(60, (0, 4, 7), factor=1, up_mbps=0.15),
]


@functools.cache
def fashion_mnist() -> list[tuple[torch.Tensor, torch.Tensor]]:
    pairs = idx.read_folder(downloads.locate(downloads.FASHION_MNIST, None), 10)
    return [(torch.tensor(images).flatten(1) / 255, torch.tensor(labels)) for images, labels in pairs]


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))


def simulate(settings: dict, **arguments: object) -> fedplat.Run:
    logging.getLogger("fedplat").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        return fedplat.simulate(QUIET | settings, out=Path(folder, "run"), **arguments)


def slow_classes(fleet: Fleet, strategy: str | dict, seed: int) -> tuple[float, float, float]:
    """The mean accuracy of the last rounds, overall and on the slow devices' classes, and the clock."""
    (inputs, labels), (test_inputs, test_labels) = fashion_mnist()
    rng, is_slow = np.random.default_rng(seed), np.isin(labels, fleet.classes)
    groups = ((np.flatnonzero(is_slow), fleet.slow), (np.flatnonzero(~is_slow), CLIENTS - fleet.slow))
    data = [
        (inputs[own], labels[own]) for rows, count in groups for own in np.array_split(rng.permutation(rows), count)
    ]
    slow = {"step_ms": 30 * fleet.factor, "sample_ms": 3 * fleet.factor, "up_mbps": fleet.up_mbps}
    devices = [
        {"name": "slow", "clients": list(range(fleet.slow)), **slow},
        {"name": "fast", "clients": list(range(fleet.slow, CLIENTS)), "step_ms": 30, "sample_ms": 3},
    ]
    scorer, scores = network(), []

    def score(info: fedplat.Round) -> None:
        if info.round > ROUNDS - SCORED_ROUNDS:
            scorer.load_state_dict(info.state_dict())
            right = (scorer(test_inputs).argmax(1) == test_labels).numpy()
            scores.append((right.mean(), right[np.isin(test_labels, fleet.classes)].mean()))

    settings = {"seed": seed, "rounds": ROUNDS, "clients_per_round": 20, "strategy": strategy}
    settings["fleet"] = {"devices": devices, "speed_spread": 0.3}
    run = simulate(settings, model=network, data=data, on_round=score)
    return *np.mean(scores, 0), run.summary["clock_s"]


def hospitals(folder: Path, strategy: str, seed: int) -> list[float]:
    """The held-out loss after 20, 50 and 100 rounds."""
    classes = {"healthy": [0], "disease": [1, 2, 3, 4]}
    data = {"kind": "table", "path": folder, "columns": COLUMNS, "label": "num", "classes": classes}
    run = simulate({"seed": seed, "rounds": 100, "data": data, "model": "mlp", "fleet": "mixed", "strategy": strategy})
    return [run.rounds[round - 1]["loss"] for round in (20, 50, 100)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--heart", type=Path)
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args()
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as pool:

        def over_seeds(function: object, *given: object) -> list:
            return [pool.submit(function, *given, seed) for seed in SEEDS]

        jobs = {
            (fleet, name): over_seeds(slow_classes, fleet, strategy)
            for fleet in FLEETS
            for name, strategy in (OURS | RIVALS if fleet == FLEETS[0] else OURS).items()
        }
        means = {key: np.mean([job.result() for job in own], 0) for key, own in jobs.items()}
        print_row(
            "Slow clients", "Their classes", "Slower by", "Uplink", "Recipe", "Accuracy", "On those", "Clock", "Share"
        )
        for (fleet, name), (overall, on_slow, clock_s) in means.items():
            share = clock_s / means[fleet, "fedavg"][2]
            print_row(*fleet, name, f"{overall:.1%}", f"{on_slow:.1%}", f"{clock_s:,.0f} s", f"{share:.2f}")
        if arguments.heart:
            losses = {name: [job.result() for job in over_seeds(hospitals, arguments.heart, name)] for name in OURS}
            print_row("Recipe", "Loss at 20, 50 and 100 rounds", "Over FedAvg's", "The worst of any seed")
            for name, own in losses.items():
                ratios = np.divide(own, losses["fedavg"])
                print_row(name, np.mean(own, 0).round(3), ratios.mean(0).round(2), f"{ratios.max():.2f}")


if __name__ == "__main__":
    main()
