"""Samples that are not the experiment's own: a client's, a server's test set, or new ones for a trained model."""

from __future__ import annotations

import os
from collections.abc import Iterator

from fedplat.core.errors import InputError
from fedplat.core.files import PathLike, user_path
from fedplat.data.blocks import Block
from fedplat.data.federated import PartitionedData
from fedplat.data.from_python import ClientData, Entry, pooled
from fedplat.data.pools import pool_blocks
from fedplat.data.preprocessing import LoadOptions
from fedplat.data.readers import idx, npz

SiteData = ClientData | PathLike


def file_blocks(given: PathLike, *, test: bool) -> Iterator[Block]:
    """Of an .npz file, or a folder of IDX files, of which it reads the training pair or the `test` pair."""
    if (path := user_path(given)).is_dir():
        images, labels = idx.read_set(path, test=test)
        yield Block(str(path), images[:, None], labels)
    else:
        for block in npz.blocks(path, test=test):
            is_image = block.inputs.dtype == "uint8" and block.inputs.ndim > 2
            yield npz.as_model_takes(block, integers=False) if is_image else block


def load_site_data(name: str, given: SiteData, seed: int, options: LoadOptions, *, test: bool) -> PartitionedData:
    """As one client's data. From a file, bytes are pixels."""
    if isinstance(given, str | os.PathLike):
        data = pool_blocks(file_blocks(given, test=test), None, options, full_scale=255)
    else:
        data = pooled([Entry(name, given)], [], seed, options, None)
    is_numbered = all(label == str(number) for number, label in enumerate(data.class_names))
    if data.preprocessing.task == "classification" and not is_numbered:
        advice = (
            "Give class numbers, or a file of data.kind = 'text'." if options.tokenizer else "Use data.kind = 'npz'."
        )
        raise InputError(f"{name}: its labels are words, which others would number otherwise. {advice}")
    return data
