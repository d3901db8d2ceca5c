"""Each client's score in several runs, and against what it gets by training alone, under the baseline `local`."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fedplat.core import units
from fedplat.reports.run import Run
from fedplat.reports.tables import TextTable, shown

#: What decides which samples each client holds out, and their labels.
_SAME = ("the data", "seed", "evaluate.holdout", "labels.")
_MOST_ROWS = 100


@dataclass(frozen=True)
class AgainstAlone:
    #: What is compared: accuracy, or the loss for a task that has none.
    measure: str
    #: By client, its score in the run and its score alone.
    pairs: dict[int, tuple[float, float]]

    @property
    def gains(self) -> list[float]:
        return [own - alone if self.measure == "accuracy" else alone - own for own, alone in self.pairs.values()]

    @property
    def better(self) -> int:
        return sum(gain > 0 for gain in self.gains)

    @property
    def worse(self) -> int:
        return sum(gain < 0 for gain in self.gains)

    def __str__(self) -> str:
        return f"{self.better:,} of {len(self.pairs):,} ({self.worse:,} worse)"


def is_alone(run: Run) -> bool:
    return run.experiment.get("baseline") == "local"


def held_out_key(run: Run) -> str:
    """Two runs with the same one score their clients on the same samples."""
    return repr(sorted(pair for pair in run.setup["identity"].items() if pair[0].startswith(_SAME)))


def measure_of(scores: Iterable[dict[str, object]]) -> str:
    return "accuracy" if all(score["accuracy"] is not None for score in scores) else "loss"


def against_alone(run: Run, others: Iterable[Run]) -> AgainstAlone | None:
    """Against the first of `others` in which the same clients trained alone; None if there is none."""
    alone = next((other for other in others if is_alone(other) and held_out_key(other) == held_out_key(run)), None)
    if alone is None or is_alone(run):
        return None
    ours, theirs = ({score["client"]: score for score in one.client_scores()} for one in (run, alone))
    measure = measure_of([*ours.values(), *theirs.values()])
    pairs = {client: (ours[client][measure], theirs[client][measure]) for client in ours if client in theirs}
    return AgainstAlone(measure, pairs) if pairs else None


@dataclass(frozen=True)
class ClientComparison:
    """Runs whose clients were scored on the same samples."""

    measure: str
    #: For each run, each client's score.
    scores: dict[str, dict[int, float]]
    samples: dict[int, int]
    alone: dict[str, AgainstAlone]
    #: By number, where clients come from files or folders.
    names: list[str]

    @classmethod
    def all_of(cls, runs: Mapping[str, Run]) -> list[ClientComparison]:
        """One for each group of such runs in which some run gives clients models of their own."""
        groups: dict[str, dict[str, Run]] = {}
        for name, run in runs.items():
            if run.client_scores():
                groups.setdefault(held_out_key(run), {})[name] = run
        return [
            cls._of(own) for own in groups.values() if any(is_alone(r) or r.setup.get("personal") for r in own.values())
        ]

    @classmethod
    def _of(cls, runs: Mapping[str, Run]) -> ClientComparison:
        rows = {name: run.client_scores() for name, run in runs.items()}
        measure = measure_of(row for own in rows.values() for row in own)
        return cls(
            measure,
            {name: {row["client"]: row[measure] for row in own} for name, own in rows.items()},
            {row["client"]: row["samples"] for own in rows.values() for row in own},
            {name: found for name, run in runs.items() if (found := against_alone(run, runs.values()))},
            next(iter(runs.values())).setup.get("client_names") or [],
        )

    def _text(self, score: float | None) -> str:
        return shown(score, units.percent if self.measure == "accuracy" else ".3g")

    def _name(self, client: int) -> str:
        return f"{client} ({self.names[client]})" if client < len(self.names) else str(client)

    def overview(self) -> TextTable:
        rows = []
        for name, scores in self.scores.items():
            worst_first = sorted(scores.values(), reverse=self.measure == "loss")
            rows.append(
                {
                    "run": name,
                    f"mean {self.measure}": self._text(statistics.fmean(worst_first)),
                    "worst tenth": self._text(statistics.fmean(worst_first[: math.ceil(len(scores) / 10)])),
                    "better than alone": shown(self.alone.get(name), str),
                }
            )
        note = (
            "A client that is neither better nor worse has the same score as when it trains alone."
            if self.alone
            else 'To see who does better than alone, report a run with baseline = "local" and one with a strategy '
            "together. They need the same data, seed and evaluate.holdout."
        )
        return TextTable.of(rows, f"These scores are on the clients' held-out samples, and never on a test set. {note}")

    def by_client(self) -> TextTable:
        rows = [
            {("", "client"): self._name(client), ("", "held out"): f"{self.samples[client]:,}"}
            | {("run", name): self._text(scores.get(client)) for name, scores in self.scores.items()}
            for client in sorted(self.samples)[:_MOST_ROWS]
        ]
        rest = len(self.samples) - len(rows)
        return TextTable.of(rows, f"Each run's clients.csv has the other {rest:,}." if rest else "")
