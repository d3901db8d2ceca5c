"""What the scripts share: a suite's runs, single runs in worker processes, and the rows of a table."""

from __future__ import annotations

import argparse
import logging
import multiprocessing
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

import fedplat

Runs = list[fedplat.Run]
QUIET = {"engine.threads": 1, "output.report": False}
#: The server optimiser of the recipe fedplat.
YOGI = {"kind": "yogi", "lr": 0.005, "beta_1": 0.8, "tau": 3e-4, "paced": True}


def workers(processes: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))


def simulate(settings: dict, **arguments: object) -> fedplat.Run:
    """On one thread, in a folder that is gone afterwards."""
    logging.getLogger("fedplat").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        return fedplat.simulate(QUIET | settings, out=Path(folder, "run"), **arguments)


def options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="gets a folder for each suite")
    parser.add_argument("--jobs", type=int, help="as for fedplat bench")
    return parser


def reported_runs(suite: str, arguments: argparse.Namespace, **levels: str) -> dict[str, Runs]:
    """Each variant's runs on the reported seeds, at these levels of the axes. It runs what the folder lacks."""
    comparison = fedplat.bench(suite, out=arguments.out / suite, jobs=arguments.jobs)
    variants = defaultdict(list)
    for row in comparison.runs:
        if row["purpose"] == "reported" and row.items() >= levels.items():
            variants[row["variant"]].append(fedplat.load_run(comparison.path / row["folder"]))
    return variants


def rate(runs: Runs) -> float:
    return runs[0].experiment["train"]["lr"]


def last_ten(run: fedplat.Run) -> float:
    """The mean accuracy of the last ten rounds, since one round's is noisy."""
    return 0.0 if run.summary["status"] == "diverged" else fmean(line["accuracy"] for line in run.rounds[-10:])


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
