"""Every codec on the bytes workload: 3 seeds, each at its best of 3 rates. Takes about 45 minutes on 2 cores.

Runs that `--out` already holds are kept. It also gets a report of each recipe's best rate, with seed 0.
"""

from __future__ import annotations

from statistics import fmean

from sweep import ByRate, Method, Runs, best, options, sweep, to_target

from fedplat.core import units
from fedplat.reports.page import write_report

#: Every run lasts at least this long, for the comparison at equal rounds. One round's accuracy is noisy, so that takes
#: the mean of the last ten.
EQUAL_ROUNDS = 30
RECIPES = (
    "fp16",
    "bf16",
    "randk",
    "dithered",
    "nested-dithered",
    "sign",
    "qsgd",
    "topk",
    "sage",
    "deft",
    "micro",
    "exdyna",
)
METHODS = {
    "dense": Method({}),
    # `compressed` has a server rate, so dense is shown with its best server optimiser too.
    "dense, tuned server": Method({"strategy.optimizer.momentum": 0.6}, (0.05, 0.1, 0.2)),
    **{name: Method({"strategy": name}) for name in RECIPES},
    "compressed": Method({"strategy": "compressed"}, (0.025, 0.05, 0.1)),
    "pufferfish": Method({"strategy": "pufferfish", "strategy.transform.warmup": EQUAL_ROUNDS // 4}, (0.05, 0.1, 0.2)),
}


def is_done(accuracies: list[float]) -> bool:
    return len(accuracies) >= EQUAL_ROUNDS and max(accuracies) >= 0.8


def equal_accuracy(runs: Runs) -> float:
    if any(len(run.rounds) < EQUAL_ROUNDS for run in runs):
        return 0.0
    return fmean(line["accuracy"] for run in runs for line in run.rounds[EQUAL_ROUNDS - 10 : EQUAL_ROUNDS])


def soonest(runs: Runs) -> tuple[float, ...]:
    missed = sum(run.summary["rounds_to_target"] is None for run in runs)
    return missed, to_target(runs, "up_bytes_to_target"), -equal_accuracy(runs)


def print_table(results: dict[str, ByRate]) -> None:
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
    arguments = options(__doc__, "codecs").parse_args()
    methods = {name: Method(own | {"evaluate.stop_at_target": False}, rates) for name, (own, rates) in METHODS.items()}
    results = sweep("bytes.toml", methods, arguments, is_done)
    print_table(results)
    shown = {method: best(by_rate, soonest)[1][0] for method, by_rate in results.items()}
    write_report(shown, arguments.out / "report.html")


if __name__ == "__main__":
    main()
