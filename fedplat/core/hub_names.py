"""`hf:NAME`, which names a pretrained model on the Hugging Face Hub, or a folder that holds one."""

from __future__ import annotations

from pathlib import Path

PREFIX = "hf:"


def is_pretrained(kind: object) -> bool:
    return isinstance(kind, str) and kind.startswith(PREFIX)


def relocate(kind: str, folder: Path) -> str:
    """Make a model's folder absolute, taking it as relative to `folder`. Any other name is the Hub's, and stays."""
    name = kind.removeprefix(PREFIX)
    path = folder / Path(name).expanduser()
    return f"{PREFIX}{path.resolve()}" if name.startswith((".", "~")) or (name and path.is_dir()) else kind


def folder_of(kind: str) -> Path | None:
    """Of a kind that has been relocated. None for a name on the Hub."""
    return path if is_pretrained(kind) and (path := Path(kind.removeprefix(PREFIX))).is_absolute() else None


def without_folder(kind: str) -> str:
    """What stays the same when the model is copied from the Hub to a folder, or that folder moves."""
    return PREFIX + Path(kind.removeprefix(PREFIX)).name
