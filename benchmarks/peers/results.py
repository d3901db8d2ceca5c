"""The figures of a comparison, and how they are printed."""

from __future__ import annotations

import itertools
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

ACCURACY_GAP = 0.02
#: Fewer seeds say too little about the noise between them.
LEAST_SEEDS = 3


class Runner(NamedTuple):
    simulator: str
    cores: int

    def __str__(self) -> str:
        return f"{self.simulator} on {self.cores}"


LOOP, OURS, OURS_ON_TWO = Runner("loop", 1), Runner("fedplat", 1), Runner("fedplat", 2)


@dataclass
class Result:
    """One row's measurements, from all its turns."""

    round_flops: float = 0.0
    round_s: dict[Runner, list[float]] = field(default_factory=lambda: defaultdict(list))
    accuracies: dict[Runner, list[float]] = field(default_factory=lambda: defaultdict(list))
    #: Of large matrix products, by the number of cores.
    rates: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))

    def median_s(self, runner: Runner) -> float:
        return statistics.median(self.round_s[runner])

    @property
    def limit_s(self) -> float:
        return self.round_flops / statistics.median(self.rates[1])

    @property
    def gains(self) -> dict[Runner, float]:
        """How many times as fast fedplat is as each peer, on the same cores."""
        peers = [runner for runner in self.round_s if runner.simulator != OURS.simulator]
        return {peer: self.median_s(peer) / self.median_s(OURS._replace(cores=peer.cores)) for peer in peers}

    @property
    def ratios(self) -> dict[str, float]:
        ratios = {str(peer): gain for peer, gain in self.gains.items()}
        if LOOP in self.round_s:
            ratios["the limit"] = self.median_s(LOOP) / self.limit_s
        if OURS_ON_TWO in self.round_s:
            ratios["second core"] = self.median_s(OURS) / self.median_s(OURS_ON_TWO)
            ratios["in products"] = statistics.median(self.rates[2]) / statistics.median(self.rates[1])
        return ratios

    @property
    def accuracies_agree(self) -> bool:
        return all(itertools.starmap(_agree, itertools.combinations(self.accuracies.values(), 2)))


def _agree(ones: list[float], others: list[float]) -> bool:
    """Each simulator draws its own cohorts or batches, which alone moves one seed's accuracy by several points."""
    gaps = [one - other for one, other in zip(ones, others, strict=True)]
    return abs(statistics.mean(gaps)) <= max(ACCURACY_GAP, 3 * statistics.stdev(gaps) / len(gaps) ** 0.5)


def describe(result: Result) -> str:
    rate, ratios = statistics.median(result.rates[1]), result.ratios
    lines = [f"  the arithmetic alone takes {1e3 * result.limit_s:,.1f} ms at {rate / 1e9:.0f} GFLOP/s"]
    for runner, times in result.round_s.items():
        line = f"  {runner!s:<13}{1e3 * result.median_s(runner):9,.1f} ms  mean {1e3 * statistics.mean(times):8,.1f}"
        if scores := result.accuracies.get(runner):
            line += f"  {statistics.mean(scores):5.1%}"
        if gain := result.gains.get(runner):
            line += f"  fedplat is {gain:.2f}x as fast"
        if runner == LOOP:
            line += f", {gain / ratios['the limit']:.0%} of the limit of {ratios['the limit']:.2f}x"
        if runner == OURS_ON_TWO:
            ours, products = ratios["second core"], ratios["in products"]
            line += f"  {ours:.2f}x one core, {ours / products:.0%} of the {products:.2f}x of large matrix products"
        lines.append(line)
    return "\n".join(lines)


def summarise(results: dict[str, Result]) -> str:
    """A table of every row's ratios with their geometric means, and whether fedplat is ahead everywhere."""
    table = {name: result.ratios for name, result in results.items()}
    if not (columns := list(next(iter(table.values())))):
        return ""
    table["geometric mean"] = {
        column: statistics.geometric_mean(ratios[column] for ratios in table.values()) for column in columns
    }
    lines = [" " * 14 + "".join(f"{column:>14}" for column in columns)]
    lines += [f"{name:<14}" + "".join(f"{own[column]:13.2f}x" for column in columns) for name, own in table.items()]
    gains = {(name, peer): gain for name, result in results.items() for peer, gain in result.gains.items()}
    if behind := [f"{peer} with {name} ({gain:.2f}x)" for (name, peer), gain in gains.items() if gain <= 1]:
        lines.append(f"fedplat is not ahead of {', '.join(behind)}.")
    elif gains:
        lines.append("fedplat is ahead of every peer above on every model, on the same cores.")
    return "\n".join(lines)
