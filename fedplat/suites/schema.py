"""A suite file: a base experiment, axes of settings, named variants, seeds, and values to tune."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from fedplat.config.experiment import Experiment
from fedplat.config.merge import flattened
from fedplat.config.toml_files import Table
from fedplat.core.errors import suggest
from fedplat.core.settings import FILE_FORMAT, Format, Settings, bad_key

MOST_RUNS = 10_000
Seeds = Annotated[list[Annotated[int, Field(ge=0, lt=2**63)]], Field(min_length=1)]
_Costs = Literal["time_to_target_s", "rounds_to_target", "up_bytes_to_target"]
BestBy = Literal[_Costs, "accuracy", "best_accuracy", "client_accuracy", "worst_tenth", "loss"]


def label(value: object) -> str:
    """A setting's value as a level's name."""
    if isinstance(value, Mapping):
        return " ".join(label(item) if key == "kind" else f"{key}={label(item)}" for key, item in value.items())
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


class _Tuned(Settings):
    tune: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field({}, description="values to try, by dotted key")

    @field_validator("tune", mode="before")
    @classmethod
    def _dotted_keys(cls, tune: object) -> object:
        """`train.lr = [...]` without quotes is a nested table in TOML."""
        return flattened(tune, lists=False) if isinstance(tune, dict) else tune

    @field_validator("tune")
    @classmethod
    def _once_each(cls, tune: dict[str, list[Any]]) -> dict[str, list[Any]]:
        for key, values in tune.items():
            _levels(key, values)
        return tune


def _levels(key: str, values: list[Any]) -> dict[str, Table]:
    levels = {label(value): {key: value} for value in values}
    if len(levels) < len(values):
        raise bad_key(key, "a value is listed twice. List each once.")
    return levels


class Variant(_Tuned):
    name: str = Field(min_length=1, description="its row in the table")
    set: dict[str, Any] = Field({}, description="settings to lay over the base")


class Suite(_Tuned):
    format: Format = FILE_FORMAT
    description: str = ""
    base: Any = Field({}, description="an experiment file's path, or its settings")
    #: Each axis's levels by name, with the settings of each.
    axes: dict[str, dict[str, dict[str, Any]]] = Field({})
    fraction: list[list[Any]] | None = Field(
        None, min_length=1, description="the settings to run, each as a level of every axis; none: the whole grid"
    )
    variants: list[Variant] = Field([Variant(name="base")], min_length=1)
    seeds: Seeds | None = Field(None, description="each variant runs once with each")
    tune_seeds: Seeds | None = Field(None, description="the seeds that values are chosen on")
    tune_trials: int | None = Field(None, ge=1, description="the most combinations that a variant tries")
    tune_in: dict[str, Any] = Field({}, description="for some axes, the one level at which values are chosen")
    best_by: BestBy | None = Field(None, description="what is compared; none: time to the target, else accuracy")
    baseline: str | None = Field(None, description="the variant that others are compared with; none: the first")

    @field_validator("variants", mode="before")
    @classmethod
    def _recipes_by_name(cls, variants: object) -> object:
        if not isinstance(variants, list):
            return variants
        return [{"name": item, "set": {"strategy": item}} if isinstance(item, str) else item for item in variants]

    @field_validator("tune_in", mode="before")
    @classmethod
    def _level_names(cls, chosen: object) -> object:
        return {k: label(v) for k, v in flattened(chosen, lists=False).items()} if isinstance(chosen, dict) else chosen

    @field_validator("axes", mode="before")
    @classmethod
    def _as_levels(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        axes: dict[str, Any] = {}
        for name, axis in given.items():
            lists = flattened({name: axis}, lists=False)
            is_key = str(name).partition(".")[0] in Experiment.model_fields
            if lists and all(isinstance(values, list) for values in lists.values()) and (is_key or name in lists):
                found = {key: _levels(key, values) for key, values in lists.items()}
            elif isinstance(axis, dict) and all(isinstance(level, dict) for level in axis.values()):
                found = {name: axis}
            else:
                guess = "" if is_key else f" As a key it is unknown. {suggest(str(name), Experiment.model_fields)}"
                raise bad_key(name, f"an axis is a key's list of values, or a table of settings for each level.{guess}")
            for key, levels in found.items():
                if not levels:
                    raise bad_key(key, "it is empty. Give it a level, or remove it.")
                if key in axes:
                    raise bad_key(key, "it is given twice.")
            axes |= found
        return axes

    @model_validator(mode="after")
    def _check_names(self) -> Suite:
        names: set[str] = set()
        for place, variant in enumerate(self.variants):
            if variant.name in names:
                raise bad_key(f"variants[{place}].name", f"{variant.name!r} is used twice. Give each its own name.")
            names.add(variant.name)
        if self.baseline is not None and self.baseline not in names:
            raise bad_key("baseline", f"there is no variant {self.baseline!r}. {suggest(self.baseline, sorted(names))}")
        for axis, level in self.tune_in.items():
            if axis not in self.axes:
                raise bad_key(f"tune_in.{axis}", f"there is no such axis. {suggest(axis, self.axes)}")
            if level not in self.axes[axis]:
                raise bad_key(f"tune_in.{axis}", f"there is no level {level!r}. {suggest(level, self.axes[axis])}")
        self._check_fraction()
        if not isinstance(self.base, str | dict):
            raise bad_key("base", f"found {self.base!r}, but it should be a path or a table of settings.")
        return self

    def _check_fraction(self) -> None:
        cells = self.cells() if self.fraction else []
        for place, cell in enumerate(cells):
            key = f"fraction[{place}]"
            if len(cell) != len(self.axes):
                raise bad_key(key, f"found {list(cell)}, but it should have a level of each of {list(self.axes)}.")
            for (axis, levels), level in zip(self.axes.items(), cell, strict=True):
                if level not in levels:
                    raise bad_key(key, f"the axis {axis} has no level {level!r}. {suggest(level, levels)}")
            if cell in cells[:place]:
                raise bad_key(key, "it is listed twice. List each setting once.")
            if (tuned := self.tuning_cell(cell)) not in cells:
                raise bad_key(key, f"tune_in has its values chosen in {list(tuned)}. List that setting too.")

    @model_validator(mode="after")
    def _check_runs(self) -> Suite:
        for key, seeds in (("seeds", self.seeds), ("tune_seeds", self.tune_seeds)):
            if seeds and len(set(seeds)) < len(seeds):
                raise bad_key(key, f"found {seeds}, but each seed should be there once.")
        cells = math.prod(map(len, self.axes.values()))
        tuned_cells = cells // math.prod(len(self.axes[axis]) for axis in self.tune_in)
        if self.fraction:
            cells, tuned_cells = len(self.fraction), len(set(map(self.tuning_cell, self.cells())))
        trials = sum(count for count in map(self.trials, self.variants) if count > 1)
        runs = cells * len(self.variants) * len(self.seeds or [0]) + tuned_cells * trials * len(self.tune_seeds or [0])
        if runs > MOST_RUNS:
            raise bad_key(
                "", f"the suite has {runs:,} runs, and the most is {MOST_RUNS:,}. Use fewer levels or values."
            )
        return self

    def trials(self, variant: Variant) -> int:
        """How many combinations of values it tries."""
        grid = math.prod(map(len, (self.tune | variant.tune).values()))
        return min(grid, self.tune_trials or grid)

    def cells(self) -> list[tuple[str, ...]]:
        if self.fraction:
            return [tuple(map(label, cell)) for cell in self.fraction]
        return list(itertools.product(*self.axes.values()))

    def tuning_cell(self, cell: tuple[str, ...]) -> tuple[str, ...]:
        """Where the values that `cell` runs with are chosen."""
        return tuple(self.tune_in.get(axis, level) for axis, level in zip(self.axes, cell, strict=True))
