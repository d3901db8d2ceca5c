"""Three checks of the planner of `fedplat`, on the suite heterogeneity's mild workload: dropouts, batches and rates."""

from __future__ import annotations

import argparse
from statistics import fmean

from suite_runs import print_row, simulate

import fedplat

SEEDS = (0, 1, 2)
BASE = {
    "clients_per_round": 20,
    "data": {"kind": "fashion-mnist", "clients": 300, "partition": {"kind": "dirichlet", "alpha": 1.0}},
    "model": {"kind": "mlp", "hidden": [64]},
    "fleet": {"preset": "lognormal", "detect_s": 5},
    "train.lr": 0.2,
}


def dropouts() -> None:
    print_row("Recipe", "Spread of speeds", "Idle with no dropout", "With 20%")
    for recipe, spread in (("amble", 0.9), ("fedplat", 0.9), ("fedplat", 0.2)):
        settings = BASE | {"rounds": 150, "strategy": recipe, "fleet.speed_spread": spread}
        shares = (
            fmean(
                simulate(settings | {"fleet.dropout": share, "seed": s}, dry_run=True).summary["idle_share"]
                for s in SEEDS
            )
            for share in (0, 0.2)
        )
        print_row(recipe, spread, *(f"{share:.1%}" for share in shares))


def batches() -> None:
    """A step of 20 takes 90 ms on both fleets."""
    print_row("A step's fixed cost", "Time to 80% with the base batch", "With a planned batch")
    for step_ms, sample_ms in ((30, 3), (88, 0.1)):
        settings = BASE | {
            "rounds": 300,
            "strategy": "fedplat",
            "evaluate": {"target_accuracy": 0.8, "stop_at_target": True},
        }
        settings |= {"fleet.step_ms": step_ms, "fleet.sample_ms": sample_ms}
        times_s = (
            [simulate(settings | planner | {"seed": seed}).summary["time_to_target_s"] for seed in SEEDS]
            for planner in ({"strategy.planner": {"min_batch_factor": 1, "max_batch_factor": 1}}, {})
        )
        print_row(f"{step_ms} ms", *(f"{fmean(own):.1f} s ({min(own):.1f} to {max(own):.1f})" for own in times_s))


def rates() -> None:
    def accuracy(recipe: str, rounds: int, lr: float, seed: int) -> str:
        settings = BASE | {"rounds": rounds, "strategy": recipe, "train.lr": lr, "seed": seed, "evaluate.every": 0}
        try:
            return f"{simulate(settings).summary['accuracy']:.0%}"
        except fedplat.DivergedError:
            return "diverged"

    print_row("Rate", "fedavg after 15 rounds, by seed", "fedplat after 45")
    for lr in (0.4, 0.8, 1.6):
        print_row(
            lr, *(", ".join(accuracy(*own, lr, seed) for seed in SEEDS) for own in (("fedavg", 15), ("fedplat", 45)))
        )


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (dropouts, batches, rates)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    for name in parser.parse_args().only:
        measures[name]()
