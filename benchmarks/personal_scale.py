"""What a round of a personal recipe costs against one of FedAvg, with 10,000 clients.

The recipes take turns, each in a new process. A round's time is processor time, as a mean over all rounds but the
first. So it includes checkpoints and the spilling of clients' state, but no waiting for the disk. It needs Linux.
The floor is what it takes only to keep a model for each of a round's clients, with no training and no fedplat.
"""

from __future__ import annotations

import argparse
import itertools
import logging
import multiprocessing
import statistics
import tempfile
import time
import zlib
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
    #: Of one client's state.
    state_bytes: float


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
        sizes = [path.stat().st_size for path in Path(folder).glob("feedback/*/*")]
    return Measured((laps[-1] - laps[0]) / (len(laps) - 1), own_peak_mb(), sum(sizes) / 1e6, max(sizes, default=0))


def floor(state_bytes: int, clients: int, rounds: int = 5) -> list[float]:
    """A round's processor time to copy each client's state into new memory, to checksum it, and to write it."""
    model, laps = bytes(range(256)) * (state_bytes // 256), [time.process_time()]
    states = [bytearray(model) for _ in range(clients * rounds)]
    laps.append(time.process_time())
    for state in states:
        zlib.crc32(state)
    laps.append(time.process_time())
    with tempfile.TemporaryDirectory() as folder:
        for number, state in enumerate(states):
            Path(folder, str(number)).write_bytes(state)
        laps.append(time.process_time())
    return [(end - start) / rounds for start, end in itertools.pairwise(laps)]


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
    copy_s, checksum_s, write_s = floor(int(medians[-1].state_bytes), int(str(settings["clients_per_round"])))
    print(f"  floor: {1e3 * copy_s:.1f} ms to copy, {1e3 * checksum_s:.1f} to checksum, {1e3 * write_s:.1f} to write")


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
