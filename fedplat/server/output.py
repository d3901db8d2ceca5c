"""The settings of what a run stores."""

from __future__ import annotations

from pydantic import Field, field_validator

from fedplat.core import extras
from fedplat.core.errors import InputError
from fedplat.core.settings import Settings, bad_key


class Output(Settings):
    """What a run stores."""

    report: bool = Field(True, description="write report.html when the run ends")
    tensorboard: bool = Field(False, description="also write each round to tensorboard/ in the run folder")
    checkpoint_every: int | None = Field(
        None, ge=1, description="rounds between checkpoints; none: 1 if deployed, else as 2% of the wall time pays for"
    )

    @field_validator("tensorboard")
    @classmethod
    def _installed(cls, wanted: bool) -> bool:
        try:
            extras.require("it", "tensorboard", *["tensorboard"] * wanted)
        except InputError as error:
            raise bad_key("", str(error)) from None
        return wanted
