"""The data kind `images`: folders of CLASS/file, or of CLIENT/CLASS/file."""

from __future__ import annotations

import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
from pydantic import Field

from fedplat.core.errors import InputError
from fedplat.data.blocks import Block
from fedplat.data.federated import Samples
from fedplat.data.file_sources import Arrays
from fedplat.data.folders import entries, files_in
from fedplat.data.memmap import Array
from fedplat.data.preprocessing import LoadOptions, Preprocessing
from fedplat.data.sources import Sizes

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".pgm", ".ppm")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_BLOCK_BYTES = 64e6


class Images(Arrays):
    """A folder of images, as CLASS/file or CLIENT/CLASS/file."""

    kind: str = "images"
    size: Sizes | None = Field(None, min_length=2, max_length=2, description="height and width to resize to")
    grey: bool = Field(False, description="one channel, and not three")
    full_scale: ClassVar[float | None] = 255

    def blocks(self, path: Path, options: LoadOptions, *, is_test: bool = False) -> Iterator[Block]:
        first: tuple[Path, tuple[int, ...]] | None = None
        for owner, label, files in _listing(path):
            images: list[Array] = []
            for file in files:
                images.append(pixels := _pixels(file, self.size, self.grey))
                first = first or (file, pixels.shape)
                if pixels.shape != first[1]:
                    sizes = [f"{height} high and {width} wide" for _, height, width in (pixels.shape, first[1])]
                    raise InputError(
                        f"{file} is {sizes[0]}, and {first[0]} is {sizes[1]}. Set data.size = [HEIGHT, WIDTH]."
                    )
                if file is files[-1] or len(images) * pixels.nbytes > _BLOCK_BYTES:
                    labels = None if label is None else np.full(len(images), label)
                    yield Block(str(file.parent), np.stack(images), labels, owner)
                    images = []

    def new_samples(
        self, path: Path, known: Preprocessing, labelled: bool, is_test: bool, options: LoadOptions = LoadOptions()
    ) -> tuple[Samples, list[str]]:
        sized = self.model_copy(update={"size": known.input_shape[1:]})
        samples, _ = Arrays.new_samples(sized, path, known, labelled, is_test, options)
        files = (file for _, _, own in ([] if labelled else _listing(path)) for file in own)
        return samples, [file.relative_to(path if path.is_dir() else path.parent).as_posix() for file in files]


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def _listing(path: Path) -> list[tuple[str, str | None, list[Path]]]:
    """Each client's name, a class, and its files. Images that lie in no class's folder have no label."""
    if not path.is_dir() or not _subfolders(path):
        return [("", None, files_in(path, SUFFIXES))]
    has_clients = any(map(_subfolders, _subfolders(path)))
    owners = [(inner.name, inner) for inner in _subfolders(path)] if has_clients else [("", path)]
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
    from PIL import Image, ImageOps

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
