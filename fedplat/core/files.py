"""Writing files so that nothing is lost."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import platformdirs
from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from fedplat.core.errors import InputError, RunError, unreadable
from fedplat.core.run_format import PREPROCESSING, STATUS, check_format

PathLike = str | os.PathLike[str]
LOCK = ".lock"
_PARTIAL = ".partial"
#: In a site's state folder.
STATE, SITE_LOG, OWN_MODEL = "state.safetensors", "client.log", "own-model"
LEDGER = "privacy.json"
_SITE_FILES = (LOCK, STATE, LEDGER, SITE_LOG, OWN_MODEL, PREPROCESSING, STATUS)


def write_atomically(
    path: Path,
    content: bytes | str | list[memoryview],
    *,
    secret: bool = False,
    durable: bool = True,
    shared: bool = False,
) -> None:
    """After a crash or on a full disk, `path` holds either all of its old content or all of the new.

    A list is written part by part. A `shared` file may be written by several processes at once.
    """
    partial = path.with_name(f".{path.name}{uuid.uuid4().hex if shared else ''}{_PARTIAL}")
    try:
        if secret:
            partial.unlink(missing_ok=True)
            partial.touch(0o600)
        with partial.open("wb") as file:
            file.writelines(
                content if isinstance(content, list) else [content.encode() if isinstance(content, str) else content]
            )
            file.flush()
            if durable:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    write_atomically(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """A failure to write ends the run, with its cause."""
    try:
        yield
    except OSError as error:
        raise RunError(f"could not write {path}: {error.strerror}.") from error


class StoredLedger(BaseModel):
    """An account that must never be taken for empty when it is only damaged."""

    format: int


L = TypeVar("L", bound=StoredLedger)


def read_ledger(path: Path, kind: type[L], known_format: int, loss: str) -> L | None:
    """None if there is no file yet. `loss` completes "the file is damaged, so ..."."""
    try:
        ledger = kind.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise unreadable(path, error) from error
    except ValidationError:
        raise InputError(f"{path} is damaged, so {loss}. Restore it.") from None
    check_format(ledger.format, path, known_format)
    return ledger


def is_vacant(folder: Path, but: str = "") -> bool:
    """Whether `folder` is missing, or holds nothing but a lock, a waiting server's status and unfinished writes."""
    try:
        return all(path.name in (LOCK, STATUS, but) or path.name.endswith(_PARTIAL) for path in folder.iterdir())
    except FileNotFoundError:
        return True
    except NotADirectoryError:
        raise InputError(f"{folder} is a file, or lies under one. The output needs a folder.") from None
    except OSError as error:
        raise InputError(f"cannot use {folder}: {error.strerror}. Choose another folder.") from error


def file_in(path: Path, name: str) -> Path:
    """`path`, or the file `name` inside it if it is a folder or, having no suffix, is meant as one."""
    return path / name if path.is_dir() or not path.suffix else path


def user_path(path: str | os.PathLike[str]) -> Path:
    """As a shell would, expand a leading ~ where it names a home, and leave it otherwise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder() -> Path:
    return user_path(os.environ.get("FEDPLAT_CACHE") or platformdirs.user_cache_dir("fedplat"))


@contextmanager
def locked(folder: Path, option: str = "", wait_s: float = 0.0) -> Iterator[None]:
    """Create `folder` and be its only writer. The system frees the lock if the process is killed."""
    lock, other = FileLock(folder / LOCK), f"folder with --{option}" if option else "folder"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(wait_s)
    except Timeout:
        raise InputError(f"another process is writing to {folder}. Wait for it, or choose another {other}.") from None
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Choose another {other}.") from error
    try:
        yield
    finally:
        lock.release()


def make_private(folder: Path) -> None:
    """Create a site's state folder, readable by its owner alone. Of a folder that holds other files too, only ours."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        entries = list(folder.iterdir())
        ours = [path for path in entries if path.name in _SITE_FILES or path.name.endswith(_PARTIAL)]
        for path in ours:
            path.chmod(0o700 if path.is_dir() else 0o600)
        if len(ours) == len(entries):
            folder.chmod(0o700)
    except OSError as error:
        raise InputError(f"cannot use {folder}: {error.strerror}. Choose another folder with --state.") from error


def numbered_folder(name: str, *, resume: bool) -> Path:
    """`runs/NAME`, or `runs/NAME-2` and so on: a new one, or with `resume` the latest."""
    latest = folder = Path("runs", name)
    number = 1
    while True:
        if not resume:
            try:
                # Creating it is the claim, so that two processes never choose the same one.
                folder.mkdir(parents=True)
                (folder / LOCK).touch()
            except FileExistsError:
                pass
            except OSError as error:
                raise InputError(f"cannot create {folder}: {error.strerror}. Name a folder with --out.") from error
            else:
                return folder
        elif not folder.exists():
            return latest
        number += 1
        latest, folder = folder, Path("runs", f"{name}-{number}")


def check_new(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise InputError(f"{path} exists. Remove it, or name another file.")


def write_new(path: Path, content: bytes | str, *, secret: bool = False) -> None:
    """For a file that the user names, which never replaces one."""
    check_new(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content, secret=secret)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from error
