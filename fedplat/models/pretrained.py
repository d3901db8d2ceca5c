"""Gives a fresh module its saved weights, and freezes what is not to be trained."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import nn

from fedplat.core import run_format
from fedplat.core.errors import InputError, suggest
from fedplat.core.names import matching
from fedplat.core.weights import FROZEN
from fedplat.models.frozen import shared_in


def freeze_all_but(module: nn.Module, patterns: Sequence[str]) -> None:
    """Within a named layer, what the user froze stays frozen. A pattern with only frozen parameters thaws them."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    tensors = parameters | dict(module.named_buffers(remove_duplicate=False))
    named, trained = set[int](), set[int]()
    for pattern in patterns:
        names = matching("train.only", [pattern], tensors)
        own = [parameters[name] for name in names & parameters.keys() if parameters[name].is_floating_point()]
        named.update(id(tensors[name]) for name in names)
        trained.update(map(id, [parameter for parameter in own if parameter.requires_grad] or own))
    for parameter in parameters.values():
        parameter.requires_grad = id(parameter) in trained
    for layer in module.modules():
        is_norm = isinstance(layer, nn.modules.batchnorm._NormBase)
        if is_norm and named.isdisjoint(map(id, (*layer.parameters(), *layer.buffers()))):
            setattr(layer, FROZEN, True)


def load_weights(module: nn.Module, path: Path, fresh: Sequence[str]) -> None:
    """From a file or a run folder. Entries that match `fresh` keep the values that they were built with."""
    file = path / run_format.MODEL if path.is_dir() else path
    saved = _read_state_dict(file)
    for name, own in shared_in(module).items():
        if name in saved and not torch.equal(saved[name].to(own), own):
            raise InputError(
                f"train.start_from: {file} has other values for {name!r}, which is frozen and is never copied. Load "
                "them into the model before you pass it."
            )
    entries = {name: value for name, value in module.state_dict().items() if isinstance(value, torch.Tensor)}
    wanted = entries.keys() - matching("train.fresh", fresh, entries)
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


def _read_state_dict(file: Path) -> dict[str, torch.Tensor]:
    """PyTorch's own format is a pickle, so it is read with `weights_only`, which runs no code."""
    is_pickle = file.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt")
    try:
        saved = torch.load(file, "cpu", weights_only=True) if is_pickle else safetensors.torch.load_file(file)
    except OSError as error:
        cause = error.strerror or "there is no such file"
        raise InputError(f"train.start_from: cannot read {file}: {cause}.") from error
    except safetensors.SafetensorError as error:
        raise InputError(
            f"train.start_from: {file} is not a safetensors file ({error}). If torch.save wrote it, name it .pt."
        ) from error
    except Exception as error:
        raise InputError(
            f"train.start_from: {file} is damaged, or holds more than tensors and plain values, such as a whole "
            "module. Reading that could run code. Save it with torch.save(module.state_dict(), path)."
        ) from error
    # A training script's checkpoint has the state dict beside the optimiser's state and the like.
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(saved, Mapping) and isinstance(saved.get(key), Mapping):
            saved = saved[key]
    entries = saved.items() if isinstance(saved, Mapping) else ()
    if not (tensors := {str(name): value for name, value in entries if isinstance(value, torch.Tensor)}):
        raise InputError(
            f"train.start_from: {file} has no state dict. Save one with torch.save(module.state_dict(), path)."
        )
    return tensors
