"""How a run's data became tensors. It is saved with the model, so that new data can take the same way."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedplat.core.errors import InputError, printable, unreadable
from fedplat.core.run_format import check_format
from fedplat.data.tokenizers import ModelTokenizer

FORMAT = 1
TaskKind = Literal["classification", "regression", "next-token"]
MOST_CLASSES = 10**6
Size = Annotated[int, Field(ge=1, le=10**8)]


@dataclass(frozen=True)
class LoadOptions:
    """What reading data needs to know from the rest of an experiment."""

    task: TaskKind | Literal["auto"] = "auto"
    holdout: float = 0.0
    #: How many rows must stand behind what a real site sends.
    min_rows: int = 1
    #: That of a pretrained model.
    tokenizer: ModelTokenizer | None = None


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Scale(_Stored):
    mean: float
    deviation: float = Field(gt=0)


class Column(_Stored):
    """A table's column. A number becomes (value - mean) / deviation, or 0 if missing. A category becomes one-hot."""

    name: str
    scale: Scale | None = None
    #: Whether a number is followed by a feature that is 1 where it is missing.
    flags_missing: bool = False
    categories: list[str] = []

    @property
    def width(self) -> int:
        return 1 + self.flags_missing if self.scale else len(self.categories)


class Preprocessing(_Stored):
    format: int = FORMAT
    task: TaskKind = "classification"
    input_shape: list[Size] = Field(max_length=8)
    #: As the model gets them.
    input_type: Literal["float32", "int64", "int32", "int16", "int8", "uint8", "bool"] = "float32"
    #: What inputs that are stored as bytes are divided by.
    full_scale: float | None = Field(None, gt=0)
    #: The name of each of the model's outputs; none under regression.
    classes: list[str] = Field([], max_length=MOST_CLASSES)
    #: Under regression, how many values are predicted, and how they were scaled.
    values: Size = 1
    label_scale: Scale | None = None
    #: A table's columns, in the order of their features.
    columns: list[Column] | None = None
    #: The columns of inputs, and of labels, that came as pandas frames.
    input_names: list[str] | None = None
    label_names: list[str] | None = None

    @property
    def outputs(self) -> int:
        return self.values if self.task == "regression" else len(self.classes)

    @property
    def has_frames(self) -> bool:
        return bool(self.input_names or self.label_names)

    def as_json(self) -> str:
        unnamed = {key for key in ("input_names", "label_names") if getattr(self, key) is None}
        return self.model_dump_json(indent=1, exclude=unnamed) + "\n"

    def with_names(self, inputs: list[str] | None, labels: list[str] | None) -> Preprocessing:
        return self.model_copy(update={"input_names": inputs, "label_names": labels})

    def digest(self) -> str:
        return hashlib.sha256(self.as_json().encode()).hexdigest()[:16]

    @classmethod
    def parse(cls, text: bytes, name: str) -> Preprocessing:
        try:
            check_format(_Versioned.model_validate_json(text).format, Path(name), FORMAT)
            return cls.model_validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            cause = printable(": ".join([*map(str, first["loc"]), first["msg"].lower()]), 120)
            raise InputError(f"{name} is damaged, or is not a fedplat preprocessing ({cause}).") from None

    @classmethod
    def read(cls, path: Path) -> Preprocessing:
        try:
            return cls.parse(path.read_bytes().removeprefix(b"\xef\xbb\xbf"), str(path))
        except OSError as error:
            raise unreadable(path, error) from error


class _Versioned(BaseModel):
    format: int
