"""Why a module cannot be narrowed."""

from __future__ import annotations

from torch import nn


class CannotNarrow(Exception):
    """Its text is a clause that names the layer and says why."""


def named(name: str, layer: nn.Module) -> str:
    return f"the layer {name} ({type(layer).__name__})" if name else f"the model ({type(layer).__name__})"
