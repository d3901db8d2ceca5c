"""Finds out whether the user's code remembers anything from one task to the next, as a counter or a log does."""

from __future__ import annotations

import io
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from fedplat.clients.engines.batched.side_effects import is_trusted

#: How far into objects and containers it looks.
_DEPTH = 5
#: A larger array is taken for data, and only its ends are looked at.
_MOST_BYTES = 2**24
#: Two objects that each last for one task may or may not have the same one.
_ADDRESS = re.compile(" at 0x[0-9a-f]+")
_CONTAINERS = (dict, list, tuple, set, deque)
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "fedplat"}


def _summary(value: Any, depth: int = _DEPTH) -> object:
    """It differs once the value has changed."""
    if isinstance(value, Tensor):
        return value._version, str(value.detach().cpu())
    if isinstance(value, np.ndarray) and value.nbytes <= _MOST_BYTES:
        return hash(value.tobytes())
    if isinstance(value, np.random.Generator | np.random.RandomState) or hasattr(type(value), "getstate"):
        # A generator of the user's own is drawn from in turn by all clients.
        return object()
    if isinstance(value, io.IOBase):
        with suppress(OSError, ValueError):
            return value.tell()
        return None
    if not depth or isinstance(value, ModuleType):
        return None
    if isinstance(value, _CONTAINERS):
        items = list(value.values() if isinstance(value, dict) else value)
        numbers = [repr(item) for item in items[:-100] if isinstance(item, int | float)]
        return len(value), numbers, [_summary(item, depth - 1) for item in items[-100:]]
    if isinstance(value, FunctionType):
        defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        return _summary([vars(value), *defaults, *(cell.cell_contents for cell in value.__closure__ or ())], depth)
    if isinstance(value, type):
        bases = (base for base in value.__mro__[1:] if _is_users(base.__module__))
        inherited = {name: own for base in bases for name, own in vars(base).items() if isinstance(own, _CONTAINERS)}
        return _attributes(vars(value), depth), _attributes(inherited, depth)
    if isinstance(value, GeneratorType):
        return value.gi_frame and (value.gi_frame.f_lasti, _summary(dict(value.gi_frame.f_locals), depth))
    if not hasattr(value, "__dict__"):
        if isinstance(value, Iterator) and _ADDRESS.search(repr(value)):
            # Nothing shows how far it has gone.
            return object()
        slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
        return _ADDRESS.sub("", repr(value)), _attributes(slots, depth)
    return _attributes(vars(value), depth)


def _attributes(named: Mapping[str, object], depth: int) -> object:
    return _summary({name: own for name, own in named.items() if not name.startswith("__")}, depth)


def _is_users(module: str) -> bool:
    return module.partition(".")[0] not in _LIBRARIES


def _reach(frame: FrameType) -> list[object]:
    """What a function can change that outlasts a task. Each task has a new copy of the module's own attributes."""
    code, own = frame.f_code, frame.f_locals
    values = [frame.f_globals[name] for name in code.co_names if name in frame.f_globals]
    # What a function within another one captures may be that call's own values.
    captured = code.co_freevars if is_trusted(frame.f_back) else ()
    # An object that is being built holds nothing yet, and cannot be described.
    owners = ("cls",) if code.co_name == "__init__" else ("cls", "self")
    values += [own[name] for name in (*captured, *owners) if name in own]
    values += [type(own["self"])] if "self" in own and not isinstance(own["self"], nn.Module) else []
    # The function itself has its arguments' defaults.
    values += [frame.f_globals[code.co_name]] if code.co_name in frame.f_globals else []
    for source in (*values, *map(sys.modules.get, code.co_names)):
        if isinstance(source, ModuleType) and _is_users(source.__name__):
            values += [vars(source)[name] for name in code.co_names if name in vars(source)]
    return [_summary(_shared_by_copies(value) if isinstance(value, nn.Module) else value) for value in values]


def _shared_by_copies(module: nn.Module) -> list[object]:
    held = *vars(module).values(), *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    return [type(module), *(own for own in held if isinstance(own, FunctionType))]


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
