"""Gives a fresh module its saved weights, and freezes what is not to be trained."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import nn

from fedplat.core import records
from fedplat.core.errors import InputError, suggest
from fedplat.core.weights import FROZEN


def _matching(key: str, patterns: Sequence[str], names: Iterable[str]) -> set[str]:
    """A layer's name stands for all that is in it."""
    names, found = list(names), set[str]()
    for pattern in patterns:
        if not (own := {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}):
            raise InputError(f"train.{key}: the model has nothing named {pattern!r}. {suggest(pattern, names[-30:])}")
        found |= own
    return found


def freeze_all_but(module: nn.Module, patterns: Sequence[str]) -> None:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    trained = {id(parameters[name]) for name in _matching("only", patterns, parameters)}
    for parameter in parameters.values():
        parameter.requires_grad = id(parameter) in trained and parameter.is_floating_point()
    for layer in module.modules():
        own = list(layer.parameters(recurse=False))
        if isinstance(layer, nn.modules.batchnorm._NormBase) and not any(p.requires_grad for p in own):
            setattr(layer, FROZEN, True)


def load_weights(module: nn.Module, path: Path, fresh: Sequence[str]) -> None:
    """From a safetensors file or a run folder. Entries that match `fresh` keep the values that they were built with."""
    file = path / records.MODEL if path.is_dir() else path
    try:
        saved = safetensors.torch.load_file(file)
    except OSError as error:
        raise InputError(
            f"train.start_from: cannot read {file}: {error.strerror or 'there is no such file'}."
        ) from error
    except safetensors.SafetensorError as error:
        raise InputError(
            f"train.start_from: {file} is not a safetensors file ({error}). A .pt file is a pickle, and is not opened. "
            "Save the weights with safetensors.torch.save_file(module.state_dict(), path)."
        ) from error
    entries = {name: value for name, value in module.state_dict().items() if isinstance(value, torch.Tensor)}
    wanted = entries.keys() - _matching("fresh", fresh, entries)
    # A file may hold a tied tensor under only one of its names.
    filled = {entries[name].data_ptr() for name in wanted & saved.keys()}
    for name in (name for name in entries if name in wanted):
        if name not in saved and entries[name].data_ptr() not in filled:
            problem = f"has no {name!r}. {suggest(name, list(saved)[:10])}"
        elif name in saved and saved[name].shape != entries[name].shape:
            problem = f"has {name!r} of shape {tuple(saved[name].shape)}, and the model {tuple(entries[name].shape)}."
        else:
            entries[name].copy_(saved.get(name, entries[name]))
            continue
        raise InputError(f"train.start_from: {file} {problem} To train it anew, list its layer in train.fresh.")
