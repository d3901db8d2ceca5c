"""Runs the suite `bytes`, and adds the bytes both ways and each sparsifier's density to what its table has."""

from __future__ import annotations

from statistics import fmean

from suite_runs import Runs, last_ten, options, print_row, rate, reported_runs

from fedplat.core import units


def total(runs: Runs, *keys: str) -> float:
    """The sum of some figures of the summary, as a mean over the seeds."""
    return fmean(sum(run.summary[key] for key in keys) for run in runs)


def print_to_target(variants: dict[str, Runs]) -> None:
    print_row("Recipe", "Rate", "Rounds", "Upload", "Fewer", "Both ways", "Fewer")
    for name, runs in variants.items():
        if missed := sum(run.summary["rounds_to_target"] is None for run in runs):
            print_row(name, rate(runs), f"missed in {missed}")
            continue
        cells = [f"{total(runs, 'rounds_to_target'):.0f}"]
        for keys in (["up_bytes_to_target"], ["up_bytes_to_target", "down_bytes_to_target"]):
            size = total(runs, *keys)
            cells += [units.size(size), f"{total(variants['dense'], *keys) / size:,.1f}x"]
        print_row(name, rate(runs), *cells)


def print_equal_rounds(variants: dict[str, Runs]) -> None:
    print_row("Recipe", "Accuracy in rounds 21 to 30", "Fewer bytes uploaded")
    for name, runs in variants.items():
        saving = total(variants["dense"], "up_bytes") / total(runs, "up_bytes")
        print_row(name, f"{fmean(map(last_ten, runs)):.1%}", f"{saving:,.1f}x")


def print_densities(variants: dict[str, Runs]) -> None:
    print_row("From round 11 on", "Density / its setting", "Union / k")
    for name, runs in variants.items():
        lines = [line for run in runs for line in run.rounds[10:]]
        codec = runs[0].experiment["strategy"]["codec"]
        if "density" in codec and lines:
            columns = [line["density"] / codec["density"] for line in lines], [line["union"] for line in lines]
            print_row(name, *(f"{fmean(values):.2f} ({min(values):.2f} to {max(values):.2f})" for values in columns))
        elif again := sum(line["asked_again"] for line in lines):
            print_row(name, f"{again / sum(line['selected'] for line in lines):.0%} of the tasks needed a resend")


if __name__ == "__main__":
    arguments = options(__doc__).parse_args()
    to_target = reported_runs("bytes", arguments, stop="at 80%")
    print_to_target(to_target)
    print_equal_rounds(reported_runs("bytes", arguments, stop="after 30 rounds"))
    print_densities(to_target)
