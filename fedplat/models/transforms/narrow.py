"""Narrow models for weak devices, after HeteroFL (Diao, Ding and Tarokh, 2021) and FedRolex (Alam and others, 2022)."""

from __future__ import annotations

from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator

from fedplat.core.settings import SentToClients, bad_key
from fedplat.models.transforms.base import Narrowing, Transform


class Narrow(Transform):
    """A device that is too small for the model trains some of each layer's channels, or of an adapter's ranks."""

    kind: str = "narrow"
    widths: SentToClients[list[Annotated[float, Field(gt=0, lt=1)]]] = Field(
        [0.5, 0.25], min_length=1, max_length=16, description="the narrow models, as shares of the channels"
    )
    window: SentToClients[Literal["first", "rolling"]] = Field(
        "first", description="which channels: always the first, or a window that moves on by one in each round"
    )
    scaling: SentToClients[float] = Field(
        0.5, ge=0, le=1, description="a layer with a share r of its inputs has its weights scaled by r ^ -this"
    )
    required: SentToClients[bool] = Field(
        True, description="refuse a run whose model cannot be narrowed; false: train only the whole one then"
    )

    dp_safe: ClassVar[bool] = False

    @field_validator("widths")
    @classmethod
    def _once_each(cls, widths: list[float]) -> list[float]:
        if len(set(widths)) < len(widths):
            raise bad_key("", f"found {widths}, but each width should be there once.")
        return sorted(widths, reverse=True)

    @property
    def narrowing(self) -> Narrowing:
        return Narrowing(self.widths, self.window == "rolling", self.scaling, self.required)
