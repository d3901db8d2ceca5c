"""Finds out whether a call's Python does anything but pass tensors from one torch function to the next."""

from __future__ import annotations

import dis
import gc
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import CodeType, FrameType
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")
_PURE_BUILTINS = (len, isinstance, getattr, hasattr, iter, min, max, sum)
#: Bytecode that stores beyond a local variable, or takes a branch that a later call might not.
_EFFECTS = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR", "STORE_SLICE", "DELETE_", "IMPORT_", "_IF_")


def _is_plain(code: CodeType) -> bool:
    return not any(
        any(effect in step.opname for effect in _EFFECTS) or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
        for step in dis.get_instructions(code)
    )


def _is_pure(function: Any) -> bool:
    is_tensor_method = isinstance(getattr(function, "__self__", None), Tensor)
    return is_tensor_method or f"{function.__module__}.".startswith("torch.") or function in _PURE_BUILTINS


def is_trusted(frame: FrameType | None) -> bool:
    """PyTorch's code and ours, and what that calls of the standard library."""
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if not (package in sys.stdlib_module_names or package.startswith("namedtuple_")):
            return package in ("torch", "fedplat")
        frame = frame.f_back
    return True


def without_effects(call: Callable[[], T]) -> T | None:
    """The call's result; None if the user's Python within it has a side effect or a branch."""
    is_plain = True

    def note(frame: FrameType, event: str, argument: Any) -> None:
        nonlocal is_plain
        if event in ("call", "c_call") and not is_trusted(frame):
            is_plain &= _is_plain(frame.f_code) if event == "call" else _is_pure(argument)

    def watched() -> T:
        # A collection would run other code's finalizers here, and they would be taken for the module's.
        was_collecting = gc.isenabled()
        gc.disable()
        sys.setprofile(note)
        try:
            return call()
        finally:
            sys.setprofile(None)
            if was_collecting:
                gc.enable()

    # In a thread of its own, so that a profiler of the user's stays in place.
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(watched).result()
    return result if is_plain else None
