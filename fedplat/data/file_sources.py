"""The kinds of data that are a user's own files. Loading imports what it needs; naming does not."""

from __future__ import annotations

import codecs
import inspect
import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import ConfigDict, Field, field_validator, model_validator

from fedplat.core import usercode
from fedplat.core.errors import InputError, describe
from fedplat.core.settings import bad_key
from fedplat.data import folders
from fedplat.data.preprocessing import LoadOptions, Preprocessing
from fedplat.data.sources import Divided, Source

if TYPE_CHECKING:
    from fedplat.data.blocks import Block
    from fedplat.data.federated import PartitionedData, Samples

Sizes = list[Annotated[int, Field(ge=1, le=10**6)]]
MemoryMb = Annotated[
    float | None, Field(ge=0, le=1e12, description="larger data is mapped from a file; none: 15% of the memory")
]


class Files(Divided):
    """If the files say whose each sample is, that overrides `clients` and `partition`."""

    path: str | None = Field(None, description="the file or the folder")
    test_path: str | None = Field(None, description="a test set for the server, in the same form")
    memory_mb: MemoryMb = None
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
    def new_samples(self, path: Path, known: Preprocessing, labelled: bool, is_test: bool) -> tuple[Samples, list[str]]:
        """Other files of this kind, as a model with that preprocessing takes them, and any name for each sample."""


def _codec_name(name: str) -> str:
    try:
        # This also refuses a codec that is not of text, such as base64.
        return "".encode(name).decode(name) + codecs.lookup(name).name
    except (LookupError, ValueError):
        raise bad_key("", f"found {name!r}, but it should be an encoding such as utf-8 or cp1251.") from None


class TextFiles(Files):
    """Files that are text, or may be."""

    encoding: str | dict[str, str] | None = Field(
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
    def blocks(self, path: Path, *, is_test: bool = False) -> Iterator[Block]:
        """The samples there. Those with no owner's name are for the partition to divide."""

    def class_names(self, first: Block) -> tuple[str, ...] | None:
        return None

    def load(self, seed: int, options: LoadOptions = LoadOptions()) -> PartitionedData:
        train, test = self.parts()
        data = self._pooled(self.blocks(train), None if test is None else self.blocks(test, is_test=True), options)
        return self.divided(data, seed) if list(data.names) == [""] else data

    def _pooled(self, train: Iterator[Block], test: Iterable[Block] | None, options: LoadOptions) -> PartitionedData:
        from fedplat.data.pools import Hints, pooled

        first = list(itertools.islice(train, 1))
        hints = Hints(self.class_names(first[0]) if first else None, self.full_scale, self.memory_mb, is_finite=True)
        return pooled(itertools.chain(first, train), test, options, hints)

    def without_clients(self, test: Path | None, options: LoadOptions) -> tuple[Preprocessing, Samples | None]:
        """What a server has that cannot read the clients' files."""
        if test is None:
            raise InputError(
                f"data.path: the server cannot read {self.path or 'any data'}, and needs some samples of every class "
                "to size the model. Give it --test-data."
            )
        data = self._pooled(self.blocks(test, is_test=True), None, options)
        return data.preprocessing, data.pool

    def new_samples(self, path: Path, known: Preprocessing, labelled: bool, is_test: bool) -> tuple[Samples, list[str]]:
        from fedplat.data.pools import prepare_samples

        return prepare_samples(self.blocks(path, is_test=is_test), known, labelled, self.memory_mb), []


class Npz(Arrays):
    """NumPy arrays `inputs` and `labels`: one .npz file, or a folder with one for each client."""

    kind: str = "npz"
    client_array: str | None = Field(None, description="the array that names each sample's client")
    integers: bool = Field(False, description="inputs are whole numbers, such as tokens, and stay so")
    full_scale: ClassVar[float | None] = 255

    def parts(self) -> tuple[Path, Path | None]:
        from fedplat.data.readers import npz

        train, test = super().parts()
        first = train if train.is_file() else next(iter(sorted(train.glob("[!.]*.npz"))), None)
        return train, test or (train if first and npz.has_test(first) else None)

    def blocks(self, path: Path, *, is_test: bool = False) -> Iterator[Block]:
        from fedplat.data.readers import npz

        files = folders.files_in(path, (".npz",), () if is_test else [self.test_path]) if path.is_dir() else [path]
        key = self.client_array if str(path) == self.path and not is_test else None
        for file, name in zip(files, folders.client_names(files), strict=True):
            if is_test and file.parent == Path(self.path or "") and file != path and not npz.has_test(file):
                continue
            for block in npz.blocks(file, test=is_test, owner=name * path.is_dir(), key=key):
                yield npz.as_model_takes(block, self.integers)


class Images(Arrays):
    """A folder of images, as CLASS/file or CLIENT/CLASS/file."""

    kind: str = "images"
    size: Sizes | None = Field(None, min_length=2, max_length=2, description="height and width to resize to")
    grey: bool = Field(False, description="one channel, and not three")
    full_scale: ClassVar[float | None] = 255

    def blocks(self, path: Path, *, is_test: bool = False) -> Iterator[Block]:
        from fedplat.data.readers import images

        return images.blocks(path, self.size, self.grey)

    def new_samples(self, path: Path, known: Preprocessing, labelled: bool, is_test: bool) -> tuple[Samples, list[str]]:
        from fedplat.data.readers import images

        sized = self.model_copy(update={"size": known.input_shape[1:]})
        samples, _ = Arrays.new_samples(sized, path, known, labelled, is_test)
        files = (file for _, _, own in ([] if labelled else images.listing(path)) for file in own)
        return samples, [file.relative_to(path if path.is_dir() else path.parent).as_posix() for file in files]


class Leaf(Arrays, TextFiles):
    """The JSON of the LEAF benchmark: a file, a folder of them, or one with the folders train and test."""

    kind: str = "leaf"
    shape: Sizes | None = Field(None, max_length=4, description="the shape of one input, such as [1, 28, 28]")

    def blocks(self, path: Path, *, is_test: bool = False) -> Iterator[Block]:
        from fedplat.data.readers import leaf

        return leaf.blocks(path, self.shape, self.encoding_of)

    def class_names(self, first: Block) -> tuple[str, ...] | None:
        from fedplat.data.readers.text import TOKENS

        return TOKENS if first.inputs.dtype.kind == "i" else None


class Text(Arrays, TextFiles):
    """Text, to predict each next character: a folder with a file for each client, a table, or a play."""

    kind: str = "text"
    length: int = Field(80, ge=2, le=10**5, description="characters in a sample")
    speakers: bool = Field(False, description="the file is a play, and each speaker is a client")
    text_column: str | None = Field(None, description="the file is a table, with the text in this column")
    client_column: str | None = Field(None, description="that table's column that names each row's client")

    @model_validator(mode="after")
    def _one_form(self) -> Text:
        if (self.client_column and not self.text_column) or (self.speakers and self.text_column):
            raise bad_key("text_column", "a table needs it, and a play with speakers does not take it.")
        return self

    def _is_table(self, path: Path) -> bool:
        return bool(self.text_column) and path.suffix.lower() != ".txt" and path.is_file()

    def _texts(self, path: Path, is_test: bool) -> Iterator[tuple[str, str]]:
        from fedplat.data.readers import text

        encoding = self.encoding_of(path)
        if self._is_table(path):
            may_be_one = is_test or str(path) != self.path
            return text.by_row(path, encoding, self.text_column or "", self.client_column, may_be_one)
        if self.speakers and path.is_file() and (str(path) == self.path or text.is_play(path, encoding)):
            return text.by_speaker(path, encoding)
        files = text.by_file(path, self.encoding_of, None if is_test else self.test_path)
        return ((name * path.is_dir(), content) for name, content in files)

    def blocks(self, path: Path, *, is_test: bool = False) -> Iterator[Block]:

        from fedplat.data.readers import text

        return (text.windows(name, content, self.length) for name, content in self._texts(path, is_test))

    def new_samples(self, path: Path, known: Preprocessing, labelled: bool, is_test: bool) -> tuple[Samples, list[str]]:
        """With no labels, a sample is the end of a text, for the model to go on from."""
        from fedplat.data import pools
        from fedplat.data.readers import text

        if labelled:
            return super().new_samples(path, known, labelled, is_test)
        if self._is_table(path):
            prompts = text.each_row(path, self.encoding_of(path), self.text_column or "")
        else:
            prompts = text.by_file(path, self.encoding_of, None)
        ends = [text.ending(name, prompt, self.length) for name, prompt in prompts]
        return pools.prepare_samples(ends, known, False), [str(block.owner) for block in ends]

    def class_names(self, first: Block) -> tuple[str, ...]:
        from fedplat.data.readers.text import TOKENS

        return TOKENS

    def without_clients(self, test: Path | None, options: LoadOptions) -> tuple[Preprocessing, Samples | None]:
        from fedplat.data.readers.text import TOKENS

        known = Preprocessing(task="next-token", input_shape=[self.length], input_type="int64", classes=list(TOKENS))
        return known, self.new_samples(test, known, True, True)[0] if test else None


class UsersData(Source):
    """A function of the user's. The table's other keys are its keyword arguments."""

    model_config = ConfigDict(extra="allow")
    memory_mb: MemoryMb = None
    counts_itself: ClassVar[bool] = True

    def load(self, seed: int, options: LoadOptions = LoadOptions()) -> PartitionedData:
        from fedplat.core import seeding
        from fedplat.data.from_python import gather

        try:
            loader: Any = usercode.load(self.kind)
            offered = {"seed": seed, "clients": self.clients}
            arguments = {name: value for name, value in offered.items() if name in inspect.signature(loader).parameters}
            with seeding.seeded_torch(seed, "loader"):
                found = loader(**arguments | (self.model_extra or {}))
            parts = found if isinstance(found, Mapping) and "clients" in found else {"clients": found}
            if unknown := parts.keys() - {"clients", "test", "classes"}:
                raise InputError(
                    f"it returned the key {unknown.pop()!r}. Beside clients there may be test and classes."
                )
            names = None if parts.get("classes") is None else [str(name) for name in parts["classes"]]
            return gather(parts["clients"], parts.get("test"), seed, options, names, self.memory_mb)
        except InputError as error:
            raise InputError(f"data.kind: {error}") from error
        except (Exception, SystemExit) as error:
            raise InputError(f"data.kind: {usercode.without_folder(self.kind)} raised {describe(error)}") from error
