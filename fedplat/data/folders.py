"""Lists a user's folder of data."""

from __future__ import annotations

import logging
from collections.abc import Collection
from pathlib import Path

from fedplat.core.errors import InputError, unreadable
from fedplat.core.names import natural

log = logging.getLogger("fedplat")
#: What systems and office programs leave behind.
_IGNORED = (".", "~$", "__MACOSX", "Thumbs.db", "desktop.ini")


def entries(folder: Path) -> list[Path]:
    try:
        return sorted((path for path in folder.iterdir() if not path.name.startswith(_IGNORED)), key=natural)
    except OSError as error:
        raise unreadable(folder, error) from error


def files_in(folder: Path, suffixes: Collection[str], but: Collection[str | None] = ()) -> list[Path]:
    """The files of these kinds, by name, with a warning of whatever else is there. A file stands for itself."""
    if not folder.is_dir():
        return [folder]
    found = [path for path in entries(folder) if str(path) not in but]
    files = [path for path in found if path.suffix.lower() in suffixes and not path.is_dir()]
    if not files:
        raise InputError(f"{folder} has no file that ends in {', '.join(suffixes)}.")
    if others := sorted(set(found) - set(files), key=natural):
        more = f" and {len(others) - 3:,} more" if len(others) > 3 else ""
        log.warning("In %s, these are not read: %s%s.", folder, ", ".join(path.name for path in others[:3]), more)
    return files


def client_names(files: Collection[Path]) -> list[str]:
    stems = [file.stem for file in files]
    for file in (file for file in files if file.stem.lower() == "test" and len(files) > 1):
        log.warning("%s is trained on, as a client. If it is the test set, name it in data.test_path.", file)
    return stems if len(set(stems)) == len(stems) else [file.name for file in files]


def train_and_test(folder: Path) -> tuple[Path, Path | None]:
    """The folders `train` and `test` inside it, as LEAF and many image sets have them; else the folder itself."""
    inner = {path.name.lower(): path for path in entries(folder) if path.is_dir()} if folder.is_dir() else {}
    if "train" not in inner:
        return folder, None
    return inner["train"], next((inner[name] for name in ("test", "val", "valid", "validation") if name in inner), None)
