"""The settings of what a run stores."""

from __future__ import annotations

from pydantic import Field

from fedplat.core.settings import Settings


class Output(Settings):
    """What a run stores."""

    report: bool = Field(True, description="write report.html when the run ends")
    checkpoint_every: int | None = Field(
        None, ge=1, description="rounds between checkpoints; none: 1 if deployed, else as 2% of the wall time pays for"
    )
