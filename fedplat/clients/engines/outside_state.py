"""Finds out whether the user's code remembers anything from one task to the next, as a counter or a log does."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from fedplat.clients.engines.batched.side_effects import is_trusted

#: How far into objects and containers it looks.
_DEPTH = 5


def _summary(value: Any, depth: int = _DEPTH) -> object:
    """It differs once the value has changed."""
    if isinstance(value, Tensor):
        return value._version, str(value.detach().cpu())
    if isinstance(value, np.random.Generator | np.random.RandomState) or hasattr(type(value), "getstate"):
        # A generator of the user's own is drawn from in turn by all clients.
        return object()
    if not depth or isinstance(value, ModuleType):
        return None
    if isinstance(value, dict | list | tuple | set | deque):
        items = value.values() if isinstance(value, dict) else value
        return len(value), [_summary(item, depth - 1) for item in list(items)[-100:]]
    if isinstance(value, FunctionType):
        return _summary([vars(value), *(cell.cell_contents for cell in value.__closure__ or ())], depth)
    if isinstance(value, Iterator) or not hasattr(value, "__dict__"):
        return repr(value)
    return _summary({name: own for name, own in vars(value).items() if not name.startswith("__")}, depth)


def _reach(frame: FrameType) -> list[object]:
    """What a function can change that outlasts a task. Each task has a new copy of the module's own attributes."""
    code, own = frame.f_code, frame.f_locals
    values = [frame.f_globals[name] for name in code.co_names if name in frame.f_globals]
    # What a function within another one captures may be that call's own values.
    captured = code.co_freevars if is_trusted(frame.f_back) else ()
    values += [own[name] for name in (*captured, "self") if name in own]
    return [_summary(_shared_by_copies(value) if isinstance(value, nn.Module) else value) for value in values]


def _shared_by_copies(module: nn.Module) -> list[object]:
    return [type(module), *(own for own in vars(module).values() if isinstance(own, FunctionType))]


def keeps_outside_state(task: Callable[[], object]) -> bool:
    """Whether any function of the user's finds things otherwise when it is first called in a second task."""

    def found() -> dict[CodeType, object]:
        first: dict[CodeType, object] = {}

        def note(frame: FrameType, event: str, _: object) -> None:
            if event == "call" and frame.f_code not in first and not is_trusted(frame):
                first[frame.f_code] = _reach(frame)

        sys.setprofile(note)
        try:
            task()
        finally:
            sys.setprofile(None)
        return first

    # In a thread of its own, so that a profiler of the user's stays in place.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(found).result() != thread.submit(found).result()
