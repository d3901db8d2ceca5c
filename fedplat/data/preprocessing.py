"""How a run's data became tensors. It is saved with the model, so that new data can take the same way."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedplat.core.errors import InputError, printable, unreadable
from fedplat.core.run_format import check_format
from fedplat.data.tokenizers import ModelTokenizer

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1
TaskKind = Literal["classification", "regression", "next-token", "multi-label", "segmentation", "other"]
NumberType = Literal["float32", "int64", "int32", "int16", "int8", "uint8", "bool"]
MOST_CLASSES = 10**6
_CACHE_MB = 2000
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
    #: The name of the user's loss, which may tell what the labels are.
    loss: str | None = None
    #: Whether every sample's class must be known before the run.
    needs_classes: bool = False
    #: The settings of these names, for data from Python.
    lazy: bool | Literal["auto"] = "auto"
    memory_mb: float | None = None

    @property
    def cache_bytes(self) -> float:
        """A data set of more than this is never copied."""
        return 1e6 * (_CACHE_MB if self.memory_mb is None else self.memory_mb)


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


class Form(_Stored):
    """Of one sample's tensor."""

    shape: list[Annotated[int, Field(ge=0, le=10**8)]] = Field(max_length=8)
    type: NumberType
    #: Its key in a dict of inputs.
    name: str | None = None

    @classmethod
    def of(cls, batch: Tensor, name: object = None) -> Form:
        kind = str(batch.dtype).removeprefix("torch.")
        if len(shape := batch.shape[1:]) > 8 or kind not in get_args(NumberType):
            raise InputError(
                f"data: a sample is {kind} of shape {tuple(shape)}, and not numbers in up to 8 dimensions."
            )
        return cls.model_validate({"shape": shape, "type": kind, "name": name if isinstance(name, str) else None})


class Preprocessing(_Stored):
    format: int = FORMAT
    task: TaskKind = "classification"
    input_shape: list[Size] = Field(max_length=8)
    #: As the model gets them.
    input_type: NumberType = "float32"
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
    #: Where the inputs are a dict or a tuple, its tensors. It is empty for inputs that are nested further.
    inputs: list[Form] | None = None
    #: A label, where it is not what the task's name says: a class, a row of numbers or a row of tokens.
    label: Form | None = None
    #: Whether a label has a value for each class, along its first dimension.
    is_spread: bool = False
    #: Whether samples differ in size. The shapes are then those of the largest.
    is_ragged: bool = False
    #: Where the items are dicts with one input, its key.
    input_key: str | None = None
    #: The label that the user's loss passes over. It is kept as -100.
    void: int | None = None

    @property
    def outputs(self) -> int:
        return len(self.classes) if self.has_classes else self.values

    @property
    def has_classes(self) -> bool:
        return self.task not in ("regression", "other")

    @property
    def has_class_numbers(self) -> bool:
        """Whether each sample is of one class."""
        return self.task == "classification" and not self.is_spread

    @property
    def lack(self) -> str:
        """Why it is not, for a message."""
        return "the labels are not class numbers" if self.task == "classification" else f"the task is {self.task}"

    @property
    def is_plain(self) -> bool:
        """Whether its inputs fit in one array."""
        return self.inputs is None and not self.is_ragged

    def with_classes(self, count: int) -> Preprocessing:
        """Any new ones are named by their numbers."""
        return self.model_copy(update={"classes": [*self.classes[:count], *map(str, range(len(self.classes), count))]})

    @property
    def has_frames(self) -> bool:
        return bool(self.input_names or self.label_names)

    def as_json(self) -> str:
        optional = ("input_names", "label_names", "inputs", "label", "is_spread", "is_ragged", "input_key", "void")
        unset = {key for key in optional if getattr(self, key) is None or getattr(self, key) is False}
        return self.model_dump_json(indent=1, exclude=unset) + "\n"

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
