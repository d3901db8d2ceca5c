"""A client's own samples, or a server's own test set: an .npz file, or a folder of IDX files."""

from __future__ import annotations

import os
import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch

from fedplat.core import seeding
from fedplat.core.errors import InputError
from fedplat.core.files import user_path
from fedplat.data import idx
from fedplat.data.federated import Samples
from fedplat.data.passed import ClientData, read_samples

_ARRAYS = ("inputs", "labels")


def take_own(name: str, given: ClientData | str | os.PathLike[str], seed: int, *, test: bool) -> Samples:
    """Samples from Python or from a path. Of a folder's IDX files, this reads the training pair or the `test` pair."""
    if not isinstance(given, str | os.PathLike):
        with seeding.seeded_torch(seed, "data"):
            return read_samples(name, given)
    path = user_path(given)
    if not path.is_dir():
        return read_samples(str(path), _read_npz(path))
    images, labels = idx.read_set(path, test=test)
    return Samples(torch.tensor(images[:, None]), torch.tensor(labels), 255)


def _read_npz(path: Path) -> tuple[np.ndarray, ...]:
    forms = "Give an .npz file with the arrays `inputs` and `labels`, or a folder of IDX files."
    try:
        with path.open("rb") as file:
            if file.read(2) != b"PK":
                raise InputError(f"{path} is not an .npz file. {forms}")
        with np.load(path, allow_pickle=False) as arrays:
            if not set(_ARRAYS) <= set(arrays.files):
                raise InputError(f"{path} has the arrays {arrays.files[:10]}. {forms}")
            return tuple(arrays[name] for name in _ARRAYS)
    except InputError:
        raise
    except (ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged, or holds Python objects ({error}). {forms}") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
