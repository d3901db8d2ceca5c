"""From a suite to every experiment that it may run, each validated. Nothing here imports torch."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedplat.config import compatibility
from fedplat.config.experiment import Experiment
from fedplat.config.load import Layer, Source, resolve
from fedplat.config.merge import flattened, tidy
from fedplat.config.presets import SUITES
from fedplat.config.toml_files import Document, Table, is_within, located, validate
from fedplat.core.errors import InputError, suggest
from fedplat.reports.suites.manifest import Cell
from fedplat.suites.schema import Suite, Variant, label

#: One thread a run keeps the numbers the same however many run at once.
_UNDER_THE_BASE = {"output.report": False, "engine.threads": 1}
_FIRST_TUNING_SEED = 1000
_MOST_EXPERIMENTS = 50_000


@dataclass(frozen=True)
class Entry:
    """A variant in a cell. It has an experiment for each combination of tuned values, by its label."""

    cell: Cell
    variant: str
    candidates: dict[str, Experiment]


@dataclass(frozen=True)
class Plan:
    name: str
    suite: Suite
    entries: list[Entry]
    seeds: list[int]
    tune_seeds: list[int]
    best_by: str
    is_dry: bool
    #: What a reader of the results must know about how even the comparison is.
    caveats: list[str]

    @property
    def to_tune(self) -> list[Entry]:
        return [e for e in self.entries if len(e.candidates) > 1 and self.suite.tuning_cell(e.cell) == e.cell]

    @property
    def tuning_runs(self) -> int:
        return sum(len(entry.candidates) for entry in self.to_tune) * len(self.tune_seeds)

    @property
    def runs(self) -> int:
        return len(self.entries) * len(self.seeds) + self.tuning_runs

    def experiments(self) -> Iterator[Experiment]:
        return (experiment for entry in self.entries for experiment in entry.candidates.values())


def _document(source: Source) -> Document:
    if isinstance(source, Mapping):
        return Document(Path("suite"), "", dict(source))
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"found a {type(source).__name__}, but a suite is a name, the path of a file, or a dict.")
    path = Path(source)
    if path.is_file() or os.fspath(source) != path.name:
        return Document.read(path)
    if (name := path.name.removesuffix(".toml")) in SUITES.names():
        return SUITES.open(name)
    raise InputError(f"there is no file {path}, and no shipped suite of that name. {suggest(name, SUITES.names())}")


def plan(source: Source, overrides: Sequence[Layer], is_dry: bool = False) -> Plan:
    document = _document(source)
    suite, folder = validate(Suite, document.table, document.place), document.path.parent

    def layer(table: Table, section: str, *, is_leaf: bool = False) -> Layer:
        return Layer(tidy(table, folder), lambda key: document.place(section if is_leaf else f"{section}.{key}"))

    _refuse_clashes(suite, overrides, document)
    base = Layer.of(folder / suite.base) if isinstance(suite.base, str) else layer(suite.base, "base")
    under, cells, entries = [Layer.of(_UNDER_THE_BASE), base, *overrides], suite.cells(), []
    tried = [_combinations(suite, variant)[: 1 if is_dry else None] for variant in suite.variants]
    if (count := len(cells) * sum(map(len, tried))) > _MOST_EXPERIMENTS:
        raise InputError(f"the suite has {count:,} settings to check, and the most is {_MOST_EXPERIMENTS:,}.")
    for cell, (place, variant) in itertools.product(cells, enumerate(suite.variants)):
        own, candidates = layer(variant.set, f"variants[{place}].set"), {}
        levels = [
            layer(suite.axes[axis][level], f"axes.{axis}.{level}", is_leaf=True)
            for axis, level in zip(suite.axes, cell, strict=True)
        ]
        for values in tried[place]:
            tuned = [
                layer({key: value}, f"variants[{place}].tune" if key in variant.tune else "tune")
                for key, value in values.items()
            ]
            try:
                experiment = resolve([*under, own, *levels, *tuned])
                if is_dry:
                    compatibility.check_dry(experiment)
            except InputError as error:
                where = "".join(f", {axis} = {level}" for axis, level in zip(suite.axes, cell, strict=True))
                raise InputError(f"{error}\nThis is for the variant {variant.name!r}{where}.") from None
            candidates[", ".join(f"{key}={label(value)}" for key, value in values.items())] = experiment
        entries.append(Entry(cell, variant.name, candidates))

    experiments = [experiment for entry in entries for experiment in entry.candidates.values()]
    seeds = suite.seeds or [experiments[0].seed]
    tune_seeds = suite.tune_seeds or [next(seed for seed in itertools.count(_FIRST_TUNING_SEED) if seed not in seeds)]
    if shared := sorted(set(seeds) & set(tune_seeds)):
        problem = f"seed {shared[0]} is reported too, which would flatter the tuned values. Tune on other seeds."
        raise InputError(located(document.place("tune_seeds"), "tune_seeds", problem))
    best_by = "clock_s" if is_dry else _best_by(suite, experiments, document)
    caveats = list(_caveats(suite, entries, is_dry))
    return Plan(document.path.stem, suite, entries, seeds, tune_seeds, best_by, is_dry, caveats)


def _combinations(suite: Suite, variant: Variant) -> list[dict[str, Any]]:
    """The whole grid, or a fixed draw from it in which each key's values come up as evenly as they can."""
    tune, count = suite.tune | variant.tune, suite.trials(variant)
    sizes, rng = [len(values) for values in tune.values()], np.random.default_rng(0)
    chosen = dict.fromkeys(itertools.islice(itertools.product(*map(range, sizes)), count + 1))
    if len(chosen) > count:
        chosen = {}
        while len(chosen) < count:
            columns = (rng.permutation(np.resize(rng.permutation(size), count)).tolist() for size in sizes)
            chosen |= dict.fromkeys(zip(*columns, strict=True))
    return [
        {key: values[index] for (key, values), index in zip(tune.items(), indices, strict=True)}
        for indices in sorted(list(chosen)[:count])
    ]


def _best_by(suite: Suite, experiments: Sequence[Experiment], document: Document) -> str:
    has_target = all(experiment.evaluate.goal.target is not None for experiment in experiments)
    by_loss = any(e.task.kind in ("regression", "other") or e.evaluate.metric == "loss" for e in experiments)
    has_clock = not any(experiment.privacy.withholds_records for experiment in experiments)
    to_target = "time_to_target_s" if has_clock else "rounds_to_target"
    best_by = suite.best_by or (to_target if has_target else "loss" if by_loss else "accuracy")
    if best_by.endswith(("_target", "_target_s")) and not has_target:
        problem = f"{best_by} needs a target. Set evaluate.target_accuracy or evaluate.target in the base."
    elif best_by in ("time_to_target_s", "up_bytes_to_target") and not has_clock:
        problem = f"a private run records no {best_by}. If the data is public, set privacy.keep_records in the base."
    elif best_by in ("client_accuracy", "worst_tenth") and not all(e.evaluate.holdout for e in experiments):
        problem = f"{best_by} needs clients' own samples. Set evaluate.holdout in the base."
    elif best_by in ("client_accuracy", "worst_tenth") and any(e.strategy.secure.is_on for e in experiments):
        problem = f"{best_by} needs single clients' scores, which secure aggregation hides."
    else:
        return best_by
    raise InputError(located(document.place("best_by"), "best_by", problem))


def _caveats(suite: Suite, entries: Sequence[Entry], is_dry: bool) -> Iterator[str]:
    trials = {variant.name: suite.trials(variant) for variant in suite.variants}
    if is_dry and max(trials.values()) > 1:
        yield "A dry run tunes nothing, so each tuned key has its first value."
    elif len(set(trials.values())) > 1:
        counts = ", ".join(f"{name} {count}" for name, count in trials.items())
        yield f"Tuning effort is unequal, in combinations tried: {counts}. tune_trials sets one limit for all."
    for section in ("data", "labels", "fleet", "model"):
        seen: dict[Cell, object] = {}
        pairs = ((entry.cell, getattr(e, section)) for entry in entries for e in entry.candidates.values())
        if any(seen.setdefault(cell, settings) != settings for cell, settings in pairs):
            yield f"The variants differ in [{section}], so they do not share it. An axis would keep them even."


def _keys(settings: Table) -> set[str]:
    return set(flattened(tidy(settings, Path()), lists=False))


def _refuse_clashes(suite: Suite, overrides: Sequence[Layer], document: Document) -> None:
    """Refuse a value that another would hide. An override goes into the base, under the suite's own values."""
    axes = {f"the axis {name!r}": set().union(*map(_keys, levels.values())) for name, levels in suite.axes.items()}
    varied = {"seed"} if suite.seeds else set()
    for variant in suite.variants:
        tuned = {
            name for key, values in (suite.tune | variant.tune).items() for v in values for name in _keys({key: v})
        }
        owners = {"the seeds": {"seed"}, **axes, f"the variant {variant.name!r}": _keys(variant.set), "tune": tuned}
        for (one, keys), (other, other_keys) in itertools.combinations(owners.items(), 2):
            for key in sorted(keys & other_keys):
                raise InputError(f"{document.path}: {key} is given by both {one} and {other}. Give it in one place.")
        varied |= set().union(*owners.values()) - {"seed"}
    for override in overrides:
        for key in flattened(override.table):
            if any(is_within(key, name) for name in varied):
                raise InputError(
                    f"{override.place(key)}: {key}: the suite varies this key. Change its values in the suite."
                )
