"""The settings of what a model is to learn, and how it is judged."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field, PlainSerializer, PlainValidator, field_validator

from fedplat.core import usercode
from fedplat.core.errors import suggest
from fedplat.core.settings import NONE, CodeRef, Settings, bad_key

#: Each built-in metric, and the task that it is for.
METRICS = {
    "f1": "classification",
    "auc": "classification",
    "rmse": "regression",
    "mae": "regression",
    "r2": "regression",
}


def _named(value: object) -> str:
    if callable(value):
        return usercode.PassedFunction.of(value)
    if not isinstance(value, str):
        raise bad_key("", f"found {value!r}, but it should be a name, or from Python a function.")
    return value


Code = Annotated[str, PlainValidator(_named), PlainSerializer(str, return_type=str)]


def metric_name(metric: str) -> str:
    return metric.rpartition(":")[2]


class TaskSettings(Settings):
    """What the model is to learn, and how it is judged."""

    kind: Literal["auto", "classification", "regression", "next-token"] = Field(
        "auto", description="auto is next-token for text, and else classification"
    )
    loss: CodeRef[Code | None] = Field(
        None, description="file.py:name of your own; none: cross-entropy, or squared error"
    )
    metrics: CodeRef[list[Code]] = Field(
        [], description="f1, auc, rmse, mae, r2, or file.py:name; regression has its three anyway"
    )

    @field_validator("loss")
    @classmethod
    def _own_code(cls, loss: str | None) -> str | None:
        if loss not in (None, NONE) and not usercode.is_reference(loss or ""):
            raise bad_key("", f"found {loss!r}. Name your own as 'file.py:name' or 'module:name'.")
        return loss

    @field_validator("metrics")
    @classmethod
    def _known_metrics(cls, metrics: list[str]) -> list[str]:
        for metric in metrics:
            if metric not in METRICS and not usercode.is_reference(metric):
                raise bad_key(
                    "", f"unknown metric {metric!r}. {suggest(metric, METRICS)} Or name your own as file.py:name."
                )
        if len(set(map(metric_name, metrics))) < len(metrics):
            raise bad_key("", "two metrics have one name. Give each function its own.")
        return metrics
