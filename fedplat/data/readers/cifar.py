"""Reads the binary version of CIFAR-10 and CIFAR-100. The Python version is pickles, which fedplat never opens."""

from __future__ import annotations

import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedplat.core.errors import InputError
from fedplat.data.readers.idx import Labelled

_PIXELS = 3 * 32 * 32
_MOST_BYTES = 2**28


@dataclass(frozen=True)
class Contents:
    train: tuple[str, ...]
    test: str
    names: str
    #: Bytes before an image's pixels, of which the last is its label.
    label_bytes: int


TEN = Contents(tuple(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin", "batches.meta.txt", 1)
HUNDRED = Contents(("train.bin",), "test.bin", "fine_label_names.txt", 2)


def _files(path: Path, wanted: tuple[str, ...], archive_name: str) -> dict[str, bytes]:
    """From the archive, or from the folder that it was unpacked in or to."""
    try:
        for folder in (path, *sorted(path.glob("cifar-*"))) if path.is_dir() else ():
            if all((folder / name).is_file() for name in wanted):
                return {name: (folder / name).read_bytes() for name in wanted}
        found = {}
        with tarfile.open(path / archive_name if path.is_dir() else path, "r|*") as archive:
            for member in archive:
                is_wanted = (name := Path(member.name).name) in wanted and member.size <= _MOST_BYTES
                if is_wanted and member.isfile() and (file := archive.extractfile(member)):
                    found[name] = file.read()
        return {name: found[name] for name in wanted}
    except (OSError, EOFError, KeyError, tarfile.TarError, zlib.error) as error:
        raise InputError(
            f"data.path: {path} is not {archive_name}, and holds neither it nor its files ({error}). "
            "The Python version of CIFAR is pickled, and is not read."
        ) from error


def read(path: Path, contents: Contents, archive_name: str) -> tuple[Labelled, Labelled, list[str]]:
    files = _files(path, (*contents.train, contents.test, contents.names), archive_name)
    names = files[contents.names].decode(errors="replace").split()

    def images(*parts: str) -> Labelled:
        width = contents.label_bytes + _PIXELS
        if any(not files[part] or len(files[part]) % width for part in parts):
            raise InputError(f"data.path: a file of {path} is not whole. Replace it with a whole copy.")
        rows = np.frombuffer(b"".join(files[part] for part in parts), np.uint8).reshape(-1, width)
        if (labels := rows[:, contents.label_bytes - 1].astype(np.int64)).max() >= len(names):
            raise InputError(f"data.path: {path} has the label {labels.max()}, and names {len(names)} classes.")
        return rows[:, contents.label_bytes :].reshape(-1, 3, 32, 32), labels

    return images(*contents.train), images(contents.test), names
