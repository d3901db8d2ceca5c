"""What has been learnt of a module's channels from the calls that it made."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from fedplat.models.narrowing.axes import Axis, roots_in, whole
from fedplat.models.narrowing.watching import Watcher


@dataclass(eq=False)
class Obstacle:
    """A use of channels that would go wrong if they were cut."""

    axes: Sequence[Axis]
    reason: str
    #: Whether a later layer reads the result. Otherwise these channels are the module's outputs, which stay whole.
    is_hidden: bool = False


@dataclass(frozen=True)
class Normalised:
    """A call of GroupNorm."""

    axis: Axis
    groups: int
    place: str
    #: The name of its layer. None for a function, whose number of groups cannot be changed.
    layer: str | None


class Trace(Watcher):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        #: The names of the parameters and buffers, by their ids.
        self.names = {id(own): name for name, own in (*module.named_parameters(), *module.named_buffers())}
        #: It holds each tensor too, so that no other takes its id.
        self._axes: dict[int, tuple[Tensor, list[Axis]]] = {}
        for own in (*module.parameters(), *module.buffers()):
            self.assign(own, [Axis(size) for size in own.shape])
        #: The channels that layers make, those that they read, and those of the module's outputs.
        self.written: list[Axis] = []
        self.read: list[Axis] = []
        self.returned: list[Axis] = []
        #: The channels that must not shrink to one, since squeeze() would drop them or their variance is taken.
        self.plural: list[Axis] = []
        #: Each weight's input channels, by its name.
        self.fan_in: dict[str, Axis] = {}
        #: The channels of each normalisation layer, which may have no tensor to show them.
        self.norms: dict[str, list[Axis]] = {}
        self.group_norms: list[Normalised] = []
        self.obstacles: list[Obstacle] = []
        #: The obstacles on the way to the present call's result.
        self.passed: set[Obstacle] = set()

    def axes(self, tensor: Tensor) -> list[Axis]:
        """A tensor that the module neither owns nor made is an input or a constant, and stays whole."""
        found = self._axes.get(id(tensor))
        return whole(tensor.shape) if found is None else list(found[1])

    def assign(self, tensor: Tensor, axes: list[Axis]) -> None:
        self._axes[id(tensor)] = tensor, axes

    def block(self, axes: Iterable[Axis], why: str) -> None:
        """Note that the present call needs all of these channels."""
        if roots := roots_in(axes):
            self.obstacles.append(obstacle := Obstacle(list(roots), f"{self.place} {why}"))
            self.passed.add(obstacle)

    def join(self, first: Axis, *others: Axis) -> Axis:
        for other in others:
            if not first.join(other):
                self.block((first, other), "combines channels that are concatenated or grouped in different ways")
        return first

    def feed(self, axis: Axis, weight: Tensor) -> None:
        """Note that a layer reads these channels with that weight."""
        self.read.append(axis)
        if id(weight) in self.names:
            self.fan_in[self.names[id(weight)]] = axis
        self.mark_hidden()

    def mark_hidden(self) -> None:
        for obstacle in self.passed:
            obstacle.is_hidden = True
