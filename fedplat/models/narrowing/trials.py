"""Trials that show whether the coupling that was found is right."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor, nn

from fedplat.core import seeding
from fedplat.models.clone import copy_of
from fedplat.models.narrowing.axes import Axis
from fedplat.models.narrowing.grouping import Grouping
from fedplat.models.narrowing.groups import Coupling, cut, is_cut, size_of
from fedplat.models.narrowing.refusal import CannotNarrow, named
from fedplat.models.narrowing.resizing import narrowed, tensors_of
from fedplat.models.narrowing.tracer import Step
from fedplat.models.narrowing.watching import Operation, Run, Watcher

#: Every group that can shrink at all does so at this width.
_WIDTH = 0.5
#: A size that is worked out in the module's code may happen to be right at one width.
_OTHER_WIDTH = 0.3
#: Another order of the channels changes only the order of sums, and so their rounding.
_TOLERANCE = 1e-3
_WHEN_NARROW = "with fewer channels"


class FixedSize(CannotNarrow):
    """The module's code states the size of these axes."""

    def __init__(self, place: str, step: Step, axes: list[Axis]) -> None:
        is_reshape = step.name in ("view", "reshape")
        advice = ", as in x.view(x.size(0), -1) or torch.flatten(x, 1)" * is_reshape
        super().__init__(f"{place} gives {step.name} a fixed size. Take the size from a tensor or a layer{advice}")
        self.axes = axes


class _Replay(Watcher):
    """Compares each call of a narrow copy with the whole module's."""

    def __init__(self, module: nn.Module, steps: list[Step], grouping: Grouping) -> None:
        super().__init__(module)
        self._steps, self._grouping = steps[::-1], grouping

    def see(self, operation: Operation) -> None:
        if not operation.outputs:
            return
        shape = operation.outputs[0].shape
        step = self._steps.pop() if self._steps else None
        if step is None or step.name != operation.name or len(step.axes) != len(shape):
            raise CannotNarrow(f"{self.place} takes another path {_WHEN_NARROW}")
        found = zip(step.axes, self._grouping.dims(step.axes), shape, strict=True)
        if wrong := [axis for axis, dim, size in found if is_cut(dim) and size != size_of(dim, _WIDTH)]:
            raise FixedSize(self.place, step, wrong)

    def check(self, run: Run) -> None:
        try:
            for training in (False, True):
                self.outputs(run, training=training, when=_WHEN_NARROW)
        except CannotNarrow as error:
            if self.is_in_call and self._steps and any(map(is_cut, self._grouping.dims(self._steps[-1].axes))):
                raise FixedSize(self.place, self._steps[-1], self._steps[-1].axes) from error
            raise


def check_sizes(module: nn.Module, run: Run, steps: list[Step], grouping: Grouping, coupling: Coupling) -> None:
    """Every tensor that a narrow copy makes must have as many channels as the coupling says."""
    _Replay(narrowed(module, coupling, _WIDTH), steps, grouping).check(run)


class _Sums(Watcher):
    """Notes for each call a number that does not depend on the order of channels."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.sums: list[tuple[str, float]] = []

    def see(self, operation: Operation) -> None:
        self.sums += [(self.place, float(own.abs().sum())) for own in operation.outputs[:1] if own.is_floating_point()]


def _randomise(module: nn.Module, coupling: Coupling, generator: torch.Generator, gain: float) -> None:
    """Equal values, such as a new layer's zeros and ones, would hide a mistake."""
    tensors = tensors_of(module)
    for own in (tensors[name].detach() for name in coupling.tensors):
        if own.is_floating_point() and own.ndim > 1:
            bound = gain * math.sqrt(6 / own[0].numel())
            own.uniform_(-bound, bound, generator=generator)
        elif own.is_floating_point():
            # A variance has to stay positive.
            own.add_(torch.rand(own.shape, generator=generator), alpha=0.3)


def _are_close(ones: list[Tensor], others: list[Tensor]) -> bool:
    for one, other in zip(ones, others, strict=True):
        one, other = one.double(), other.double()
        largest = float(one.nan_to_num(0, 0, 0).abs().max()) if one.numel() else 0
        if one.shape != other.shape or not torch.allclose(one, other, 0, _TOLERANCE * largest, equal_nan=True):
            return False
    return True


def check_outputs(module: nn.Module, run: Run, coupling: Coupling, gain: float = 1) -> None:
    """The order of each group's channels must not change the outputs, nor their number the outputs' shapes.

    The weights are random for this, and `gain` scales them.
    """
    generator = torch.Generator().manual_seed(int(seeding.generator(0, "narrowing").integers(2**62)))
    _randomise(plain := copy_of(module), coupling, generator, gain)
    shuffled, narrow = copy_of(plain), narrowed(plain, coupling, _OTHER_WIDTH)

    def shuffle(blocks: int) -> Tensor:
        """It moves every block."""
        order = torch.randperm(blocks, generator=generator)
        return order.roll(1)[order.argsort()]

    cut(tensors_of(shuffled), coupling, functools.cache(lambda group: group.channels(shuffle(group.blocks))))
    watchers = _Sums(plain), _Sums(shuffled)
    wanted, found = (own.outputs(run, training=False, when="with random weights") for own in watchers)
    if not any(own.isfinite().any() for own in wanted):
        raise CannotNarrow(f"{named('', module)} gives no finite outputs by which to check a narrow copy")
    if not _are_close(wanted, found):
        pairs = zip(watchers[0].sums, watchers[1].sums, strict=False)
        places = (place for (place, one), (_, other) in pairs if not math.isclose(one, other, rel_tol=1e-4))
        raise CannotNarrow(f"{next(places, named('', module))} depends on the order of the channels that reach it")
    shapes = [own.shape for own in Watcher(narrow).outputs(run, training=False, when=_WHEN_NARROW)]
    if shapes != [own.shape for own in wanted]:
        raise CannotNarrow(f"{named('', module)} gives outputs of another shape {_WHEN_NARROW}")
