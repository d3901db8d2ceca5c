"""Reads the IDX files that MNIST and Fashion-MNIST come in, gzipped or plain."""

from __future__ import annotations

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedplat.core.errors import InputError, unreadable

FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
_MOST_BYTES = 2**31
_REPLACE = "Replace it with a whole copy."


def find(folder: Path, name: str) -> Path | None:
    """Find a file under its usual names, in `folder` or in the `raw` folder that torchvision makes there."""
    spellings = (f"{name}.gz", name, name.replace("-idx", ".idx"))
    paths = (place / spelling for place in (folder, folder / "raw") for spelling in spellings)
    return next((path for path in paths if path.is_file()), None)


def read(path: Path, dimensions: int) -> NDArray[np.uint8]:
    """Read an array of bytes. No more is unpacked than the header announces."""
    try:
        with path.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            header = stream.read(4 + 4 * dimensions)
            if len(header) < 4 + 4 * dimensions or header[:4] != bytes([0, 0, 8, dimensions]):
                raise InputError(f"{path} does not begin as an IDX file of {dimensions} dimensions. {_REPLACE}")
            shape = struct.unpack(f">{dimensions}I", header[4:])
            expected = math.prod(shape)
            if not 0 < expected <= _MOST_BYTES:
                raise InputError(f"{path} announces the shape {shape}; it should hold 1 byte to 2 GiB. {_REPLACE}")
            body = stream.read(expected + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is truncated or damaged ({error}). {_REPLACE}") from error
    except OSError as error:
        raise unreadable(path, error) from error
    if len(body) != expected:
        found = f"is truncated: it holds {len(body):,}" if len(body) < expected else "holds more than all"
        raise InputError(f"{path} {found} of the {expected:,} bytes that its header announces. {_REPLACE}")
    return np.frombuffer(body, np.uint8).reshape(shape)


Labelled = tuple[NDArray[np.uint8], NDArray[np.int64]]


def read_folder(folder: Path, classes: int) -> tuple[Labelled, Labelled]:
    """The training and test sets in `folder`."""
    if missing := [name for name in FILES if find(folder, name) is None]:
        raise InputError(f"data.path: {folder} has no {missing[0]}. It needs, gzipped or not: {', '.join(FILES)}.")
    train, test = read_set(folder, classes, test=False), read_set(folder, classes, test=True)
    if (size := train[0].shape[1:]) != (other := test[0].shape[1:]):
        raise InputError(
            f"{find(folder, FILES[0])} has images of {size} pixels, but {find(folder, FILES[2])} of {other}."
        )
    return train, test


def read_set(folder: Path, classes: int = 256, *, test: bool) -> Labelled:
    """The training set in `folder`, or the test set. The other need not be there."""
    names = FILES[2:] if test else FILES[:2]
    images_path, labels_path = (find(folder, name) for name in names)
    if images_path is None or labels_path is None:
        raise InputError(f"{folder} needs, gzipped or not, {' and '.join(names)}.")
    images, labels = read(images_path, 3), read(labels_path, 1)
    if len(images) != len(labels):
        raise InputError(f"{images_path} has {len(images):,} images, but {labels_path} has {len(labels):,} labels.")
    if labels.max() >= classes:
        raise InputError(f"{labels_path} has the label {labels.max()}, but labels run from 0 to {classes - 1}.")
    return images, labels.astype(np.int64)
