"""A comparison as tables of text, for the terminal, the page and the exported files alike."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass
from typing import Any

from fedplat.core import units
from fedplat.core.run_format import Status
from fedplat.reports.suites.comparison import Comparison, Result, heterogeneity, rank
from fedplat.reports.suites.estimates import MEASURES, Estimate, Measure
from fedplat.reports.suites.manifest import FAILED, Cell, Manifest
from fedplat.reports.tables import TextTable, shown, target_text


def missing(result: Result, measure: Measure) -> str:
    """Why `result` has no mean."""
    seeds = len(result.trials)
    causes = [f"{count} {status}" for status in (FAILED, Status.DIVERGED) if (count := result.count(status))]
    reached = [f"reached in {result.reached} of {seeds}"] * (measure.is_to_target and result.count(FAILED) < seeds)
    return ", ".join(reached + causes) or units.MISSING


def mean_text(result: Result, measure: Measure, *, margin: bool = True) -> str:
    if (mean := result.mean(measure)) is None:
        return missing(result, measure)
    is_estimated = measure.key == "up_bytes" and result.trials[0].summary["up_bytes_estimated"]
    text = "~" * is_estimated + measure.show(mean.mean)
    return text if mean.margin is None or not margin else f"{text} ± {measure.show(mean.margin)}"


def _factor(logarithm: float) -> str:
    factor = math.exp(min(logarithm, 700))
    return f"{factor:.2f}" if 0.095 < factor < 10 else f"{factor:,.0f}" if 100 <= factor < 1e6 else f"{factor:.3g}"


def gain_text(gain: Estimate | None, measure: Measure) -> str:
    """A star marks a gain whose interval leaves out a tie."""
    if gain is None:
        return ""
    star = "*" if gain.is_clear else ""
    if measure.is_cost:
        mean, low, high = map(_factor, gain.bounds())
        return f"{mean}x" + ("" if gain.margin is None else f" [{low}, {high}]{star}")
    scale, form, unit = (100, ".1f", " points") if measure.show is units.percent else (1, ".3g", "")
    margin = "" if gain.margin is None else f" ± {scale * gain.margin:{form}}"
    return f"{scale * gain.mean:+{form}}{margin}{unit}{star}"


@dataclass(frozen=True)
class Tables:
    manifest: Manifest
    cells: dict[Cell, dict[str, Result]]

    @classmethod
    def of(cls, comparison: Comparison) -> Tables:
        return cls(comparison._manifest, comparison._cells)

    @property
    def main(self) -> Measure:
        return MEASURES[self.manifest.best_by]

    @property
    def results(self) -> list[Result]:
        return [result for cell in self.cells.values() for result in cell.values()]

    @property
    def variants(self) -> list[str]:
        return list(next(iter(self.cells.values())))

    @property
    def is_dry(self) -> bool:
        return self.manifest.best_by == "clock_s"

    def name(self, measure: Measure) -> str:
        targets = {result.target for result in self.results if result.target}
        criterion = target_text(*targets.pop()) if len(targets) == 1 else "target"
        return measure.name.replace("target", criterion)

    def ranking(self, cell: Cell) -> list[Result]:
        """The variants that have a mean, best first."""
        results = sorted(self.cells[cell].values(), key=lambda result: rank(result.trials, self.manifest.best_by))
        return [result for result in results if result.mean(self.main)]

    def note(self) -> str:
        seeds, main = len(self.results[0].trials), self.main
        tuning = sorted({trial.seed for trial in self.manifest.trials if trial.is_tuning})
        sentences = [
            "A dry run: nothing was trained." if self.is_dry else "",
            "Times are on the simulated clock.",
            f"Means of {seeds} seeds, with 95% intervals." if seeds > 1 else "One seed, so there are no intervals.",
            f"The gain is in {self.name(main)} over {self.manifest.baseline}, paired by seed"
            f"{', as a factor' if main.is_cost else ''}; * marks one whose interval leaves out a tie."
            if len(self.variants) > 1
            else "",
            f"Values were tuned on seed{'s' * (len(tuning) > 1)} {', '.join(map(str, tuning))}." if tuning else "",
            "~ marks bytes that were estimated, and times rest on them."
            if any(t.summary.get("up_bytes_estimated") for t in self.manifest.trials)
            else "",
            *self.manifest.caveats,
        ]
        return " ".join(filter(None, sentences))

    def full(self, only: Cell | None = None) -> TextTable:
        """A row for each variant in each cell."""
        main, rows = self.main, []
        keys = ("rounds_to_target", "up_bytes_to_target") if main.is_to_target else ("clock_s", "up_bytes")
        others = [MEASURES[key] for key in (*keys, "accuracy", "worst_tenth", "idle_share", "wasted_share")]
        for cell, results in self.cells.items() if only is None else [(only, self.cells[only])]:
            baseline = results[self.manifest.baseline]
            for result in results.values():
                gain = None if result is baseline else result.gain(baseline, main)
                diverged = result.count(Status.DIVERGED) if result.mean(main) else 0
                rows.append(
                    self._levels(cell if only is None else ())
                    | {"variant": result.variant, "tuned": result.trials[0].tuned}
                    | {self.name(main): mean_text(result, main) + f", then {diverged} diverged" * bool(diverged)}
                    | {"gain": gain_text(gain, main)}
                    | {
                        m.name.removesuffix(" to target"): mean_text(result, m, margin=False) if result.mean(m) else ""
                        for m in others
                        if m is not main
                    }
                    | {"better than alone": shown(result.better_than_alone(results.values()), ".0%")}
                )
        return TextTable.of(rows, "", 2) if only is not None else TextTable.of(rows, self.note(), 2 + len(cell))

    def _levels(self, cell: Cell) -> dict[Any, str]:
        """Keyed by place, since an axis may share its name with a column."""
        return dict(zip(enumerate(self.manifest.axes), cell, strict=False))

    def winners(self) -> TextTable:
        rows, main = [], self.main
        for cell, results in self.cells.items():
            ranking = self.ranking(cell)
            first, second = [*ranking, None, None][:2]
            lead = first.gain(second, main) if first and second else None
            measured = heterogeneity([trial for result in results.values() for trial in result.trials])
            rows.append(
                self._levels(cell)
                | {"best": first.variant if first else "none", "next": second.variant if second else ""}
                | {self.name(main): mean_text(first, main) if first else ""}
                | {"lead": gain_text(lead, main)}
                | {"label distance": shown(measured.pop("label_distance"), ".2f")}
                | {key.replace("_", " "): shown(value, "{:.1f}x".format) for key, value in measured.items()}
            )
        note = (
            "The lead is over the next best, paired by seed; * marks one whose 95% interval leaves out a tie. No "
            "interval is corrected for the number of comparisons. Label distance is the total variation between a "
            "client's labels and everyone's. A spread is the 95th percentile over the 5th."
        )
        return TextTable.of(rows, note, len(self.manifest.axes) + 2)

    def overall(self) -> TextTable:
        rows, main = [], self.main
        firsts = [ranking[0].variant for cell in self.cells if (ranking := self.ranking(cell))]
        for variant in self.variants:
            pairs = [(results[variant], results[self.manifest.baseline]) for results in self.cells.values()]
            rivals = pairs if variant != self.manifest.baseline else []
            gains = [gain.mean for own, base in rivals if (gain := own.gain(base, main))]
            verdicts = [own.verdict(base, main) for own, base in rivals]
            typical = gain_text(Estimate(statistics.fmean(gains), None), main) if gains else ""
            rows.append(
                {"variant": variant, "best in": f"{firsts.count(variant)} of {len(pairs)}"}
                | {"no result in": str(sum(own.mean(main) is None for own, _ in pairs))}
                | {"typical gain": typical and f"{typical} in {len(gains)}"}
                | {name: str(verdicts.count(name)) if rivals else "" for name in ("better", "unclear", "worse")}
            )
        mean = "geometric mean" if main.is_cost else "mean"
        note = (
            f"Counts of settings. The last four columns are against {self.manifest.baseline}, and cover only settings "
            f"where both have a result; the typical gain is the {mean} over those."
        )
        return TextTable.of(rows, note)
