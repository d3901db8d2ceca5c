"""Two Ray workers against one core on `cnn` of common-models, and what each worker costs the driver.

It needs Linux, two cores to itself and the extra `ray`, and takes under 2 minutes. It exits with 1 if a run on Ray
differs from the run on one core in its cohorts, its clock or its weights.
"""

from __future__ import annotations

import argparse
import itertools
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from common_networks import cnn

import fedplat
from fedplat.config.load import Layer, resolve

CLIENTS, SAMPLES, COHORT = 100, 60, 20
EXPERIMENT = {
    "clients_per_round": COHORT,
    "train": {"batch_size": 10, "epochs": 1, "lr": 0.05},
    "strategy": {"preset": "fedavg"},
    "evaluate": {"every": 0},
    "engine": {"threads": 1, "device": "cpu"},
    "output": {"report": False, "checkpoint_every": 10**6},
}
TARGET, WORKERS, LINK_GBITS = 1.6, (1, 2, 4), 10
#: Training amplifies rounding, so the weights are compared after the first round, against how far it moved them.
MOST_GAP = 0.01
CORES = sorted(os.sched_getaffinity(0))[:2]


class Timed(NamedTuple):
    #: The median round's wall time, and the processor time that this process spent in it.
    round_s: float
    driver_s: float
    #: Each task's round, client and outcome, and each round's clock.
    course: tuple[list[object], list[float]]
    first: torch.Tensor
    last: torch.Tensor


def flat(state: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.flatten() for tensor in state.values()])


def fashion_clients() -> list[tuple[torch.Tensor, torch.Tensor]]:
    experiment = resolve([Layer.of({"data": {"kind": "fashion-mnist", "clients": 1000, "partition": "iid"}})])
    pool, shards = experiment.data.load(0, experiment.reading).shards(list(range(CLIENTS)))
    return [pool.take(rows[:SAMPLES]) for rows in shards]


@contextmanager
def on_cores(cores: list[int]) -> Iterator[None]:
    """Ray's processes inherit them."""
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, CORES)


def timed(model: torch.nn.Module, data: list[tuple[torch.Tensor, torch.Tensor]], rounds: int, workers: int) -> Timed:
    """With no workers, in this process and on one core."""
    marks, first = [], []

    def lap(info: fedplat.Round) -> None:
        if info.round == 1:
            first.append(flat(info.state_dict()))
        marks.append((time.perf_counter(), time.process_time()))

    overrides = {"rounds": rounds} | ({"engine.ray": "local", "engine.ray_workers": workers} if workers else {})
    with tempfile.TemporaryDirectory() as folder, on_cores(CORES if workers else CORES[:1]):
        arguments = {"model": model, "data": data, "test_data": data[0], "out": Path(folder, "run"), "on_round": lap}
        run = fedplat.simulate(EXPERIMENT, overrides=overrides, **arguments)
        tasks = [(task["round"], task["client"], task["outcome"]) for task in run.tasks()]
        course, last = (tasks, [line["clock_s"] for line in run.rounds]), flat(run.state_dict())
    # The first round warms up, and the last is evaluated.
    laps = [(b[0] - a[0], b[1] - a[1]) for a, b in itertools.pairwise(marks[:-1])]
    round_s, driver_s = map(statistics.median, zip(*laps, strict=True))
    return Timed(round_s, driver_s, course, first[0], last)


def scaling(alone_s: float, fixed_s: float, each_s: float) -> str:
    """A round on W workers is taken to last alone_s / W + fixed_s + W each_s, as if all had whole cores."""
    best = math.sqrt(alone_s / each_s)
    gain = max(
        alone_s / (alone_s * math.ceil(COHORT / w) / COHORT + fixed_s + w * each_s) for w in range(1, COHORT + 1)
    )
    return (
        f"one more worker stops paying at about {best:.0f}, or at {best * math.sqrt(50):.0f} with 1,000 clients a "
        f"round; a cohort of {COHORT} gains at most {gain:.1f}x"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11, help="at least 3")
    rounds = max(parser.parse_args().rounds, 3)
    torch.manual_seed(0)
    model, data = cnn(), fashion_clients()
    start, alone = flat(model.state_dict()), timed(model, data, rounds, 0)
    print(f"one core, without Ray: {alone.round_s * 1e3:.0f} ms a round", flush=True)
    driver_s, are_alike = [], True
    for workers in WORKERS:
        own = timed(model, data, rounds, workers)
        first, last = (float((a - b).norm() / (b - start).norm()) for a, b in zip(own[3:], alone[3:], strict=True))
        are_alike &= own.course == alone.course and first <= MOST_GAP
        driver_s.append(own.driver_s)
        print(
            f"Ray workers: {workers}, on {len(CORES)} cores: {own.round_s * 1e3:.0f} ms a round, "
            f"{alone.round_s / own.round_s:.2f}x{f' (target {TARGET}x)' * (workers == 2)}; the driver works "
            f"{own.driver_s * 1e3:.1f} ms; same cohorts and clock: {own.course == alone.course}; the weights differ "
            f"by {first:.1e} of their change after round 1, and {last:.1e} after round {rounds}",
            flush=True,
        )
    each_s, fixed_s = statistics.linear_regression(WORKERS, driver_s)
    print(f"the driver's cost in a round: {fixed_s * 1e3:.1f} ms, and {each_s * 1e3:.2f} ms for each worker")
    if each_s > 0:
        link_s = 8 * start.nbytes / (LINK_GBITS * 1e9)
        print(f"estimate with no network: {scaling(alone.round_s, fixed_s, each_s)}")
        print(
            f"estimate with each sum of {start.nbytes / 1e6:.1f} MB coming over the driver's link of {LINK_GBITS} "
            f"Gbit/s: {scaling(alone.round_s, fixed_s, each_s + link_s)}"
        )
    return 0 if are_alike else 1


if __name__ == "__main__":
    sys.exit(main())
