"""Runs methods at three rates and three seeds, a process for each core. Runs that the folder already has are kept."""

from __future__ import annotations

import argparse
import logging
import multiprocessing
import re
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import fedplat

SEEDS = (0, 1, 2)
Runs = list[fedplat.Run]
ByRate = dict[float, Runs]
#: Given a run's accuracies so far, whether it has gone on for long enough.
IsDone = Callable[[list[float]], bool]


class Method(NamedTuple):
    settings: dict[str, Any]
    #: They lie around its best rate on other seeds.
    rates: tuple[float, ...] = (0.1, 0.2, 0.4)


def options(description: str | None, name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs", name))
    parser.add_argument("--processes", type=int, default=2)
    return parser


def _run(workload: Path, settings: dict[str, Any], out: Path, is_done: IsDone | None) -> fedplat.Run:
    accuracies: list[float] = []

    def watch(info: fedplat.Round) -> None:
        accuracies.append(info.accuracy or 0.0)
        if is_done and is_done(accuracies):
            info.stop()

    if not (out / "summary.json").exists():
        logging.getLogger("fedplat").setLevel(logging.ERROR)
        shutil.rmtree(out, ignore_errors=True)
        with suppress(fedplat.DivergedError):
            quiet = {"engine.threads": 1, "output.report": False}
            fedplat.simulate(workload, overrides=settings | quiet, out=out, on_round=watch)
        shutil.rmtree(out / "feedback", ignore_errors=True)
    return fedplat.load_run(out)


def sweep(
    workload: str, methods: Mapping[str, Method], arguments: argparse.Namespace, is_done: IsDone | None = None
) -> dict[str, ByRate]:
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as pool:

        def submit(name: str, rate: float, seed: int) -> Any:
            out = arguments.out / re.sub(r"[^\w.]+", "-", f"{name}-{rate}-{seed}")
            settings = methods[name].settings | {"train.lr": rate, "seed": seed}
            return pool.submit(_run, Path(__file__).with_name(workload), settings, out, is_done)

        jobs = {name: {r: [submit(name, r, seed) for seed in SEEDS] for r in methods[name].rates} for name in methods}
        return {name: {r: [job.result() for job in own] for r, own in rates.items()} for name, rates in jobs.items()}


def best(by_rate: ByRate, cost: Callable[[Runs], Any]) -> tuple[float, Runs]:
    return min(by_rate.items(), key=lambda item: cost(item[1]))


def to_target(runs: Runs, *keys: str) -> float:
    """The mean over seeds, and infinite if one of them missed."""
    return sum(run.summary[key] or float("inf") for run in runs for key in keys) / len(runs)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
