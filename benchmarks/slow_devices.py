"""Whether a recipe learns what only slow devices hold, and whether it overtrains a few small sites.

The second needs public data that fedplat does not ship:
  --heart DIR   the four processed files of the UCI Heart Disease data (Janosi, Steinbrunn, Pfisterer and Detrano, 1988)
"""

from __future__ import annotations

import argparse
import functools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from own_data import COLUMNS
from suite_runs import YOGI, print_row, simulate, workers
from torch import nn

import fedplat
from fedplat.data import downloads
from fedplat.data.readers import idx

CLIENTS, ROUNDS, SCORED_ROUNDS, SEEDS = 200, 80, 10, (0, 1, 2)
#: A round of fedplat has about a third of the work.
OUR_ROUNDS = 3 * ROUNDS
OURS = {"fedavg": "fedavg", "amble": "amble", "fedplat": "fedplat"}
RIVALS = {
    "fedavg with Yogi": {"optimizer": YOGI},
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


def slow_classes(fleet: Fleet, strategy: str | dict, seed: int) -> np.ndarray:
    """For each round: the last ten's accuracy, overall and on the slow devices' classes, and the clock."""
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
    scorer, scores, lines = network(), [], []

    def score(info: fedplat.Round) -> None:
        scorer.load_state_dict(info.state_dict())
        right = (scorer(test_inputs).argmax(1) == test_labels).numpy()
        scores.append((right.mean(), right[np.isin(test_labels, fleet.classes)].mean()))
        lines.append((*np.mean(scores[-SCORED_ROUNDS:], 0), info.clock_s))

    settings = {
        "seed": seed,
        "rounds": OUR_ROUNDS if strategy == "fedplat" else ROUNDS,
        "clients_per_round": 20,
        "strategy": strategy,
    }
    settings["fleet"] = {"devices": devices, "speed_spread": 0.3, "codec_ns": 25}
    simulate(settings, model=network, data=data, on_round=score)
    return np.array(lines)


def race(theirs: list[np.ndarray], ours: list[np.ndarray]) -> None:
    """To the final accuracy of FedAvg with Yogi, less one point."""
    target = np.mean([lines[-1, 0] for lines in theirs]) - 0.01
    their_s, our_s = (
        [lines[lines[:, 0] >= target, 2].min(initial=math.inf) for lines in runs] for runs in (theirs, ours)
    )
    print(f"To {target:.1%}, FedAvg with Yogi takes {np.round(their_s)} s and fedplat {np.round(our_s)} s: ", end="")
    print(f"{np.mean(their_s) / np.mean(our_s):.1f}x sooner.")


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
    parser.add_argument("--fleets", type=int, default=len(FLEETS), help="run only the first so many")
    arguments = parser.parse_args()
    with workers(arguments.processes) as pool:

        def over_seeds(function: object, *given: object) -> list:
            return [pool.submit(function, *given, seed) for seed in SEEDS]

        jobs = {
            (fleet, name): over_seeds(slow_classes, fleet, strategy)
            for fleet in FLEETS[: arguments.fleets]
            for name, strategy in (OURS | RIVALS if fleet == FLEETS[0] else OURS).items()
        }
        means = {key: np.mean([job.result()[-1] for job in own], 0) for key, own in jobs.items()}
        print_row(
            "Slow clients", "Their classes", "Slower by", "Uplink", "Recipe", "Accuracy", "On those", "Clock", "Share"
        )
        for (fleet, name), (overall, on_slow, clock_s) in means.items():
            share = clock_s / means[fleet, "fedavg"][2]
            print_row(*fleet, name, f"{overall:.1%}", f"{on_slow:.1%}", f"{clock_s:,.0f} s", f"{share:.2f}")
        race(*([job.result() for job in jobs[FLEETS[0], name]] for name in ("fedavg with Yogi", "fedplat")))
        if arguments.heart:
            losses = {name: [job.result() for job in over_seeds(hospitals, arguments.heart, name)] for name in OURS}
            print_row("Recipe", "Loss at 20, 50 and 100 rounds", "Over FedAvg's", "The worst of any seed")
            for name, own in losses.items():
                ratios = np.divide(own, losses["fedavg"])
                print_row(name, np.mean(own, 0).round(3), ratios.mean(0).round(2), f"{ratios.max():.2f}")


if __name__ == "__main__":
    main()
