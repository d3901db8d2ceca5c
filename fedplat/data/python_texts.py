"""Texts that are passed from Python, as the tokens of a pretrained model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedplat.core.errors import InputError
from fedplat.data.blocks import Block
from fedplat.data.pools import as_array
from fedplat.data.preprocessing import Preprocessing
from fedplat.data.tokenizers import ModelTokenizer

#: The tokens in a sample, unless `model.length` is set or the model takes fewer.
_LENGTH = 128


def text_block(
    place: str,
    entry: Any,
    tokenizer: ModelTokenizer | None,
    owner: str = "",
    known: Preprocessing | None = None,
    labelled: bool = True,
) -> Block | None:
    """Of texts with labels, or of texts alone, which are to be continued. None if `entry` holds no texts.

    With `known`, as a trained model takes them.
    """
    if tokenizer is None or (found := _texts_and_labels(place, entry)) is None:
        return None
    texts, labels = found
    length = known.input_shape[0] if known else tokenizer.length or min(_LENGTH, tokenizer.loaded.model_max_length)
    if not (known.task == "next-token" if known else labels is None):
        return Block(place, tokenizer.rows(place, texts, length), labels, owner)
    if labelled:
        return Block(place, *tokenizer.windows(texts, length), owner, classes=tokenizer.names)
    return Block(place, np.array([tokenizer.ending(text, length) for text in texts], np.int64), None, owner)


def _texts_and_labels(place: str, entry: Any) -> tuple[list[str], Any] | None:
    """From a list of texts, a pair (texts, labels), or a frame or Hugging Face data set with `text` and `label`."""
    labels: Any = None
    if "text" in (columns := list(getattr(entry, "column_names", getattr(entry, "columns", ())))):
        entry, labels = list(entry["text"]), list(entry["label"]) if "label" in columns else None
    elif isinstance(entry, tuple | list) and len(entry) == 2 and _has_texts(entry[0]):
        entry, labels = entry
    if not _has_texts(entry):
        return None
    for row, text in enumerate(texts := list(entry)):
        if not isinstance(text, str):
            raise InputError(f"{place}: text {row} is {text!r:.40}, but every text should be a string.")
    if labels is not None and (labels := as_array(labels)).dtype == object:
        if not all(isinstance(label, str) for label in labels.flat):
            raise InputError(f"{place}: some of its labels are missing, or are not words like the others.")
        labels = labels.astype(str)
    return texts, labels


def _has_texts(value: Any) -> bool:
    is_column = isinstance(value, Sequence) or getattr(value, "ndim", None) == 1
    return is_column and not isinstance(value, str) and isinstance(next(iter(value), None), str)
