"""A suite: one base experiment, named variants of it, seeds, and values to tune."""

from __future__ import annotations

import hashlib
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from fedplat.core.errors import InputError, suggest
from fedplat.core.settings import FILE_FORMAT, Format, Settings, bad_key
from fedplat.experiments.documents import Document, Table, validate
from fedplat.experiments.layers import flattened, tidy
from fedplat.experiments.loading import Layer, Source, resolve
from fedplat.experiments.schema import Experiment

MOST_RUNS = 10_000
Measure = Literal["time_to_target_s", "rounds_to_target", "up_bytes_to_target", "accuracy"]


def _keys(settings: Table) -> set[str]:
    return set(flattened(tidy(settings, Path()), lists=False))


def _tuned_keys(tune: Mapping[str, list[Any]]) -> set[str]:
    return {name for key, values in tune.items() for value in values for name in _keys({key: value})}


class _Tuned(Settings):
    tune: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field({}, description="values to try, by dotted key")

    @field_validator("tune", mode="before")
    @classmethod
    def _dotted_keys(cls, tune: object) -> object:
        """`train.lr = [...]` without quotes is a nested table in TOML."""
        return flattened(tune, lists=False) if isinstance(tune, dict) else tune


class Variant(_Tuned):
    name: str = Field(min_length=1, description="its row in the table")
    set: dict[str, Any] = Field({}, description="settings to lay over the base")


class Suite(_Tuned):
    format: Format = FILE_FORMAT
    description: str = ""
    base: Any = Field({}, description="an experiment file's path, or its settings")
    seeds: list[int] | None = Field(None, min_length=1, description="each variant runs once with each")
    best_by: Measure | None = Field(None, description="what tuning optimises; none: time to the target, else accuracy")
    baseline: str | None = Field(None, description="the variant that others are compared with; none: the first")
    variants: list[Variant] = Field(min_length=1)

    @model_validator(mode="after")
    def _check(self) -> Suite:
        names = [variant.name for variant in self.variants]
        for place, variant in enumerate(self.variants):
            if variant.name in names[:place]:
                raise bad_key(f"variants[{place}].name", f"{variant.name!r} is used twice. Give each its own name.")
            if "seed" in (self.tune | variant.tune | variant.set):
                raise bad_key(f"variants[{place}]", "the seed cannot be set or tuned. List it under seeds.")
        if self.baseline is not None and self.baseline not in names:
            raise bad_key("baseline", f"there is no variant {self.baseline!r}. {suggest(self.baseline, names)}")
        if self.seeds and len(set(self.seeds)) < len(self.seeds):
            raise bad_key("seeds", f"found {self.seeds}, but each seed should be there once.")
        if not isinstance(self.base, str | dict):
            raise bad_key("base", f"found {self.base!r}, but it should be a path or a table of settings.")
        grids = (math.prod(map(len, (self.tune | variant.tune).values())) for variant in self.variants)
        if (runs := sum(grids) * len(self.seeds or [0])) > MOST_RUNS:
            raise bad_key("tune", f"the suite has {runs:,} runs, and the most is {MOST_RUNS:,}. Try fewer values.")
        return self


@dataclass(frozen=True)
class PlannedRun:
    variant: str
    tuned: str
    experiment: Experiment

    @property
    def subfolder(self) -> Path:
        return Path(_folder_name(self.variant), _folder_name(self.tuned), f"seed-{self.experiment.seed}")


def _folder_name(text: str) -> str:
    """A name that stays inside its parent and that no other text has, even where case is ignored."""
    if re.fullmatch(r"([a-z0-9][a-z0-9_=-]{0,40}(\.[a-z0-9_=-]{1,40}){0,4})?", text) and not text.endswith(
        ("csv", "html", "json")
    ):
        return text
    return f"{re.sub(r'[^A-Za-z0-9=]+', '-', text).strip('-')[:40]}+{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def plan(source: Source, overrides: Sequence[Layer]) -> tuple[Suite, list[PlannedRun]]:
    """Every run of a suite, validated."""
    document = Document(Path("suite"), "", dict(source)) if isinstance(source, Mapping) else Document.read(Path(source))
    folder = document.path.parent

    def layer(table: Table, section: str) -> Layer:
        return Layer(tidy(table, folder), lambda key: document.place(f"{section}.{key}"))

    suite = validate(Suite, document.table, document.place)
    base = Layer.of(folder / suite.base) if isinstance(suite.base, str) else layer(suite.base, "base")
    quiet = Layer.of({"output.report": False})
    seeds = [Layer({"seed": seed}, lambda key: document.place("seeds")) for seed in suite.seeds or ()]
    _refuse_clashes(suite, overrides)
    runs = []
    for place, variant in enumerate(suite.variants):
        tune = suite.tune | variant.tune
        for values in itertools.product(*tune.values()):
            chosen = dict(zip(tune, values, strict=True))
            shared = layer({key: value for key, value in chosen.items() if key not in variant.tune}, "tune")
            own = layer({key: chosen[key] for key in variant.tune}, f"variants[{place}].tune")
            layers = [quiet, base, *overrides, layer(variant.set, f"variants[{place}].set"), shared, own]
            label = ", ".join(f"{key}={value}" for key, value in chosen.items())
            runs += [PlannedRun(variant.name, label, resolve([*layers, seed])) for seed in seeds or [Layer.of({})]]
    if len({run.subfolder for run in runs}) < len(runs):
        raise InputError("tune: a value is listed twice. List each once.")
    if suite.best_by not in (None, "accuracy") and not all(run.experiment.evaluate.target_accuracy for run in runs):
        raise InputError(f"best_by: {suite.best_by} needs a target. Set evaluate.target_accuracy in the base.")
    return suite, runs


def _refuse_clashes(suite: Suite, overrides: Sequence[Layer]) -> None:
    """Refuse a value that another would hide. An override goes into the base, under the suite's own values."""
    varied = {"seed"} if suite.seeds else set()
    for variant in suite.variants:
        fixed, tuned = _keys(variant.set), _tuned_keys(suite.tune | variant.tune)
        for key in fixed & tuned:
            raise InputError(f"variant {variant.name!r}: {key} is both set and tuned. Give the variant its own tune.")
        varied |= fixed | tuned
    for override in overrides:
        for key in flattened(override.table).keys() & varied:
            raise InputError(
                f"{override.place(key)}: {key}: the suite varies this key. Change its values in the suite."
            )
