"""A client's own tensors within its state. Like all of that, they change only if the server uses the update."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from fedplat.pipeline.base import Stage, State, entries_under

_KEPT, _NEXT = "own.", "own-next."
_LOCAL, _PERSONAL = "local.", "personal."


@dataclass
class Own:
    """One client's parameters and buffers by name, on the CPU. Each dict is empty until the client has trained it."""

    local: dict[str, Tensor] = field(default_factory=dict)
    #: Every layer of the model that it trains beside the global one.
    personal: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, state: State) -> Own:
        parts = (entries_under(_KEPT + part, state) for part in (_LOCAL, _PERSONAL))
        return cls(*({name: torch.as_tensor(array).cpu() for name, array in part.items()} for part in parts))

    def pending_in(self, state: State) -> State:
        parts = ((_NEXT + _LOCAL, self.local), (_NEXT + _PERSONAL, self.personal))
        return state | {prefix + name: tensor for prefix, part in parts for name, tensor in part.items()}


class OwnStage(Stage):
    name: ClassVar[str] = "own"

    def commit(self, pending: State, used: bool) -> State:
        dropped = _KEPT if used else _NEXT
        return {
            _KEPT + name.removeprefix(_NEXT) if name.startswith(_NEXT) else name: array
            for name, array in pending.items()
            if not name.startswith(dropped)
        }
