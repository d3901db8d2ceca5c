"""The small-devices workload: a tenth of the devices hold the model, three tenths half its width, the rest a quarter.

Each method trains until the same time on the simulated clock, with the server optimiser of `fedplat`. Its rate is the
best on another seed.
"""

from __future__ import annotations

import argparse
from functools import partial

import numpy as np
from suite_runs import YOGI, print_row, simulate, workers
from torch import nn

import fedplat

#: The first convolution's channels. FedAvg's CNN has 32, which takes four times as long to simulate.
CHANNELS = 16
RATES, TUNING_SEED = (0.03, 0.1), 100
#: Each has no room for the next wider model. Their speeds are 16 : 4 : 1.
DEVICES = [
    {"name": "large", "share": 0.1, "memory_mb": 8, "gflops": 1.6, "step_ms": 1, "codec_ns": 6},
    {"name": "medium", "share": 0.3, "memory_mb": 1.9, "gflops": 0.4, "step_ms": 4, "codec_ns": 25},
    {"name": "small", "share": 0.6, "memory_mb": 0.53, "gflops": 0.1, "step_ms": 16, "codec_ns": 100},
]
SETTINGS = {
    "rounds": 10**5,
    "clients_per_round": 20,
    "data": {"kind": "fashion-mnist", "clients": 100, "partition": {"kind": "dirichlet", "alpha": 0.5}},
    "train.batch_size": 8,
    "fleet.devices": DEVICES,
    "evaluate.every": 0,
}
#: Each method's width and recipe. Under FedAvg, only the devices that can hold the model train.
METHODS = {
    "the narrowest model for all": (0.25, "fedavg"),
    "the whole model without the weak devices": (1, "fedavg"),
    "heterofl": (1, "heterofl"),
    "fedrolex": (1, "fedrolex"),
    "fedplat": (1, "fedplat"),
}


def cnn(channels: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, channels, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(channels, 2 * channels, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * channels, 16 * channels), nn.ReLU(), nn.Linear(16 * channels, 10)),
    )


def accuracy(method: str, clock_s: float, lr: float, seed: int) -> float:
    """After the first round that ends at `clock_s` or later."""
    width, recipe = METHODS[method]
    settings = SETTINGS | {"seed": seed, "train.lr": lr, "strategy": {"preset": recipe, "optimizer": YOGI}}

    def stop(info: fedplat.Round) -> None:
        if info.clock_s >= clock_s:
            info.stop()

    try:
        return simulate(settings, model=lambda: cnn(round(CHANNELS * width)), on_round=stop).summary["accuracy"]
    except fedplat.DivergedError:
        return 0.0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clock", type=float, default=200.0, metavar="SECONDS")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args()
    print_row("Method", "Rate", "Accuracy", "By seed")
    with workers(arguments.processes) as pool:
        for name in METHODS:
            run = partial(accuracy, name, arguments.clock)
            rate = RATES[np.argmax(list(pool.map(run, RATES, [TUNING_SEED] * len(RATES))))]
            found = list(pool.map(run, [rate] * arguments.seeds, range(arguments.seeds)))
            print_row(name, rate, f"{np.mean(found):.1%}", ", ".join(f"{own:.1%}" for own in found))
