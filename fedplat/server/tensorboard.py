"""Writes a run's rounds as TensorBoard's events."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from fedplat.core.run_format import RoundRecord

#: Drawn against the clock and the upload as well as against the round.
_PROGRESS = ("accuracy", "loss")


class TensorBoardWriter:
    def __init__(self, folder: Path, past: Sequence[RoundRecord]) -> None:
        """Earlier events give way to `past`, so that rounds which a resume runs again are there once."""
        from torch.utils.tensorboard import SummaryWriter

        for earlier in folder.glob("events.out.tfevents.*"):
            earlier.unlink()
        self._writer = SummaryWriter(str(folder), flush_secs=5)
        for record in past:
            self.add(record)

    def add(self, record: RoundRecord) -> None:
        own = {f"metrics/{name}": value for name, value in (record.metrics or {}).items()}
        for name, value in (record.as_dict() | own).items():
            if value is not None and name not in ("round", "metrics"):
                self._writer.add_scalar(f"by_round/{name}", value, record.round)
                if name in _PROGRESS:
                    self._writer.add_scalar(f"by_clock_ms/{name}", value, min(round(1e3 * record.clock_s), 2**62))
                    self._writer.add_scalar(f"by_up_bytes/{name}", value, record.up_bytes)

    def close(self) -> None:
        self._writer.close()
