"""Finds a public data set: the user's copy, the system's, or a checked download into a cache."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path

from fedplat.core.errors import InputError
from fedplat.core.files import cache_folder
from fedplat.data.readers import idx

log = logging.getLogger("fedplat")


@dataclass(frozen=True)
class Origin:
    """Where a data set comes from. `checksums` are those of its `files`, in their order."""

    name: str
    url: str
    checksums: tuple[str, ...]
    system_folder: Path | None = None
    debian_package: str | None = None
    files: tuple[str, ...] = tuple(f"{name}.gz" for name in idx.FILES)


MNIST = Origin(
    "mnist",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    (
        "sha256:440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "sha256:3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "sha256:8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "sha256:f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
)
FASHION_MNIST = Origin(
    "fashion-mnist",
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    (
        "sha256:3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "sha256:a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "sha256:346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "sha256:67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    ),
    system_folder=Path("/usr/share/datasets/fashion-mnist"),
    debian_package="dataset-fashion-mnist",
)
CIFAR_10 = Origin(
    "cifar-10",
    "https://www.cs.toronto.edu/~kriz/",
    ("sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",),
    files=("cifar-10-binary.tar.gz",),
)
CIFAR_100 = Origin(
    "cifar-100",
    CIFAR_10.url,
    ("sha256:58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",),
    files=("cifar-100-binary.tar.gz",),
)


def locate(origin: Origin, path: str | None) -> Path:
    """The folder that holds the data set's files."""
    if path is not None:
        if len(origin.files) > 1 and not Path(path).is_dir():
            raise InputError(f"data.path: {path} is not a folder. Name the folder that holds the four IDX files.")
        return Path(path)
    if origin.system_folder and all(idx.find(origin.system_folder, name) for name in idx.FILES):
        return origin.system_folder
    return _download(origin)


def _download(origin: Origin) -> Path:
    import pooch

    folder = cache_folder() / origin.name
    pooch.get_logger().setLevel(logging.WARNING)
    for file, checksum in zip(origin.files, origin.checksums, strict=True):
        if not (folder / file).exists():
            log.info("Downloading %s%s to %s", origin.url, file, folder)
        try:
            pooch.retrieve(origin.url + file, checksum, fname=file, path=folder)
        except ValueError as error:
            raise InputError(f"{origin.url}{file} failed its checksum and was discarded. {_by_hand(origin)}") from error
        except OSError as error:
            cause = error.strerror or type(error).__name__
            raise InputError(
                f"could not download {origin.url}{file} to {folder} ({cause}). {_by_hand(origin)}"
            ) from error
    return folder


def _by_hand(origin: Origin) -> str:
    files = ", ".join(origin.files)
    package = f" On Debian or Ubuntu, `apt install {origin.debian_package}` does too." if origin.debian_package else ""
    return f"Copy {files} from that address into a folder, and set data.path to it.{package}"
