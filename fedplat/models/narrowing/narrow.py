"""Finds the groups of coupled channels in a user's module, and makes narrow copies of it.

After HeteroFL (Diao, Ding and Tarokh, ICLR 2021) and FedRolex (Alam, Liu, Yan and Zhang, NeurIPS 2022).
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedplat.core.errors import describe
from fedplat.models.clone import copy_of
from fedplat.models.narrowing import adapters, trials
from fedplat.models.narrowing.grouping import Grouping
from fedplat.models.narrowing.groups import Coupling, is_cut, places_in, size_of
from fedplat.models.narrowing.refusal import CannotNarrow, named
from fedplat.models.narrowing.resizing import narrowed, tensors_of
from fedplat.models.narrowing.tracer import traced
from fedplat.models.narrowing.watching import Run

__all__ = ["CannotNarrow", "Channels", "find_channels"]

#: Large random adapters would make a deep model amplify rounding errors.
_ADAPTER_GAIN = 0.1


class Channels:
    """A module's groups of coupled channels. A width is the share of each group that is kept, above 0 and up to 1."""

    def __init__(self, module: nn.Module, coupling: Coupling, left_whole: Sequence[str] = ()) -> None:
        self._module, self._coupling = module, coupling
        #: Why some hidden channels stay whole at every width, as clauses like those of CannotNarrow.
        self.left_whole = tuple(left_whole)

    def module(self, width: float) -> nn.Module:
        """A copy with the first channels of each group. Its classes, and the names of its tensors, are the same."""
        return narrowed(self._module, self._coupling, width)

    def indices(self, width: float, shift: int) -> dict[str, Tensor]:
        """For each parameter and buffer of the narrow copy, its entries' places in the flattened whole tensor.

        Each group's window starts at `shift`, and wraps round. A tied weight is listed under all of its names.
        """
        window = functools.cache(lambda group: group.window(width, shift))
        tensors = tensors_of(self._module)
        cut = {id(tensors[name]): places_in(dims, window) for name, dims in self._coupling.tensors.items()}
        return {
            name: cut[id(own)] if id(own) in cut else torch.arange(own.numel()).view(own.shape)
            for name, own in tensors.items()
        }

    def fan_in_shares(self, width: float) -> dict[str, float]:
        """For each weight whose input channels are cut, the share of them that is left."""
        return {name: size_of(dim, width) / size_of(dim) for name, dim in self._coupling.fan_in.items()}


def find_channels(module: nn.Module, run: Run) -> Channels:
    """`run` passes a trial batch through a copy of `module`, which is left as it is. Raises CannotNarrow."""
    try:
        if (coupling := adapters.coupling_of(module)) is None:
            return _by_tracing(module, run)
        if not any(is_cut(dim) for dims in coupling.tensors.values() for dim in dims):
            raise CannotNarrow(f"{named('', module)} has adapters of rank 1, which cannot be cut")
        trials.check_outputs(module, run, coupling, _ADAPTER_GAIN)
        return Channels(module, coupling)
    except CannotNarrow:
        raise
    except Exception as error:
        raise CannotNarrow(f"{named('', module)} cannot be analysed: {describe(error).rstrip('.')}") from error


def _by_tracing(module: nn.Module, run: Run) -> Channels:
    trace, left_whole = traced(copy_of(module), run), list[str]()
    while (coupling := (grouping := Grouping(trace)).coupling()).tensors:
        try:
            trials.check_sizes(module, run, trace.steps, grouping, coupling)
        except trials.FixedSize as error:
            left_whole.append(str(error))
            for axis in error.axes:
                axis.keep_whole()
        else:
            trials.check_outputs(module, run, coupling)
            return Channels(module, coupling, list(dict.fromkeys(left_whole)))
    has_none = f"{named('', module)} has no hidden channels that are free of its inputs, its outputs and its constants"
    raise CannotNarrow(left_whole[0] if left_whole else has_none)
