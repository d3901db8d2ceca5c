"""Notices when a change in place could reach other tensors than it does in a plain loop.

Whether `reshape`, `flatten` or `contiguous` copies depends on how its input lies in memory, and a stack may lie
otherwise than one client's tensor would. That matters only once one of the two tensors is changed in place and the
other is then read. So each is marked with its side of such a call, and a change on one side makes the others stale.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedplat.clients.engines.batched.client_tensor import ChunkStep, Function, NotBatchable, PerClient, Side, names
from fedplat.clients.engines.batched.fusion import Deferred

#: In a plain loop these never copy.
_VIEWS = names("view view_as")
_MAY_COPY = _VIEWS | names("reshape reshape_as flatten ravel contiguous")
#: These read no value of their second argument.
_TAKE_A_SHAPE = frozenset([Tensor.view_as, Tensor.reshape_as, Tensor.expand_as, Tensor.type_as])
#: Each side of a call that has several, with one of its stacks and the number of changes that this has had.
Watched = list[tuple[Side, Tensor, int]]


def watched(func: Function, given: Sequence[PerClient]) -> Watched:
    """Before a call with these arguments."""
    found = []
    for tensor in given[:1] if func in _TAKE_A_SHAPE else given:
        if (side := tensor.side) is not None:
            side.check()
            if len(side.all) > 1:
                found.append((side, tensor.stack, tensor.stack._version))
    return found


def note_changes(before: Watched) -> None:
    """After that call."""
    for side, stack, version in before:
        if stack._version != version:
            for other in side.all:
                other.is_stale |= other is not side
                if other.is_stale and other.is_modules:
                    raise NotBatchable("it changes a parameter or a buffer through a view that is a copy when batched")


def mark(
    step: ChunkStep,
    func: Function,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    given: Sequence[PerClient],
    result: PerClient,
) -> None:
    """Give a call's result its side."""
    if result.side is not None or not _is_formed(result):
        return
    source = args[0] if args else kwargs.get("input")
    may_copy = func.__name__ in _MAY_COPY or (func is Tensor.to and "memory_format" in kwargs)
    if id(source) in step.parameters or id(source) in step.buffers:
        if result.stack._is_view() or func.__name__ in ("detach", "__get__"):
            result.side = Side(is_modules=True)
        elif may_copy:
            result.side = Side(Side(is_modules=True).all)
    elif may_copy and isinstance(source, PerClient):
        side = source.side = source.side or Side()
        is_sure = (func.__name__ in _VIEWS or side.is_modules) and _share_memory(source, result)
        result.side = side if is_sure else Side(side.all)
    else:
        for tensor in given:
            if _is_formed(tensor) and _share_memory(tensor, result):
                result.side = tensor.side = tensor.side or Side()
                return


def _is_formed(tensor: PerClient) -> bool:
    return not isinstance(tensor, Deferred) or tensor.outputs is not None


def _share_memory(one: PerClient, other: PerClient) -> bool:
    return bool(torch._C._is_alias_of(one.stack, other.stack))  # type: ignore[attr-defined]
