"""Each client's copy of the model: narrowed and rounded as its plan says. Its update is widened on the way back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fedplat.compression import dense, rounded
from fedplat.core.context import Context
from fedplat.core.messages import Reply, Task
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.pipeline.base import Uplink
from fedplat.server.state import Server

T = TypeVar("T")
#: A width, and how far its window has moved.
Cut = tuple[float, int]
_WHOLE: Cut = 1.0, 0
#: After so many rounds with no update of some width, its running statistics are out of date.
_LATELY = 10


def grouped(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups: dict[Any, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _cut_of(server: Server, task: Task) -> Cut:
    return (task.plan.width, server.windows.shift(task.plan.width, task.round)) if server.windows else _WHOLE


def _narrowed(server: Server, model: Weights, cut: Cut) -> Weights:
    return model if server.windows is None or cut == _WHOLE else server.windows.at(*cut).cut(model)


class Copy(NamedTuple):
    weights: Weights
    #: What it is sent as; None for a dense message.
    message: bytes | None


class Copies:
    """For one model's versions. Clients that are sent the same copy share it."""

    def __init__(self, server: Server) -> None:
        self._server, self._made = server, dict[object, Copy]()

    @staticmethod
    def _key(task: Task) -> object:
        return task.version, task.round, task.inner, task.plan.width, task.plan.down_bits

    def of(self, task: Task, model: Weights) -> Copy:
        if (key := self._key(task)) not in self._made:
            server, bits = self._server, task.plan.down_bits
            weights, message = _narrowed(server, model, _cut_of(server, task)), None
            if bits is not None and bits < rounded.EXACT:
                shapes = server.at_width(task.plan.width).layout.shapes
                message, vector = rounded.write_model(
                    weights.vector.cpu().numpy(), shapes, bits, server.seed, task.stream
                )
                message += dense.write_buffers(weights.buffers)
                weights = Weights(torch.from_numpy(vector).to(model.vector.device), weights.buffers, model.version)
            self._made[key] = Copy(weights, message)
        return self._made[key]

    def submit(self, tasks: Sequence[Task], model: Weights) -> None:
        for alike in grouped(tasks, self._key).values():
            copy = self.of(alike[0], model)
            for task in alike if copy.message and not alike[0].exchange else ():
                task.catch_up = copy.message
            self._server.transport.submit(alike, copy.weights)

    def updates(self, replies: Sequence[Reply], model: Weights) -> Iterator[Updates]:
        """The dense updates behind replies to tasks from `model`, each in the shape that its client trained."""
        for alike in grouped(replies, lambda reply: self._key(reply.task)).values():
            yield from self._server.transport.updates(alike, self.of(alike[0].task, model).weights)


class Uplinks:
    """The server's side of the update pipeline, for each shape of the model that a group's clients train."""

    def __init__(self, server: Server, context_of: Callable[[str], Context], model: Weights) -> None:
        self._server, self._context_of, self._model = server, context_of, model
        self._uplinks = {_WHOLE: server.pipeline.uplink(context_of, model)}

    def _by_cut(self, items: Sequence[T], task_of: Callable[[T], Task]) -> dict[Cut, list[T]]:
        if self._server.windows is None:
            return {_WHOLE: list(items)} if items else {}
        groups = grouped(items, lambda item: _cut_of(self._server, task_of(item)))
        for cut in groups:
            if cut not in self._uplinks:
                self._uplinks[cut] = self._narrow_uplink(cut)
        return groups

    def _narrow_uplink(self, cut: Cut) -> Uplink:
        pipeline, like = self._server.at_width(cut[0]).pipeline, _narrowed(self._server, self._model, cut)
        return pipeline.uplink(lambda stage: self._context_of(f"{stage}@{cut[0]:g}"), like)

    @property
    def refused(self) -> dict[int, str]:
        return {client: cause for uplink in self._uplinks.values() for client, cause in uplink.refused.items()}

    @property
    def void(self) -> str:
        return self._uplinks[_WHOLE].void

    @property
    def quorum(self) -> int:
        return self._uplinks[_WHOLE].quorum

    def prepare(self, tasks: Sequence[Task]) -> None:
        for cut, own in self._by_cut(tasks, lambda task: task).items():
            self._uplinks[cut].prepare(own)

    def requests(self, replies: Sequence[Reply]) -> tuple[str, Mapping[int, bytes]] | None:
        groups = self._by_cut(replies, lambda reply: reply.task)
        asked = [found for cut, uplink in self._uplinks.items() if (found := uplink.requests(groups.get(cut, [])))]
        return (asked[0][0], {c: request for _, own in asked for c, request in own.items()}) if asked else None

    def updates(
        self, replies: Sequence[Reply], dense_of: Callable[[Sequence[Reply]], Iterable[Updates]]
    ) -> Iterator[Updates]:
        """Each reply's update, as one of the whole model."""
        groups, windows = self._by_cut(replies, lambda reply: reply.task), self._server.windows
        if windows is None:
            yield from self._uplinks[_WHOLE].updates(dense_of(replies))
            return
        # A narrower model's running statistics are not the whole one's, so only the widest clients' count.
        context = self._context_of("buffers")
        heard: dict[float, int] = context.state.setdefault("heard", {})
        heard.update({width: context.round for width, _ in groups})
        widest = max((width for width, round in heard.items() if round > context.round - _LATELY), default=1.0)
        for cut, own in groups.items():
            for chunk in self._uplinks[cut].updates(dense_of(own)):
                yield chunk if cut == _WHOLE else windows.at(*cut).widened(chunk, self._model, cut[0] == widest)

    def finish(self, delta: Tensor | None) -> Tensor | None:
        delta, windows = self._uplinks[_WHOLE].finish(delta), self._server.windows
        if windows is None or delta is None:
            return delta
        for cut, uplink in self._uplinks.items():
            if cut != _WHOLE:
                uplink.finish(delta[windows.at(*cut).held])
        return delta

    def measures(self) -> dict[str, Any]:
        """Of the widest model that any client trained."""
        found = [self._uplinks[cut].measures() for cut in sorted(self._uplinks)]
        return found[-1] | {name: value for own in found for name, value in own.items() if value is not None}
