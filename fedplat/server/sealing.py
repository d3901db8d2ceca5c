"""Makes a finished private run's checkpoint safe to share."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import torch

from fedplat.pipeline.downlink import without_clients
from fedplat.server.checkpoint import Checkpoint

#: The entry of a run's identity that would tell whether a guess at the data is right.
DATA_HASH = "the data"


def seal_checkpoint(path: Path) -> None:
    """Keep only what follows from the noisy models. The keys go, so a run that is extended draws new ones."""
    whole = Checkpoint.load(path, torch.device("cpu"))
    parts = {
        "optimizer": whole.parts.get("optimizer", {}),
        "downlink": without_clients(whole.parts.get("downlink", {})),
    }
    identity = {key: value for key, value in whole.identity.items() if key != DATA_HASH}
    replace(whole, identity=identity, parts=parts, clients={}, flights={}, tuning={}).save(path)
