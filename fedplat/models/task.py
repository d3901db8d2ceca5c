"""The settings of what a model is to learn, and how it is judged."""

from __future__ import annotations

from typing import Literal

from pydantic import Field, field_validator

from fedplat.core import usercode
from fedplat.core.errors import suggest
from fedplat.core.settings import NONE, Code, CodeRef, Settings, bad_key
from fedplat.data.preprocessing import TaskKind

_WITH_CLASSES = ("classification", "multi-label", "segmentation")
#: Each built-in metric, and the tasks that it is for.
METRICS = {
    **dict.fromkeys(("f1", "precision", "recall", "dice", "miou"), _WITH_CLASSES),
    "auc": _WITH_CLASSES[:2],
    **dict.fromkeys(("rmse", "mae", "r2"), ("regression",)),
}
#: The metrics that a task has without being asked.
ALWAYS = {"regression": ("rmse", "mae", "r2"), "segmentation": ("dice", "miou"), "multi-label": ("f1",)}


def metric_name(metric: str) -> str:
    return metric.rpartition(":")[2]


class TaskSettings(Settings):
    """What the model is to learn, and how it is judged."""

    kind: Literal["auto", TaskKind] = Field("auto", description="auto goes by the labels and the loss")
    loss: CodeRef[Code | None] = Field(
        None, description="file.py:name of your own; none: the module's own, or the task's"
    )
    metrics: CodeRef[list[Code]] = Field(
        [], description="f1, precision, recall, auc, dice, miou, rmse, mae, r2, or file.py:name"
    )
    per_label: bool = Field(False, description="give each built-in metric for each class or label too")

    @property
    def has_own_code(self) -> bool:
        return self.loss is not None or any(metric not in METRICS for metric in self.metrics)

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
