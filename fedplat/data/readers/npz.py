"""The data kind `npz`. Files are read a block at a time, so that one may be larger than memory."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

import numpy as np
from pydantic import Field

from fedplat.core.errors import InputError, unreadable
from fedplat.core.settings import SitesOwn
from fedplat.data import folders
from fedplat.data.blocks import Block
from fedplat.data.file_sources import Arrays
from fedplat.data.memmap import Array
from fedplat.data.preprocessing import LoadOptions

_TRAIN = (("inputs", "labels"), ("x", "y"), ("x_train", "y_train"))
_TEST = (("test_inputs", "test_labels"), ("x_test", "y_test"))
_BLOCK_BYTES = 64e6
_MOST_BYTES, _MOST_SAMPLE_VALUES = 2**41, 10**8
_FORMS = "Give an .npz file with the arrays `inputs` and `labels`."


class Npz(Arrays):
    """NumPy arrays `inputs` and `labels`: one .npz file, or a folder with one for each client."""

    kind: str = "npz"
    client_array: SitesOwn[str | None] = Field(None, description="the array that names each sample's client")
    integers: bool = Field(False, description="inputs are whole numbers, such as tokens, and stay so")
    full_scale: ClassVar[float | None] = 255

    def parts(self) -> tuple[Path, Path | None]:
        train, test = super().parts()
        first = train if train.is_file() else next(iter(sorted(train.glob("[!.]*.npz"))), None)
        return train, test or (train if first and _has_test(first) else None)

    def blocks(self, path: Path, options: LoadOptions, *, is_test: bool = False) -> Iterator[Block]:
        files = folders.files_in(path, (".npz",), () if is_test else [self.test_path])
        key = self.client_array if str(path) == self.path and not is_test else None
        for file, name in zip(files, folders.client_names(files), strict=True):
            if is_test and file.parent == Path(self.path or "") and file != path and not _has_test(file):
                continue
            for block in blocks(file, test=is_test, owner=name * path.is_dir(), key=key):
                yield as_model_takes(block, self.integers)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[zipfile.ZipFile, dict[str, str]]]:
    """The archive, and its members by their arrays' names in lower case."""
    try:
        if not zipfile.is_zipfile(path):
            path.open("rb").close()
            raise InputError(f"{path} is not an .npz file. {_FORMS}")
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MOST_BYTES:
                raise InputError(f"{path} unpacks to more than 2 TiB, which is the most.")
            yield archive, {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
    except InputError:
        raise
    except (ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged, or holds Python objects ({error}). {_FORMS}") from error
    except OSError as error:
        raise unreadable(path, error) from error


def _has_test(path: Path) -> bool:
    with _opened(path) as (_, names):
        return any(inputs in names for inputs, _ in _TEST)


def _pieces(archive: zipfile.ZipFile, name: str) -> Iterator[Array]:
    with archive.open(name) as member:
        read_header = np.lib.format.read_array_header_2_0
        if np.lib.format.read_magic(member) == (1, 0):
            read_header = np.lib.format.read_array_header_1_0
        shape, is_transposed, kind = read_header(member)
        if kind.hasobject:
            raise ValueError("reading them would run code")
        if math.prod(shape) * kind.itemsize > archive.getinfo(name).file_size:
            raise ValueError(f"{name} is shorter than its shape {shape}")
        if math.prod(shape[1:]) > _MOST_SAMPLE_VALUES:
            raise ValueError(f"one sample of {name} has more than 10^8 values")
        if is_transposed or not shape or 0 in shape:
            yield np.frombuffer(member.read(), kind).reshape(shape, order="F").copy(order="C")
            return
        row_bytes = math.prod(shape[1:]) * kind.itemsize
        for first in range(0, shape[0], step := max(1, int(_BLOCK_BYTES / max(row_bytes, 1)))):
            count = min(step, shape[0] - first)
            yield np.frombuffer(bytearray(member.read(count * row_bytes)), kind).reshape(count, *shape[1:])


def blocks(path: Path, *, test: bool = False, owner: str = "", key: str | None = None) -> Iterator[Block]:
    """With `test`, the file's test arrays if it has any. `key` names an array with each sample's client."""
    with _opened(path) as (archive, names):
        pair = next((pair for pair in (_TEST * test + _TRAIN) if pair[0] in names), None)
        if pair is None or (key and key.lower() not in names):
            wanted = f"It has no array {key!r}." if pair else _FORMS
            raise InputError(f"{path} has the arrays {list(names)[:10]}. {wanted}")
        labels, keys = (
            np.concatenate([np.atleast_1d(p) for p in _pieces(archive, names[name])]) if name in names else None
            for name in (pair[1], (key or "").lower())
        )
        done = 0
        for inputs in _pieces(archive, names[pair[0]]):
            own = slice(done, done := done + len(np.atleast_1d(inputs)))
            if any(other is not None and len(other) < done for other in (labels, keys)):
                break
            yield Block(
                str(path), inputs, None if labels is None else labels[own], owner if keys is None else keys[own]
            )
        for name, other in ((pair[1], labels), (key, keys)):
            if other is not None and (len(other) != done or (other is keys and other.ndim > 1)):
                raise InputError(
                    f"{path}: {name} has the shape {other.shape}, but should have one entry for each input."
                )


def as_model_takes(block: Block, integers: bool) -> Block:
    """Bytes of two or three dimensions are images, and get their channels first. Other numbers become floats."""
    inputs = block.inputs
    if integers and inputs.dtype.kind in "iu":
        return block._replace(inputs=inputs.astype(np.int64))
    if inputs.dtype == np.uint8 and inputs.ndim in (3, 4):
        if inputs.ndim == 4 and inputs.shape[3] <= 4 < inputs.shape[1]:
            inputs = np.moveaxis(inputs, 3, 1)
        return block._replace(inputs=inputs[:, None] if inputs.ndim == 3 else inputs)
    return block._replace(inputs=inputs.astype(np.float32)) if inputs.dtype.kind in "iub" else block
