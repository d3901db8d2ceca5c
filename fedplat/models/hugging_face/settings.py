"""The settings of a pretrained model's adapter."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from fedplat.core.settings import Settings


class Lora(Settings):
    """LoRA (Hu and others, 2021): each adapted weight W stays frozen, and acts as W + (alpha / rank) B A.

    By default A stays at its random start too, as in FFA-LoRA (Sun and others, 2024). The weight is then linear in
    what is trained, so the mean of the clients' B gives exactly the mean of their weights.
    """

    rank: int = Field(8, ge=1, le=4096, description="the rows of A, and the columns of B")
    alpha: float | None = Field(None, gt=0, le=1e6, description="scales the adapter; none: twice the rank")
    dropout: float = Field(0.0, ge=0, lt=1, description="on the adapter's inputs")
    targets: Annotated[list[str], Field(min_length=1)] | Literal["all-linear"] | None = Field(
        None, description="the last names of the layers to adapt, or all-linear; none: peft's choice for the model"
    )
    train_a: bool = Field(False, description="train A as well as B; the mean of clients' adapters is then not exact")
