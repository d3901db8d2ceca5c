"""Runs a client algorithm around the engine: its offset before training, and its `finish` as a stage afterwards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedplat.clients.algorithms.base import Algorithm, Finish, Start
from fedplat.core.errors import RunError
from fedplat.core.weights import Weights, as_buffers, extras_in
from fedplat.core.work import Training, Work
from fedplat.pipeline.base import Outgoing, Stage, State, entries_under, with_entries_under

#: What the names of the algorithm's entries begin with in a client's state: those that it has, and those to come.
_KEPT, _NEXT = "algorithm.", "next."
#: Marks a state between training and `finish`.
_TRAINED = "trained"


@dataclass(frozen=True)
class AlgorithmStage(Stage):
    algorithm: Algorithm
    train: Training

    name: ClassVar[str] = "algorithm"

    def start(self, model: Weights, state: State) -> Start:
        # Once the client has trained, it goes on from what its own steps have kept.
        arrays = entries_under(_NEXT if _TRAINED in state else _KEPT, state)
        # Copies, since the state must stay as it is if this task's update is not used.
        kept = {name: torch.as_tensor(array).to(model.vector.device, copy=True) for name, array in arrays.items()}
        return Start(model.vector, extras_in(model.buffers), kept, self.train)

    def trained(self, state: State, start: Start) -> State:
        """A client's state, with what the algorithm's own steps have left in `start.kept`."""
        return self._with_next(state, start.kept) | {_TRAINED: np.array(True)}

    @torch.no_grad()
    def send(self, chunk: Outgoing) -> None:
        updates, ends = chunk.updates, []
        for row, (work, delta) in enumerate(zip(updates.work, updates.deltas(), strict=True)):
            state = chunk.pending[row] or {}
            ends.append(end := self.finish(chunk.start, state, delta, work))
            chunk.pending[row] = self._with_next(state, end.keep)
        chunk.updates = updates.with_deltas(torch.stack([end.delta for end in ends]))
        extras = {name: torch.stack([end.extras[name] for end in ends]) for name in extras_in(chunk.start.buffers)}
        chunk.updates.buffers = updates.buffers | as_buffers(extras)

    def commit(self, pending: State, used: bool) -> State:
        state = with_entries_under(_NEXT, pending, {})
        return with_entries_under(_KEPT, state, entries_under(_NEXT, pending)) if used else state

    def finish(self, model: Weights, state: State, delta: Tensor, work: Work) -> Finish:
        """The algorithm's, checked, so that a mistake in a user's is named where it is made."""
        start = self.start(model, state)
        with unchanged(start, "finish"):
            end = self.algorithm.finish(start, delta, work)
        if not isinstance(end, Finish):
            raise _mistake(f"its finish returned a {type(end).__name__}, and not a fedplat.parts.Finish")
        if end.extras.keys() != start.extras.keys():
            raise _mistake(f"its finish sends the extras {list(end.extras)}, and it has {list(start.extras)}")
        return Finish(_like(delta, end.delta, "its delta"), end.keep, self.checked_extras(start.extras, end.extras))

    def checked_extras(self, like: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if not isinstance(found, Mapping):
            raise _mistake(f"it gives {found!r:.40} as its extras, which should be a dict of tensors")
        return {name: _like(tensor, found.get(name), f"its extra {name!r}") for name, tensor in like.items()}

    def _with_next(self, state: State, keep: Mapping[str, Tensor]) -> State:
        if keep and not self.algorithm.keeps_state:
            raise _mistake("it keeps something, and its keeps_state is false")
        if not all(isinstance(name, str) and isinstance(value, Tensor) for name, value in keep.items()):
            raise _mistake("what it keeps should be tensors, by name")
        arrays = {name: tensor.detach().cpu().numpy().copy() for name, tensor in keep.items()}
        return with_entries_under(_NEXT, {name: array for name, array in state.items() if name != _TRAINED}, arrays)


@contextmanager
def unchanged(start: Start, method: str) -> Iterator[None]:
    """All clients share the model and the extras. PyTorch counts each tensor's changes, so this costs nothing."""
    shared = {"vector": start.vector} | {f"extras[{name!r}]": extra for name, extra in start.extras.items()}
    versions = [tensor._version for tensor in shared.values()]
    yield
    for (name, tensor), version in zip(shared.items(), versions, strict=True):
        if tensor._version != version:
            raise _mistake(f"its {method} changed start.{name} in place, which all clients share. Make a new tensor")


def offset_of(algorithm: Algorithm, start: Start | None) -> Tensor | None:
    """The algorithm's, checked. If it defines the method, every client has one."""
    if start is None or not algorithm.defines("offset"):
        return None
    with unchanged(start, "offset"), torch.no_grad():
        offset = algorithm.offset(start)
    return torch.zeros_like(start.vector) if offset is None else _like(start.vector, offset, "its offset")


def _like(like: Tensor, found: object, what: str) -> Tensor:
    if not isinstance(found, Tensor) or found.shape != like.shape:
        form = f"has the shape {tuple(found.shape)}" if isinstance(found, Tensor) else f"is {found!r:.40}"
        raise _mistake(f"{what} {form}, but it should be a tensor of the shape {tuple(like.shape)}")
    return found.detach().to(like)


def _mistake(problem: str) -> RunError:
    return RunError(f"strategy.objective: {problem}.")
