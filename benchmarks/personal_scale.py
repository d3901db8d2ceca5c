"""What a round of a personal recipe costs against one of FedAvg, with 10,000 clients.

The recipes take turns, each in a new process. A round's time is processor time, as a mean over all rounds but the
first. So it includes checkpoints and the spilling of clients' state, but no waiting for the disk. It needs Linux.
"""

from __future__ import annotations

import argparse
import logging
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from peaks import own_peak_mb

import fedplat
from fedplat.config.merge import parse_assignments

#: No samples are held out, so every recipe trains on the same ones as FedAvg does by default.
SETTINGS = {
    "data.clients": 10_000,
    "clients_per_round": 100,
    "evaluate": {"every": 0, "holdout": 0.0},
    "engine": {"threads": 1, "device": "cpu"},
}
_FASHION = {"data.kind": "fashion-mnist", "train.batch_size": 10}
WORKLOADS = {
    "synthetic": {"data.kind": "synthetic", "model": "mlp", "train.lr": 0.01},
    # Each client has six images, so a task is a single step.
    "fashion-lenet": _FASHION | {"model": "lenet"},
    "fashion-mlp": _FASHION | {"model": "mlp"},
}
RECIPES = ("fedavg", "fedper", "ditto")


class Measured(NamedTuple):
    cpu_s: float
    peak_mb: float
    disk_mb: float


def measure(settings: dict[str, object]) -> Measured:
    logging.disable(logging.WARNING)
    laps = []

    def lap(info: fedplat.Round) -> None:
        laps.append(time.process_time())
        # The last round would be evaluated.
        if info.round == settings["rounds"]:
            raise KeyboardInterrupt

    with tempfile.TemporaryDirectory() as folder:
        with suppress(KeyboardInterrupt):
            fedplat.simulate(overrides=settings | {"rounds": 10**6}, out=folder, on_round=lap)
        disk_mb = sum(path.stat().st_size for path in Path(folder).glob("feedback/*/*")) / 1e6
    return Measured((laps[-1] - laps[0]) / (len(laps) - 1), own_peak_mb(), disk_mb)


def compare(settings: dict[str, object], repeats: int) -> None:
    turns = [settings | {"strategy": recipe} for recipe in RECIPES]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = list(pool.map(measure, turns * repeats))
    medians = [
        Measured(*map(statistics.median, zip(*runs[first :: len(turns)], strict=True))) for first in range(len(turns))
    ]
    for recipe, found in zip(RECIPES, medians, strict=True):
        print(
            f"  {recipe}: {1e3 * found.cpu_s:,.1f} ms a round, {found.cpu_s / medians[0].cpu_s:.2f}x; "
            f"at most {found.peak_mb:,.0f} MB of memory; {found.disk_mb:,.0f} MB of state on disk",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    for name in arguments.only:
        print(name)
        own = {"rounds": arguments.rounds} | parse_assignments(arguments.set)
        compare(SETTINGS | WORKLOADS[name] | own, arguments.repeats)
