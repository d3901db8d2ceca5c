"""population.safetensors: what a run knows of every client, whether or not it ever had a task."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from fedplat.core.errors import InputError
from fedplat.core.files import write_atomically

#: The samples of a real client that has never joined.
UNKNOWN = -1


@dataclass(frozen=True)
class KnownClients:
    """The first three have an entry for each client."""

    samples: NDArray[np.int64]
    #: Whether it can take no task, as when the model does not fit in its memory.
    is_unable: NDArray[np.bool_]
    #: When it is first online, on the run's clock. A real client has 0 once it has joined, and infinity until then.
    first_online_s: NDArray[np.float32]
    #: The clients whose tasks were still out when the run ended.
    at_work: NDArray[np.int64]
    #: Some clients, and a row for each with its samples of each class.
    labelled: NDArray[np.int64]
    label_counts: NDArray[np.int64]

    def save(self, path: Path) -> None:
        write_atomically(path, safetensors.numpy.save(vars(self)))

    @classmethod
    def load(cls, path: Path) -> KnownClients:
        try:
            return cls(**safetensors.numpy.load(path.read_bytes()))
        except (OSError, safetensors.SafetensorError, TypeError) as error:
            raise InputError(
                f"{path} is damaged ({error}). Delete it, and resume the run to write it again."
            ) from error
