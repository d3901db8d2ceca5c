"""The frozen weights of a pretrained model, which a process holds once and a run never stores.

They are plain attributes of their layers, which compute with them as before. So they are not among a module's
parameters or in its state dict, and nothing sends, saves or copies them.
"""

from __future__ import annotations

import hashlib
import sys
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from fedplat.core.errors import InputError

#: A module's attribute with the hashes of what each machine loads for itself, by what people call it.
_ORIGIN = "_fedplat_origin"


class Shared(Tensor):
    """A copy of a module has the very same one."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    digest: str

    @classmethod
    def of(cls, tensor: Tensor, digest: str | None = None) -> Self:
        """In the memory of `tensor`."""
        own = tensor.detach().as_subclass(cls)
        own.digest = digest or _digest_of(tensor)
        return own

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def held_on(self, device: torch.device) -> Shared:
        """The process's own copy on that device."""
        if (found := _HELD.get(key := (self.digest, device))) is None:
            found = _HELD.setdefault(key, Shared.of(self.to(device, copy=True), self.digest))
        return found


#: A tensor goes when the last module that uses it does.
_HELD: weakref.WeakValueDictionary[tuple[str, torch.device], Shared] = weakref.WeakValueDictionary()


def _digest_of(tensor: Tensor) -> str:
    digest = hashlib.sha256(repr((tuple(tensor.shape), tensor.dtype)).encode())
    digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def adapted_in(module: nn.Module) -> nn.Module | None:
    """The model that peft has wrapped; None if `module` is not peft's."""
    peft = sys.modules.get("peft")
    return module.get_base_model() if peft and isinstance(module, peft.PeftModel) else None


def stand_ins(module: nn.Module) -> dict[int, Shared]:
    """For the frozen weights of a transformers model, with or without peft, by their ids. Other modules have none."""
    transformers = sys.modules.get("transformers")
    if not (transformers and isinstance(adapted_in(module) or module, transformers.PreTrainedModel)):
        return {}
    found, excluded = dict[int, nn.Parameter](), set[int]()
    for name, layer in module.named_modules():
        # Others' layers may write to a frozen weight, as loralib's do in eval(), and an embedding with max_norm does.
        is_known = type(layer).__module__.startswith(("torch.nn.", "transformers."))
        is_still = is_known and not getattr(layer, "max_norm", None)
        for parameter in layer.parameters(recurse=False):
            found[id(parameter)] = parameter
            # A frozen part of an adapter is saved with the rest of it.
            if parameter.requires_grad or type(parameter) is not nn.Parameter or ".lora_" in name or not is_still:
                excluded.add(id(parameter))
    return {key: Shared.of(parameter) for key, parameter in found.items() if key not in excluded}


def share(module: nn.Module, shared: Mapping[int, Shared]) -> None:
    """Take out of the module's parameters those that are in `shared`, or are `Shared` already."""
    if not shared:
        return
    for layer in module.modules():
        for name, parameter in list(layer._parameters.items()):
            if isinstance(own := shared.get(id(parameter), parameter), Shared):
                del layer._parameters[name]
                vars(layer)[name] = own
    # peft keeps a head's first, random weights beside those that it trains.
    used = sorted((name, own.digest) for name, own in shared_in(module).items() if ".original_module." not in name)
    note_origin(module, "weights", hashlib.sha256(repr(used).encode()).hexdigest()[:16])


def _places(module: nn.Module) -> Iterator[tuple[str, nn.Module, str, Shared]]:
    for path, layer in module.named_modules():
        yield from ((path, layer, name, own) for name, own in list(vars(layer).items()) if isinstance(own, Shared))


def shared_in(module: nn.Module) -> dict[str, Shared]:
    """By the names that they had in the state dict."""
    return {f"{path}.{name}".lstrip("."): own for path, _, name, own in _places(module)}


def shared_bytes(module: nn.Module) -> int:
    return sum({id(own): own.nbytes for own in shared_in(module).values()}.values())


def move(module: nn.Module, device: torch.device | str) -> None:
    """As `module.to`, which knows only of parameters and buffers."""
    module.to(device)
    for _, layer, name, own in _places(module):
        if own.device != (place := torch.empty(0, device=device).device):
            vars(layer)[name] = own.held_on(place)


def note_origin(module: nn.Module, name: str, digest: str) -> None:
    vars(module).setdefault(_ORIGIN, {})[name] = digest


def origin_of(module: nn.Module) -> dict[str, str]:
    return {name: digest for layer in module.modules() for name, digest in vars(layer).get(_ORIGIN, {}).items()}


def check_origin(module: nn.Module, stored: Mapping[str, str], run: Path) -> None:
    """An adapter means nothing beside other weights than it was trained with."""
    for name, digest in origin_of(module).items():
        if stored.get(name, digest) != digest:
            raise InputError(
                f"model: this pretrained model differs in its {name} from the one that {run} was trained on. Use "
                "that one, at the same revision."
            )
