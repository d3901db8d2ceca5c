"""From a trace to the groups of channels that can be cut."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from fedplat.models.narrowing.axes import Axis, parts_of, roots_in
from fedplat.models.narrowing.groups import Coupling, Dim, Group, is_cut
from fedplat.models.narrowing.refusal import CannotNarrow
from fedplat.models.narrowing.trace import Normalised, Trace


class Grouping:
    """Hidden channels are those that one layer makes and another reads. Raises CannotNarrow if some cannot be cut."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        inner = parts_of(trace.written) - parts_of(trace.returned)
        for obstacle in trace.obstacles:
            if obstacle.is_hidden and inner & parts_of(obstacle.axes):
                raise CannotNarrow(obstacle.reason)
        hidden = roots_in(trace.written) & roots_in(trace.read)
        hidden -= roots_in(axis for obstacle in trace.obstacles for axis in obstacle.axes)
        plural = roots_in(trace.plural)
        norms = [(norm, roots_in([norm.axis])) for norm in trace.group_norms]
        self._groups = {
            root: _group(root, [norm for norm, roots in norms if root in roots], root in plural) for root in hidden
        }

    def dims(self, axes: Iterable[Axis]) -> tuple[Dim, ...]:
        return tuple(
            tuple((self._groups.get(part) or Group(part.size, 1), repeats) for part, repeats in axis.parts())
            for axis in axes
        )

    def coupling(self) -> Coupling:
        trace = self._trace
        owned = (*trace.module.named_parameters(), *trace.module.named_buffers())
        tensors = {name: self.dims(trace.axes(own)) for name, own in owned}
        fan_in = zip(trace.fan_in, self.dims(trace.fan_in.values()), strict=True)
        return Coupling(
            {name: dims for name, dims in tensors.items() if any(map(is_cut, dims))},
            {name: dim for name, dim in fan_in if is_cut(dim)},
            {name: self.dims(axes) for name, axes in trace.norms.items()},
            {
                norm.layer
                for norm in trace.group_norms
                if norm.layer is not None and any(group.loses_groups for group, _ in self.dims([norm.axis])[0])
            },
        )


def _sections(root: Axis, norm: Normalised) -> int | None:
    """How many of that GroupNorm's groups `root` spans. None if they cannot all lose the same channels."""
    parts = norm.axis.parts()
    sections = norm.groups // math.gcd(norm.groups, len(parts))
    is_even = len(set(parts)) == 1 and root.size % sections == 0
    return sections if is_even else None


def _block_size(root: Axis, norm: Normalised) -> int | None:
    """The fewest channels that fill whole groups of that GroupNorm. None if it cannot lose whole groups."""
    each, parts = norm.axis.size // norm.groups, norm.axis.parts()
    if norm.layer is None or any(part.size * repeats % each for part, repeats in parts):
        return None
    return math.lcm(*(each // math.gcd(each, repeats) for part, repeats in parts if part is root))


def _group(root: Axis, norms: Sequence[Normalised], is_plural: bool) -> Group:
    """GroupNorm loses whole groups, or else the same channels of each, whichever allows more widths.

    Either way, channels that are normalised together in a narrow copy are so in the whole module too.
    """
    ways, fewest = [], 1 + is_plural
    counts, sizes = [_sections(root, norm) for norm in norms], [_block_size(root, norm) for norm in norms]
    if all(counts):
        sections = math.lcm(*filter(None, counts))
        ways.append(Group(root.size, root.size // sections, sections, fewest))
    if all(sizes):
        ways.append(Group(root.size, root.size // math.lcm(*filter(None, sizes)), 1, fewest, loses_groups=True))
    if not ways:
        place = norms[counts.index(None)].place
        raise CannotNarrow(f"{place} has groups that do not line up with its concatenated or grouped channels")
    return max(ways, key=lambda way: way.blocks)
