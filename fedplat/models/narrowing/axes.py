"""The dimensions of tensors, and which of them must be cut alike."""

from __future__ import annotations

from collections.abc import Iterable


class Axis:
    """A dimension. Those that are joined form a set with one root, as in union-find.

    An axis may consist of others, laid end to end, as after a concatenation. Each channel of such a part may repeat,
    as it does for every pixel of a flattened image.
    """

    def __init__(self, size: int, *, is_whole: bool = False) -> None:
        self.size = size
        self._is_whole = is_whole or size < 2
        self._parent: Axis | None = None
        self._parts: list[tuple[Axis, int]] = []

    @classmethod
    def of(cls, parts: Iterable[tuple[Axis, int]]) -> Axis:
        """From each part and the repeats of its channels."""
        own = [(part, repeats) for part, repeats in parts if part.size]
        if len(own) == 1 and own[0][1] == 1:
            return own[0][0]
        axis = cls(sum(part.size * repeats for part, repeats in own), is_whole=all(part.is_whole for part, _ in own))
        axis._parts = [] if axis._is_whole else own
        return axis

    def _root(self) -> Axis:
        root = self
        while root._parent is not None:
            root = root._parent
        if root is not self:
            self._parent = root
        return root

    def parts(self) -> list[tuple[Axis, int]]:
        """The roots that it consists of, none of which has parts itself, with their repeats."""
        root = self._root()
        return [(own, inner * outer) for part, outer in root._parts for own, inner in part.parts()] or [(root, 1)]

    @property
    def is_whole(self) -> bool:
        """Whether none of it may be cut."""
        return all(part._is_whole for part, _ in self.parts())

    def keep_whole(self) -> None:
        for part, _ in self.parts():
            part._is_whole = True

    def join(self, other: Axis) -> bool:
        """Have both cut alike. False if they consist of parts that do not match."""
        one, other = self._root(), other._root()
        if one is other:
            return True
        if one.is_whole or other.is_whole:
            one.keep_whole()
            other.keep_whole()
        elif one.size != other.size:
            return False
        elif not other._parts:
            other._parent = one
        elif not one._parts:
            one._parent = other
        else:
            mine, theirs = one.parts(), other.parts()
            if [(part.size, repeats) for part, repeats in mine] != [(part.size, repeats) for part, repeats in theirs]:
                return False
            return all(part.join(match) for (part, _), (match, _) in zip(mine, theirs, strict=True))
        return True


def whole(shape: Iterable[int]) -> list[Axis]:
    return [Axis(size, is_whole=True) for size in shape]


def free(shape: Iterable[int]) -> list[Axis]:
    """Axes that are cut as those that they are later joined with."""
    return [Axis(size) for size in shape]


def parts_of(axes: Iterable[Axis]) -> set[Axis]:
    return {part for axis in axes for part, _ in axis.parts()}


def roots_in(axes: Iterable[Axis]) -> set[Axis]:
    """Their parts that may be cut."""
    return {part for part in parts_of(axes) if not part.is_whole}
