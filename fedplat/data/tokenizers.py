"""From texts to rows of tokens: UTF-8 bytes, or the tokens of a pretrained model."""

from __future__ import annotations

import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedplat.core.errors import InputError
from fedplat.data.hub import LOCAL_AND_NO_CODE, ModelFiles, loading
from fedplat.data.memmap import Array

log = logging.getLogger("fedplat")
#: Stands for no token, past the end of a text: as a next-token label, or as the input of a pretrained model.
PADDING = -100
_TEXTS_AT_ONCE = 1000
#: Its tokens show how a tokenizer treats case, accents, spaces and unknown letters.
_PROBE = "The  caf\u00e9's \u00dcNIQUE re-tokenisation,\tof 12,345.6\nwords \u4e2d\u6587 \U0001f642!"


class Tokenizer(ABC):
    #: The input that fills a window.
    filler = PADDING

    @property
    @abstractmethod
    def names(self) -> Sequence[str]:
        """Each token's text."""

    @abstractmethod
    def joined(self, texts: Sequence[str]) -> Array:
        """The tokens of all of them, after one that marks a beginning."""

    @abstractmethod
    def ending(self, text: str, length: int) -> Array:
        """Its last tokens, for a model to go on from. A short text is padded in front."""

    def windows(self, texts: Sequence[str], length: int) -> tuple[Array, Array]:
        """Inputs, and the token after each. Every token is a label once, and the last window is padded."""
        tokens = self.joined(texts)
        padding = (0, -(len(tokens) - 1) % length)
        inputs = np.pad(tokens[:-1], padding, constant_values=self.filler)
        return inputs.reshape(-1, length), np.pad(tokens[1:], padding, constant_values=PADDING).reshape(-1, length)


class Bytes(Tokenizer):
    """There is no vocabulary to agree on, and no letter is unknown. A line break comes before each text."""

    filler = 0

    @cached_property
    def names(self) -> Sequence[str]:
        return tuple(chr(byte) if byte < 128 else f"<{byte:02X}>" for byte in range(256))

    def joined(self, texts: Sequence[str]) -> Array:
        text = "\n" + "\n".join(filter(None, texts))
        return np.frombuffer(text.encode(errors="replace"), np.uint8).astype(np.int64)

    def ending(self, text: str, length: int) -> Array:
        return np.frombuffer(text.encode(errors="replace").rjust(length, b"\n")[-length:], np.uint8).astype(np.int64)


BYTES = Bytes()


@dataclass(frozen=True)
class ModelTokenizer(Tokenizer):
    """A pretrained model's own. It is loaded when it is first used."""

    files: ModelFiles
    #: The tokens in a sample of texts from Python.
    length: int | None = None

    @cached_property
    def loaded(self) -> Any:
        folder = self.files.folder()
        with loading(self.files, "with its tokenizer"):
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(folder, **LOCAL_AND_NO_CODE)
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        if tokenizer.pad_token is None:
            raise InputError(f"model.kind: the tokenizer of {self.files.name} has no token to pad or end a text with.")
        return tokenizer

    @cached_property
    def names(self) -> Sequence[str]:
        return [self.loaded.decode([token]) for token in range(len(self.loaded))]

    def digest(self) -> str:
        """Of what it does, and not of its files, which each release of transformers writes in its own way."""
        marks = self.loaded.pad_token_id, self.loaded.bos_token_id, self.loaded.eos_token_id
        facts = sorted(self.loaded.get_vocab().items()), marks, self._encode([_PROBE])
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]

    def _encode(self, texts: Sequence[str], **options: Any) -> list[list[int]]:
        # Half of a surrogate pair, as a cut emoji leaves, is no text to the tokenizer.
        whole = [text.encode(errors="replace").decode() for text in texts]
        return list(self.loaded(whole, verbose=False, **options)["input_ids"]) if whole else []

    @property
    def _marks(self) -> tuple[int, int]:
        """The tokens before a text, and after it."""
        first, last = self.loaded.bos_token_id, self.loaded.eos_token_id
        if last is None:
            raise InputError(
                f"model.kind: {self.files.name} has no token for the end of a text, so it is not made to predict the "
                "next token. Name a causal language model, or set data.label to classify the texts."
            )
        return last if first is None else first, last

    def joined(self, texts: Sequence[str]) -> Array:
        (first, last), texts = self._marks, list(filter(None, texts))
        parts = [np.array([first], np.int64)]
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            encoded = self._encode(texts[start : start + _TEXTS_AT_ONCE], add_special_tokens=False)
            parts += (np.array([*tokens, last], np.int64) for tokens in encoded)
        return np.concatenate(parts)

    def ending(self, text: str, length: int) -> Array:
        tokens = [self._marks[0], *self._encode([text], add_special_tokens=False)[0]][-length:]
        return np.array([PADDING] * (length - len(tokens)) + tokens, np.int64)

    def rows(self, place: str, texts: Sequence[str], length: int, warns: bool = True) -> Array:
        """A row for each text to classify, with the marks that the model expects around it. A long one is cut."""
        if length <= (marks := self.loaded.num_special_tokens_to_add()):
            raise InputError(f"data.length: found {length}, but the model's own marks around a text take {marks}.")
        rows, cut = np.full((len(texts), length), PADDING, np.int64), 0
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = texts[start : start + _TEXTS_AT_ONCE]
            for row, (text, tokens) in enumerate(zip(some, self._encode(some), strict=True), start):
                if len(tokens) > length:
                    (tokens,), cut = self._encode([text], truncation=True, max_length=length), cut + 1
                rows[row, : max(len(tokens), 1)] = tokens or self.loaded.pad_token_id
        if cut and warns:
            log.warning("%s: %s of %s texts are cut to %d tokens.", place, f"{cut:,}", f"{len(texts):,}", length)
        return rows
