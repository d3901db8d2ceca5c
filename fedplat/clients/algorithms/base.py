"""What a client algorithm is.

By default the engines take each local step themselves, for many clients at once. An algorithm fills in what they add to
the gradient: `pull` x (w - w_global), a constant `offset`, and the gradient of a `penalty`. One that defines `train`
takes its own steps, a client at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, Protocol

from fedplat.core.traits import StrategyPart
from fedplat.core.weights import Layout
from fedplat.core.work import Training, Work

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class Start:
    """What one client begins a task with. Its tensors are not to be changed in place."""

    #: The global model's trainable parameters, as one flat vector.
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


class LocalTask(Protocol):
    """One client's task, as an algorithm that takes its own steps is given it."""

    start: Start
    #: The client, the round, and the planned `lr`, `batch_size` and `steps`.
    work: Work
    #: The client's own copy of the module, which has the global model's weights. What it then holds is the result.
    module: nn.Module

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The inputs and labels of each step. It can be gone through once, and ends early if the time is up."""

    def forward(self, inputs: Tensor) -> Tensor:
        """`module(inputs)`, which here also works for a last batch of one sample, as BatchNorm would not."""

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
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

    def finish(self, start: Start, delta: Tensor, work: Work) -> Finish:
        """Called after a task's last step. `delta` is the trained flat vector less `start.vector`."""
        return Finish(delta, start.kept)

    def extras(self, size: int) -> Mapping[str, Tensor]:
        """The first values of what the server keeps and sends beside a model of `size` parameters."""
        return {}

    def merge(self, extras: Mapping[str, Tensor], mean: Mapping[str, Tensor], share: float) -> Mapping[str, Tensor]:
        """The server's next extras. `mean` is of those that clients sent, and they hold `share` of all samples."""
        return mean

    def with_extras(self, layout: Layout) -> Layout:
        return replace(layout, extras=dict(self.extras(layout.size)))

    def defines(self, method: str) -> bool:
        """Whether a subclass has its own. What it does not have costs nothing."""
        return getattr(type(self), method) is not getattr(Algorithm, method)

    @property
    def changes_gradient(self) -> bool:
        return bool(self.pull) or self.defines("penalty") or self.defines("offset")


class Objective(Algorithm):
    """An algorithm that only adds to a client's loss, and keeps nothing. Define `penalty`."""

    keeps_state: ClassVar[bool] = False
    needs_one_model: ClassVar[bool] = False
    needs_one_server: ClassVar[bool] = False
    dp_safe: ClassVar[bool] = True


class Plain(Objective):
    """The task's loss alone."""

    kind: str = "plain"
