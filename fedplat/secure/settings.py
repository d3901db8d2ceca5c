"""The part `strategy.secure`, which says whether the server sees single updates."""

from __future__ import annotations

from collections.abc import Iterable
from typing import ClassVar, Self

from pydantic import Field, model_validator

from fedplat.core.settings import Slot, bad_key
from fedplat.core.traits import StrategyPart


class Secure(StrategyPart):
    """The server sees each client's update."""

    kind: str = "none"
    dp_safe: ClassVar[bool] = True
    is_on: ClassVar[bool] = False


class Masks(Secure):
    """Clients mask their updates, so that the server learns only their sum (Bell et al., 2020)."""

    kind: str = "masks"
    min_clients: int = Field(3, ge=2, le=10**6, description="the fewest clients in a sum")
    dropouts: float = Field(
        0.25, ge=0, lt=0.5, description="the share of a sum's clients that may leave between its exchanges"
    )
    colluders: float = Field(0.05, ge=0, lt=1, description="the share of them that may work with the server")
    all_neighbours: bool = Field(False, description="each client masks with every other, however many there are")
    bits: int = Field(10, ge=7, le=24, description="for each value; the sum of n clients adds log2(n) / 2")
    rank: int | None = Field(
        None, ge=1, le=1024, description="send each weight matrix along so many shared directions; none: whole"
    )
    feedback: float = Field(
        1.0, ge=0, le=1, description="with rank: the share of what was left out that joins the client's next update"
    )
    planned: bool | None = Field(
        None, description="the server sets each client's rate and weight; none: if another part needs that"
    )

    is_on: ClassVar[bool] = True
    needs_cohort: ClassVar[bool] = True
    needs_training: ClassVar[bool] = True
    needs_whole_model: ClassVar[bool] = True

    @model_validator(mode="after")
    def _can_be_withstood(self) -> Masks:
        if 2 * self.dropouts + self.colluders >= 1:
            raise bad_key("colluders", "twice the dropouts and the colluders together must be less than 1.")
        return self

    @property
    def keeps_state(self) -> bool:  # type: ignore[override]
        return self.rank is not None and self.feedback > 0

    def beside(self, parts: Iterable[StrategyPart]) -> Self:
        if self.planned is not None:
            return self
        return self.model_copy(update={"planned": any(part.sets_shares for part in parts)})


SECURE: Slot[Secure] = Slot("strategy.secure", Secure, Masks)
