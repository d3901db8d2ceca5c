"""Every codec on the bytes workload: 3 seeds, each at its best of 3 rates. Takes about 45 minutes on 2 cores.

Runs that `--out` already holds are kept. It also gets a report of each recipe's best rate, with seed 0.
"""

from __future__ import annotations

import argparse
import logging
import multiprocessing
import shutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import fedplat
from fedplat.core import units
from fedplat.reports.page import write_report

WORKLOAD = Path(__file__).with_name("bytes.toml")
SEEDS = (0, 1, 2)
#: Each method's three rates lie around its best on other seeds.
RATES = {"compressed": (0.025, 0.05, 0.1), "dense, tuned server": (0.05, 0.1, 0.2), "pufferfish": (0.05, 0.1, 0.2)}
USUAL_RATES = (0.1, 0.2, 0.4)
#: Every run lasts at least this long, for the comparison at equal rounds. One round's accuracy is noisy, so that takes
#: the mean of the last ten.
EQUAL_ROUNDS = 30
RECIPES = "fp16 bf16 randk dithered nested-dithered sign qsgd topk sage deft micro exdyna compressed".split()  # noqa: SIM905
METHODS = {
    "dense": {},
    # `compressed` has a server rate, so dense is shown with its best server optimiser too.
    "dense, tuned server": {"strategy.optimizer.momentum": 0.6},
    **{name: {"strategy": name} for name in RECIPES},
    "pufferfish": {"strategy": "pufferfish", "strategy.transform.warmup": EQUAL_ROUNDS // 4},
}
Runs = list[fedplat.Run]


def run(job: tuple[Path, str, float, int]) -> fedplat.Run:
    folder, method, rate, seed = job
    out, accuracies = folder / f"{method}-{rate}-{seed}".replace(", ", "-").replace(" ", "-"), []

    def stop_once_done(info: fedplat.Round) -> None:
        accuracies.append(info.accuracy or 0.0)
        if info.round >= EQUAL_ROUNDS and max(accuracies) >= 0.8:
            info.stop()

    if not (out / "summary.json").exists():
        logging.getLogger("fedplat").setLevel(logging.ERROR)
        settings = {"seed": seed, "train.lr": rate, "engine.threads": 1, "evaluate.stop_at_target": False}
        shutil.rmtree(out, ignore_errors=True)
        with suppress(fedplat.DivergedError):
            fedplat.simulate(WORKLOAD, overrides=settings | METHODS[method], out=out, on_round=stop_once_done)
        shutil.rmtree(out / "feedback", ignore_errors=True)
    return fedplat.load_run(out)


def to_target(runs: Runs, *keys: str) -> float:
    """The mean over seeds, and infinite if one of them missed."""
    return fmean(sum(run.summary[key] or float("inf") for key in keys) for run in runs)


def equal_accuracy(runs: Runs) -> float:
    if any(len(run.rounds) < EQUAL_ROUNDS for run in runs):
        return 0.0
    return fmean(line["accuracy"] for run in runs for line in run.rounds[EQUAL_ROUNDS - 10 : EQUAL_ROUNDS])


def best(by_rate: dict[float, Runs], cost: Callable[[Runs], object]) -> tuple[float, Runs]:
    return min(by_rate.items(), key=lambda item: cost(item[1]))


def soonest(runs: Runs) -> tuple[float, ...]:
    missed = sum(run.summary["rounds_to_target"] is None for run in runs)
    return missed, to_target(runs, "up_bytes_to_target"), -equal_accuracy(runs)


def print_table(results: dict[str, dict[float, Runs]]) -> None:
    up, both = ("up_bytes_to_target",), ("up_bytes_to_target", "down_bytes_to_target")
    dense = best(results["dense"], soonest)[1]
    level = best(results["dense"], lambda runs: -equal_accuracy(runs))[1]
    print("| Recipe | Rate | Rounds | Upload | Fewer | Both ways | Fewer | At 30 rounds | Fewer |\n" + "|---" * 9 + "|")
    for method, by_rate in results.items():
        rate, runs = best(by_rate, soonest)
        cells = [f"`{method}`", str(rate)]
        if missed := soonest(runs)[0]:
            cells += [f"missed in {missed}", "", "", "", ""]
        else:
            cells.append(f"{to_target(runs, 'rounds_to_target'):.0f}")
            for keys in (up, both):
                size = to_target(runs, *keys)
                cells += [units.size(size), f"{to_target(dense, *keys) / size:,.1f}x"]
        equal = best(by_rate, lambda runs: -equal_accuracy(runs))[1]
        sent = [fmean(run.rounds[:EQUAL_ROUNDS][-1]["up_bytes"] for run in group) for group in (level, equal)]
        print("|", " | ".join([*cells, f"{equal_accuracy(equal):.1%}", f"{sent[0] / sent[1]:,.1f}x"]), "|")
    print("\nAt the same rates, from round 11 on: the mean, and the least and most of any round.")
    for method, by_rate in results.items():
        runs = best(by_rate, soonest)[1]
        lines, codec = [line for run in runs for line in run.rounds[10:]], runs[0].experiment["strategy"]["codec"]
        if "density" in codec and lines:
            columns = {"density / setting": [line["density"] / codec["density"] for line in lines]}
            columns["union / k"] = [line["union"] for line in lines]
            print(
                method,
                *(f"{key} {fmean(v):.2f} ({min(v):.2f} to {max(v):.2f})" for key, v in columns.items()),
                sep="; ",
            )
        elif again := sum(line["asked_again"] for line in lines):
            print(f"{method}; {again / sum(line['selected'] for line in lines):.0%} of the tasks needed a resend")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/codecs"))
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args()
    results: dict[str, dict[float, Runs]] = {
        name: {rate: [] for rate in RATES.get(name, USUAL_RATES)} for name in METHODS
    }
    jobs = [(arguments.out, method, rate, seed) for method in METHODS for rate in results[method] for seed in SEEDS]
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as pool:
        for (_, method, rate, _), done in zip(jobs, pool.map(run, jobs), strict=True):
            results[method][rate].append(done)
    print_table(results)
    shown = {method: best(by_rate, soonest)[1][0] for method, by_rate in results.items()}
    write_report(shown, arguments.out / "report.html")


if __name__ == "__main__":
    main()
