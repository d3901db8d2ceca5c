"""An update passes through stages. Clients run them in order, and the server runs their receivers in reverse."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from fedplat.core.context import Context
from fedplat.core.errors import MessageError
from fedplat.core.messages import Reply, Task, Upload
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights

if TYPE_CHECKING:
    from torch import Tensor

#: The arrays that one client keeps, by name.
State = dict[str, Any]


def entries_under(prefix: str, state: Mapping[str, Any]) -> State:
    """The part of a state that a user's code names. The prefix keeps those names apart from everyone else's."""
    return {name.removeprefix(prefix): array for name, array in state.items() if name.startswith(prefix)}


def with_entries_under(prefix: str, state: Mapping[str, Any], entries: Mapping[str, Any]) -> State:
    """`state`, with `entries` in place of what it has under `prefix`."""
    others = {name: array for name, array in state.items() if not name.startswith(prefix)}
    return others | {prefix + name: array for name, array in entries.items()}


@dataclass
class Outgoing:
    """A chunk of clients' updates on its way through the stages. Each list has an entry for each client."""

    tasks: Sequence[Task]
    #: The model that the tasks started from.
    start: Weights
    updates: Updates
    #: A client learns only later whether its update was used, and until then its next state is pending.
    #: This begins as the state that it has kept. None leaves that as it is, whatever becomes of the update.
    pending: list[State | None]
    #: Empty until a stage encodes the updates.
    uploads: list[Upload] = field(default_factory=list)


class Receiver:
    """A stage's side on the server, for one group of clients in one round. This one does nothing."""

    def __init__(self) -> None:
        #: Why a client's message could not be used.
        self.refused: dict[int, str] = {}
        #: Why none of the updates can be used, through no fault of any one client.
        self.void = ""
        #: With fewer answers to its last requests, no update could be used. No schedule stops waiting for so many.
        self.quorum = 0

    def prepare(self, tasks: Sequence[Task]) -> None:
        """Add to tasks whatever the stage tells their clients."""

    def requests(self, replies: Sequence[Reply]) -> Mapping[int, bytes]:
        """What to ask of whom. It is given the replies to the tasks, and then the answers, until it asks nothing."""
        return {}

    def updates(self, chunks: Iterable[Updates]) -> Iterable[Updates]:
        return chunks

    def finish(self, delta: Tensor | None) -> Tensor | None:
        """What the server's optimiser is to get, given the aggregator's delta. None leaves the model as it is."""
        return delta

    def observe(self, delta: Tensor) -> None:
        """Learn from the delta as the optimiser gets it, which is after any noise."""

    def measures(self) -> dict[str, Any]:
        """Entries for the round's record."""
        return {}


class Stage:
    """One thing that is done to updates. This one does nothing."""

    #: It names the stage in a request, and its `context.state` in a checkpoint.
    name: ClassVar[str]
    #: Whether it makes the uploads. Without such a stage, a simulated client is trained only if it replies in time.
    encodes: ClassVar[bool] = False
    #: Whether its `context.state` is kept when the model changes its shape.
    outlasts_shape: ClassVar[bool] = False

    def send(self, chunk: Outgoing) -> None:
        """Change the chunk's updates, uploads or pending states."""

    def answer(self, task: Task, pending: State) -> tuple[Upload, State]:
        """A further message, which `task.brief` asks for, and the state that is then pending."""
        raise MessageError(f"it asks the stage {self.name} for a further message, which it does not have")

    def commit(self, pending: State, used: bool) -> State:
        """The state that a client keeps, once it knows whether its update was `used`."""
        return pending

    def receiver(self, context: Context, model: Weights) -> Receiver:
        return Receiver()


@dataclass(frozen=True)
class Pipeline:
    stages: Sequence[Stage] = ()

    @property
    def encodes(self) -> bool:
        return any(stage.encodes for stage in self.stages)

    def send(self, chunk: Outgoing) -> None:
        for stage in self.stages:
            stage.send(chunk)

    def answer(self, task: Task, pending: State) -> tuple[Upload, State]:
        for stage in self.stages:
            if stage.name == task.stage:
                return stage.answer(task, pending)
        raise MessageError("it asks about a stage that this client's pipeline does not have")

    def commit(self, pending: State, used: bool) -> State:
        for stage in self.stages:
            pending = stage.commit(pending, used)
        return pending

    def uplink(self, context_of: Callable[[str], Context], model: Weights) -> Uplink:
        return Uplink({stage.name: stage.receiver(context_of(stage.name), model) for stage in reversed(self.stages)})


class Uplink:
    """The server's side of a whole pipeline, for one group of clients in one round."""

    def __init__(self, receivers: Mapping[str, Receiver]) -> None:
        self._receivers = receivers.values()
        self._unfinished = dict(receivers)
        self._first_replies: Sequence[Reply] | None = None

    @property
    def refused(self) -> dict[int, str]:
        return {client: cause for receiver in self._receivers for client, cause in receiver.refused.items()}

    @property
    def void(self) -> str:
        return next((receiver.void for receiver in self._receivers if receiver.void), "")

    @property
    def quorum(self) -> int:
        return max((receiver.quorum for receiver in self._unfinished.values()), default=0)

    def prepare(self, tasks: Sequence[Task]) -> None:
        for receiver in self._receivers:
            receiver.prepare(tasks)

    def requests(self, replies: Sequence[Reply]) -> tuple[str, Mapping[int, bytes]] | None:
        """Given the last exchange's replies, the stage that wants another exchange, and what it asks of whom."""
        if self._first_replies is None:
            self._first_replies = replies
        for stage, receiver in list(self._unfinished.items()):
            if requests := receiver.requests(replies):
                return stage, requests
            del self._unfinished[stage]
            replies = self._first_replies
        return None

    def updates(self, dense: Iterable[Updates]) -> Iterable[Updates]:
        """`dense` is lazy. It is what the transport has, and is not read if a stage decodes the uploads."""
        for receiver in self._receivers:
            dense = receiver.updates(dense)
        return dense

    def finish(self, delta: Tensor | None) -> Tensor | None:
        for receiver in self._receivers:
            delta = receiver.finish(delta)
        if delta is not None:
            for receiver in self._receivers:
                receiver.observe(delta)
        return delta

    def measures(self) -> dict[str, Any]:
        return {name: value for receiver in self._receivers for name, value in receiver.measures().items()}
