"""Reads folders of images: CLASS/file, or CLIENT/CLASS/file."""

from __future__ import annotations

import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedplat.core.errors import InputError
from fedplat.data.blocks import Block
from fedplat.data.folders import entries, files_in
from fedplat.data.memmap import Array

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".pgm", ".ppm")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_BLOCK_BYTES = 64e6


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def has_clients(folder: Path) -> bool:
    return any(_subfolders(inner) for inner in _subfolders(folder))


def listing(path: Path) -> list[tuple[str, str | None, list[Path]]]:
    """Each client's name, a class, and its files. Images that lie in no class's folder have no label."""
    if not path.is_dir():
        return [("", None, [path])]
    if not _subfolders(path):
        return [("", None, files_in(path, SUFFIXES))]
    owners = [(inner.name, inner) for inner in _subfolders(path)] if has_clients(path) else [("", path)]
    for folder in {path, *(folder for _, folder in owners)}:
        for stray in (file for file in entries(folder) if file.suffix.lower() in SUFFIXES and file.is_file()):
            raise InputError(f"{stray} lies in no class's folder. Images go in CLASS/, or all in CLIENT/CLASS/.")
    return [
        (owner, unicodedata.normalize("NFC", inner.name), files_in(inner, SUFFIXES))
        for owner, folder in owners
        for inner in _subfolders(folder)
        if entries(inner)
    ]


def _pixels(file: Path, size: Sequence[int] | None, grey: bool) -> Array:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(file, formats=_FORMATS) as opened:
                image = ImageOps.exif_transpose(opened)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError(f"{file} cannot be read as an image: {error}") from error
    if image.mode == "F":
        raise InputError(f"{file} has floating-point pixels, whose range is not known. Save such images as .npz.")
    if image.mode.startswith("I"):
        # Converting 16 bits directly would clip them, and not scale them.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    image = image.convert("L" if grey else "RGB")
    if size and image.size != (size[1], size[0]):
        image = image.resize((size[1], size[0]), Image.Resampling.BILINEAR)
    return np.moveaxis(np.atleast_3d(np.asarray(image)), 2, 0)


def blocks(path: Path, size: Sequence[int] | None, grey: bool) -> Iterator[Block]:
    first: tuple[Path, tuple[int, ...]] | None = None
    for owner, label, files in listing(path):
        images: list[Array] = []
        for file in files:
            images.append(pixels := _pixels(file, size, grey))
            if pixels.shape != (first := first or (file, pixels.shape))[1]:
                sizes = [f"{height} high and {width} wide" for _, height, width in (pixels.shape, first[1])]
                raise InputError(
                    f"{file} is {sizes[0]}, and {first[0]} is {sizes[1]}. Set data.size = [HEIGHT, WIDTH]."
                )
            if file is files[-1] or len(images) * pixels.nbytes > _BLOCK_BYTES:
                labels = None if label is None else np.full(len(images), label)
                yield Block(str(file.parent), np.stack(images), labels, owner)
                images = []
