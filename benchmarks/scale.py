"""How the simulator's speed holds with unequal clients, a million of them, and large models.

It needs Linux and a free core.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from peaks import own_peak_mb
from peers.workload import FILE, Stopwatch

import fedplat
from fedplat.config.merge import parse_assignments

UNEQUAL = {"strategy": "amble", "fleet": "lognormal", "data.partition": {"kind": "dirichlet", "alpha": 0.5}}
SYNTHETIC = {"data.kind": "synthetic", "model": "linear", "clients_per_round": 1000, "train.lr": 0.01, "rounds": 8}
PHONES = {"fleet": "phones", "fleet.availability.hours": 8}
#: Some selectors favour large clients, and a million have more of those, so their rounds train on more samples.
EQUAL = {"data.max_samples": 50}
SETTINGS = {
    "fedavg": {},
    "amble on phones that come and go": {"strategy": "amble"} | PHONES,
    "oort": {"strategy": "oort"},
    "oort with equal clients": {"strategy": "oort"} | EQUAL,
    "power-of-choice": {"strategy": "power-of-choice"},
    "power-of-choice with equal clients": {"strategy": "power-of-choice"} | EQUAL,
    # A round of these is ten replies, or one.
    "fedbuff": {"strategy": "fedbuff", "rounds": 30},
    "fedbuff on phones that come and go": {"strategy": "fedbuff", "rounds": 30} | PHONES,
    "fedasync": {"strategy": "fedasync", "rounds": 100},
    "fedplat": {"strategy": "fedplat", "rounds": 5},
}

OTHERS = FILE.with_name("other_networks.py")
LARGE = {
    "mlp with 2,048 and 2,048": {"model": {"kind": "mlp", "hidden": [2048, 2048]}, "clients_per_round": 10},
    "wide convolutions": {"model.kind": f"{OTHERS}:wide", "clients_per_round": 10},
    "LSTM of 256": {"model.kind": f"{OTHERS}:Rows", "clients_per_round": 10},
    "resnet18": {"model": "resnet18", "clients_per_round": 2, "rounds": 4},
}


class Measured(NamedTuple):
    round_s: list[float]
    #: What each of those rounds trained on.
    samples: list[float]
    peak_mb: float
    engine: str

    @property
    def samples_a_second(self) -> list[float]:
        return [count / seconds for count, seconds in zip(self.samples, self.round_s, strict=True)]


def measure(overrides: dict[str, object]) -> Measured:
    watch = Stopwatch()

    def lap(info: fedplat.Round) -> None:
        watch.lap()
        # A run that ended by itself would be evaluated, which takes minutes with a large model.
        if info.round == overrides.get("rounds", 15):
            raise KeyboardInterrupt

    with tempfile.TemporaryDirectory() as folder:
        with suppress(KeyboardInterrupt):
            base = None if "data.kind" in overrides else FILE
            fedplat.simulate(base, overrides=overrides | {"rounds": 1000}, out=folder, on_round=lap)
        run = fedplat.load_run(folder)
        samples = [0.0] * len(run.rounds)
        for task in run.tasks():
            samples[task["round"] - 1] += task["epochs"] * task["samples"] if task["loss"] is not None else 0
    return Measured(watch.round_s, samples[1:-1], own_peak_mb(), run.setup["engine"])


def alternating(settings: list[dict[str, object]], repeats: int) -> list[Measured]:
    """Each run has a new process, so that its peak is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = list(pool.map(measure, settings * repeats))
    groups = (runs[first :: len(settings)] for first in range(len(settings)))
    return [
        Measured(
            [value for run in group for value in run.round_s],
            [value for run in group for value in run.samples],
            max(run.peak_mb for run in group),
            group[0].engine,
        )
        for group in groups
    ]


def unequal(more: dict[str, object], repeats: int) -> None:
    for model in ("linear", "mlp", "lenet"):
        pair = alternating([{"model": model} | own | more for own in ({}, UNEQUAL)], repeats)
        even, uneven = (statistics.median(one.samples_a_second) for one in pair)
        print(f"{model}: {even:,.0f} samples a second, and {uneven:,.0f} if unequal: {uneven / even:.0%}", flush=True)


def million(more: dict[str, object], repeats: int, names: Sequence[str] = tuple(SETTINGS)) -> None:
    quiet = {"evaluate.every": 0, "engine.threads": 1, "engine.device": "cpu"}
    for name in names:
        own = SETTINGS[name]
        few, many = alternating([SYNTHETIC | quiet | own | more | {"data.clients": n} for n in (10**4, 10**6)], repeats)
        few_s, many_s = statistics.median(few.round_s), statistics.median(many.round_s)
        print(
            f"{name}: {1e3 * few_s:,.0f} ms a round with 10,000 clients, and {1e3 * many_s:,.0f} ms with 1,000,000: "
            f"{many_s / few_s:.2f}x, for {statistics.median(many.samples) / statistics.median(few.samples):.2f}x the "
            f"samples; at most {many.peak_mb:,.0f} MB",
            flush=True,
        )


def large(more: dict[str, object], repeats: int) -> None:
    for name, own in LARGE.items():
        kinds = [{"rounds": 5} | own | more | {"engine.kind": kind} for kind in ("sequential", "auto")]
        plain, auto = alternating(kinds, repeats)
        plain_s, auto_s = statistics.median(plain.round_s), statistics.median(auto.round_s)
        print(
            f"{name}: sequential {plain_s:.2f} s; auto, as {auto.engine}, {plain_s / auto_s:.2f}x as fast", flush=True
        )


if __name__ == "__main__":
    measures = {"unequal": unequal, "million": million, "large": large}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--strategies", nargs="+", choices=SETTINGS, default=list(SETTINGS), help="for million")
    arguments = parser.parse_args()
    measures["million"] = partial(million, names=arguments.strategies)
    for chosen in arguments.only:
        measures[chosen](parse_assignments(arguments.set), arguments.repeats)
