"""The hashes by which a job names code and pretrained models. A hub and a site work out the same for the same files."""

from __future__ import annotations

import hashlib
import importlib.util
from contextlib import suppress
from pathlib import Path

from fedplat.config.inputs import files_of
from fedplat.core import hub_names, run_format, usercode
from fedplat.core.errors import InputError, unreadable
from fedplat.data.hub import ModelFiles


def hash_of(name: str, revision: str | None = None) -> str:
    """Of `file.py:name` or `module:name`, of `hf:` and a model, or of a file of weights. No code of it is run.

    Code counts with its name, and with the files beside it that it imports. Installed code counts by its one module.
    """
    if hub_names.is_pretrained(name):
        model = ModelFiles(name, revision)
        title, folder, files = "", model.folder(), model.files()
    elif usercode.is_reference(name):
        title, (folder, files) = usercode.without_folder(name), _code_files(name)
    else:
        weights = Path(name, run_format.MODEL) if Path(name).is_dir() else Path(name)
        title, folder, files = "", weights, [weights]
    digest = hashlib.sha256(title.encode())
    for file in files:
        try:
            with file.open("rb") as content:
                digest.update(repr(file.relative_to(folder).parts).encode())
                digest.update(hashlib.file_digest(content, "sha256").digest())
        except OSError as error:
            raise unreadable(file, error) from error
    return digest.hexdigest()


def _code_files(reference: str) -> tuple[Path, list[Path]]:
    where, _, name = reference.rpartition(":")
    if not (where and name.isidentifier()):
        raise InputError(f"found {reference!r}. Name code as 'file.py:name' or 'module:name'.")
    if found := files_of("model.kind", reference):
        return found
    with suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(where)) and spec.origin and spec.has_location:
            return Path(spec.origin).parent, [Path(spec.origin)]
    raise InputError(f"found {reference!r}, but there is no module {where} in a file here.")


def title_of(name: str) -> str:
    """Without the folder that it lies in."""
    if hub_names.is_pretrained(name):
        return hub_names.without_folder(name) if hub_names.folder_of(name) else name
    return usercode.without_folder(name) if usercode.is_reference(name) else Path(name).name
