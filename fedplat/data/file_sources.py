"""What the kinds of data that are a user's own files have in common. Each format is in readers/ or tables/."""

from __future__ import annotations

import codecs
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from pydantic import Field, field_validator

from fedplat.core.errors import InputError
from fedplat.core.settings import FreeOnResume, InputPath, SitesOwn, UsersKeys, bad_key
from fedplat.data import folders, pools
from fedplat.data.blocks import Block
from fedplat.data.federated import PartitionedData, Samples
from fedplat.data.preprocessing import LoadOptions, Preprocessing
from fedplat.data.sources import Divided, MemoryMb


class Files(Divided):
    """If the files say whose each sample is, that overrides `clients` and `partition`."""

    path: SitesOwn[InputPath[FreeOnResume[str | None]]] = Field(None, description="the file or the folder")
    test_path: SitesOwn[InputPath[FreeOnResume[str | None]]] = Field(
        None, description="a test set for the server, in the same form"
    )
    memory_mb: SitesOwn[FreeOnResume[MemoryMb]] = None
    counts_itself: ClassVar[bool] = True

    def folder_or_file(self) -> Path:
        if self.path is None:
            raise InputError(f"data.path: the kind {self.kind!r} needs the path of a file or a folder.")
        if not Path(self.path).exists():
            raise InputError(f"data.path: there is no file or folder {self.path}.")
        return Path(self.path)

    def parts(self) -> tuple[Path, Path | None]:
        """Where the clients' samples are, and any test set."""
        train, test = folders.train_and_test(self.folder_or_file())
        return train, Path(self.test_path) if self.test_path else test

    @property
    def has_test(self) -> bool:
        with suppress(InputError):
            return self.parts()[1] is not None
        return self.test_path is not None

    @abstractmethod
    def new_samples(
        self, path: Path, known: Preprocessing, labelled: bool, is_test: bool, options: LoadOptions = LoadOptions()
    ) -> tuple[Samples, list[str]]:
        """Other files of this kind, as a model with that preprocessing takes them, and any name for each sample."""


def _codec_name(name: str) -> str:
    try:
        # This also refuses a codec that is not of text, such as base64.
        return "".encode(name).decode(name) + codecs.lookup(name).name
    except (LookupError, ValueError):
        raise bad_key("", f"found {name!r}, but it should be an encoding such as utf-8 or cp1251.") from None


class TextFiles(Files):
    """Files that are text, or may be."""

    encoding: SitesOwn[FreeOnResume[UsersKeys[str | dict[str, str] | None]]] = Field(
        None, description="such as cp1252, or a table of file names and their encodings; none: UTF-8"
    )

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, given: str | dict[str, str] | None) -> str | dict[str, str] | None:
        if isinstance(given, dict):
            return {file: _codec_name(name) for file, name in given.items()}
        return given and _codec_name(given)

    def encoding_of(self, file: Path) -> str:
        return (self.encoding.get(file.name) if isinstance(self.encoding, dict) else self.encoding) or "utf-8"


class Arrays(Files):
    """Files whose samples need no statistics to become arrays."""

    full_scale: ClassVar[float | None] = None

    @abstractmethod
    def blocks(self, path: Path, options: LoadOptions, *, is_test: bool = False) -> Iterator[Block]:
        """The samples there. Those with no owner's name are for the partition to divide."""

    def load(self, seed: int, options: LoadOptions = LoadOptions()) -> PartitionedData:
        train, test = self.parts()
        held_out = None if test is None else self.blocks(test, options, is_test=True)
        data = self._pooled(self.blocks(train, options), held_out, options)
        return self.divided(data.pool, data.preprocessing, data.test, seed) if list(data.names) == [""] else data

    def _pooled(self, train: Iterable[Block], test: Iterable[Block] | None, options: LoadOptions) -> PartitionedData:
        return pools.pool_blocks(
            train, test, options, full_scale=self.full_scale, memory_mb=self.memory_mb, finite=True
        )

    def without_clients(self, test: Path | None, options: LoadOptions) -> tuple[Preprocessing, Samples | None]:
        """What a server has that cannot read the clients' files."""
        if test is None:
            raise InputError(
                f"data.path: the server cannot read {self.path or 'any data'}, and needs some samples of every class "
                "to size the model. Give it --test-data."
            )
        data = self._pooled(self.blocks(test, options, is_test=True), None, options)
        return data.preprocessing, data.pool

    def new_samples(
        self, path: Path, known: Preprocessing, labelled: bool, is_test: bool, options: LoadOptions = LoadOptions()
    ) -> tuple[Samples, list[str]]:
        return pools.prepare_samples(self.blocks(path, options, is_test=is_test), known, labelled, self.memory_mb), []
