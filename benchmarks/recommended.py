"""The recipe `fedplat` on the stragglers workload, beside its rivals and without each of its parts.

It takes about 20 minutes on 2 cores.
"""

from __future__ import annotations

from statistics import stdev

from sweep import Method, Runs, best, options, print_row, sweep, to_target

from fedplat.core import units

LOWER = (0.05, 0.1, 0.2)
YOGI = {"strategy.optimizer": {"kind": "yogi", "beta_1": 0.6}}
RIVALS = ("fedavg", "overselect", "oort", "fedbuff")
CHANGES = {
    "with no planning": {"planner": "fixed", "schedule.grace": "none"},
    "with no codec": {"codec": "dense"},
    "with no Yogi": {"optimizer": "sgd"},
    "weighted by samples held": {"aggregator.weighting": "samples"},
    "with balanced clusters": {"clustering": "balanced"},
    "with Oort's selection": {"selector": "oort"},
}
METHODS = {
    "fedplat": Method({"strategy": "fedplat"}, LOWER),
    **{name: Method({"strategy": name}) for name in RIVALS},
    **{f"{name}, with Yogi": Method({"strategy": name} | YOGI, LOWER) for name in RIVALS},
    **{
        f"fedplat, {name}": Method({"strategy": {"preset": "fedplat"} | change}, LOWER)
        for name, change in CHANGES.items()
    },
}


def soonest(runs: Runs) -> tuple[int, float]:
    return sum(run.summary["time_to_target_s"] is None for run in runs), to_target(runs, "time_to_target_s")


def is_hopeless(accuracies: list[float]) -> bool:
    return len(accuracies) >= 150


if __name__ == "__main__":
    results = sweep("stragglers.toml", METHODS, options(__doc__, "recommended").parse_args(), is_hopeless)
    base = best(results["fedavg"], soonest)[1]
    print_row("Recipe", "Rate", "Time to 80%", "Sooner", "Rounds", "Upload", "Fewer")
    for name, by_rate in results.items():
        rate, runs = best(by_rate, soonest)
        if missed := soonest(runs)[0]:
            print_row(name, rate, f"missed in {missed} of 3", "", "", "", "")
            continue
        (time_s, size), (base_s, base_size) = (
            [to_target(group, key) for key in ("time_to_target_s", "up_bytes_to_target")] for group in (runs, base)
        )
        time = f"{time_s:.3g} ± {stdev(run.summary['time_to_target_s'] for run in runs):.2g} s"
        rounds = f"{to_target(runs, 'rounds_to_target'):.0f}"
        print_row(name, rate, time, f"{base_s / time_s:.1f}x", rounds, units.size(size), f"{base_size / size:.1f}x")
