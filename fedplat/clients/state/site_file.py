"""What a client process keeps across restarts."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from fedplat.core.errors import RunError
from fedplat.core.files import STATE
from fedplat.core.serialization import load_values, save_values

#: The version of a client's state file.
STATE_FORMAT = 1


class ClientMemory:
    """Tensors and plain values in `folder`. What was saved under another `identity` does not apply, and is replaced."""

    def __init__(self, folder: Path, identity: str, device: torch.device) -> None:
        self._path, self._identity = folder / STATE, identity
        stored = load_values(self._path, STATE_FORMAT, "client's state", device) if self._path.exists() else {}
        self.values: dict[str, Any] = stored["values"] if stored.get("identity") == identity else {}

    def save(self) -> None:
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            save_values(self._path, {"identity": self._identity, "values": self.values}, STATE_FORMAT, secret=True)
        except OSError as error:
            raise RunError(f"could not write {self._path}: {error.strerror}.") from error
