"""What a client algorithm is.

By default the engines take each local step themselves, for many clients at once. An algorithm fills in what they add to
the gradient: `pull` x (w - w_global), a constant `offset`, and the gradient of a `penalty`. One that defines `train`
takes its own steps, a client at a time. A task may have several `phases`, of which the last makes the update.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from fedplat.core.context import Context
from fedplat.core.traits import StrategyPart
from fedplat.core.weights import Layout
from fedplat.core.work import Training, Work

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class Start:
    """What one client begins a task with. Its tensors are not to be changed in place."""

    #: The global model's trainable parameters, as one flat vector. Local layers are not in it.
    vector: Tensor
    #: What the server sent beside the model.
    extras: Mapping[str, Tensor]
    #: What this client kept from its last task whose update was used. It is empty at first. `train` may set entries.
    kept: dict[str, Tensor]
    #: The experiment's [train] settings.
    train: Training


@dataclass(frozen=True)
class Finish:
    """What one client ends a task with."""

    #: The update that it sends.
    delta: Tensor
    #: What it keeps for its next task, in place of `Start.kept`. It is kept only if the server uses the update.
    keep: Mapping[str, Tensor] = field(default_factory=dict)
    #: What it sends beside the update: a tensor for each of the server's extras, of the same shape.
    extras: Mapping[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Phase:
    """A stretch of local training. Its optimiser starts afresh."""

    #: `all` layers, the `shared` or the `local` ones, or the `personal` model, which is a client's own copy of all.
    trains: Literal["all", "shared", "local", "personal"] = "all"
    #: Its steps, as a multiple of the task's.
    work: float = 1.0
    #: Its learning rate, as a multiple of the task's.
    lr_factor: float = 1.0
    #: For the personal model v, the mu of a term mu (v - w_global) in the gradient.
    pull: float = 0.0

    @property
    def is_sent(self) -> bool:
        """Whether it makes the update."""
        return self.trains in ("all", "shared")

    @property
    def is_sound(self) -> bool:
        numbers = (self.work, self.lr_factor, self.pull)
        return (
            self.trains in ("all", "shared", "local", "personal")
            and all(isinstance(number, int | float) and 0 <= number < math.inf for number in numbers)
            and min(self.work, self.lr_factor) > 0
            and (self.trains == "personal" or not self.pull)
        )


class LocalTask(Protocol):
    """One client's task, as an algorithm that takes its own steps is given it."""

    start: Start
    #: The client, the round, and the planned `lr`, `batch_size` and `steps`.
    work: Work
    #: The client's own copy of the module, which has the global model's weights. What it then holds is the result.
    module: nn.Module

    def batches(self) -> Iterator[tuple[Any, Any]]:
        """The inputs and labels of each step. It can be gone through once, and ends early if the time is up."""

    def forward(self, inputs: Any) -> Any:
        """The module's outputs for the loss. It passes a dict as keywords, and takes a last batch of one sample."""

    def loss(self, outputs: Any, labels: Any) -> Tensor:
        """The experiment's loss, as a scalar."""

    def step(self, loss: Tensor) -> None:
        """Take the experiment's own step along the gradient of `loss`, with its optimiser and clipping."""

    def frozen(self, vector: Tensor) -> nn.Module:
        """Another copy of the module with the weights of a flat vector, in eval() and with no gradients."""


class Algorithm(StrategyPart):
    """How a client trains, and what it keeps from one task to the next. Every method is optional."""

    keeps_state: ClassVar[bool] = True
    needs_one_model: ClassVar[bool] = True
    needs_one_server: ClassVar[bool] = True
    needs_whole_model: ClassVar[bool] = True
    weighs_clients: ClassVar[bool] = True

    @property
    def pull(self) -> float:
        """The mu of a term mu (w - w_global) in the gradient. The engines apply it without autograd."""
        return 0.0

    def penalty(self, weights: Mapping[str, Tensor], start: Mapping[str, Tensor]) -> Tensor | None:
        """A scalar to add to one client's loss. `start` is the global model that its task began from."""
        return None

    def offset(self, start: Start) -> Tensor | None:
        """A flat vector to add to the gradient in every step of this task."""
        return None

    def train(self, task: LocalTask) -> Iterator[Tensor]:
        """Take the task's steps. After each batch, yield the loss that is to be reported."""
        for inputs, labels in task.batches():
            loss = task.loss(task.forward(inputs), labels)
            task.step(loss)
            yield loss

    def phases(self) -> Sequence[Phase]:
        """What a task consists of. The last phase makes the update, and only it has the methods above."""
        return [Phase()]

    def adaptation(self) -> Sequence[Phase]:
        """What a client trains whenever its own model is wanted. None of it lasts into the next task."""
        return []

    def finish(self, start: Start, delta: Tensor, work: Work) -> Finish:
        """Called after a task's last step. `delta` is the trained flat vector less `start.vector`."""
        return Finish(delta, start.kept)

    def extras(self, size: int) -> Mapping[str, Tensor]:
        """The first values of what the server keeps and sends beside a model of `size` parameters."""
        return {}

    def merge(self, extras: Mapping[str, Tensor], mean: Mapping[str, Tensor], share: float) -> Mapping[str, Tensor]:
        """The server's next extras. `mean` is of those that clients sent, and they hold `share` of all samples."""
        return mean

    def correct(self, context: Context, delta: Tensor, share: float) -> Tensor:
        """What the server's optimiser gets in place of `delta`, whose clients hold `share` of all samples."""
        return delta

    def with_extras(self, layout: Layout) -> Layout:
        return replace(layout, extras=dict(self.extras(layout.size)))

    def defines(self, method: str) -> bool:
        """Whether a subclass has its own. What it does not have costs nothing."""
        return getattr(type(self), method) is not getattr(Algorithm, method)

    @property
    def has_personal_model(self) -> bool:
        return any(phase.trains == "personal" for phase in (*self.phases(), *self.adaptation()))


class Objective(Algorithm):
    """An algorithm that only adds to a client's loss, and keeps nothing. Define `penalty`."""

    keeps_state: ClassVar[bool] = False
    needs_one_model: ClassVar[bool] = False
    needs_one_server: ClassVar[bool] = False
    needs_whole_model: ClassVar[bool] = False
    weighs_clients: ClassVar[bool] = False
    dp_safe: ClassVar[bool] = True


class Plain(Objective):
    """The task's loss alone."""

    kind: str = "plain"
