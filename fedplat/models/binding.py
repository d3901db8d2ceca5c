"""Points a user's function at a copy of their module.

A loss may read the module that the user built, as in `sum(p.abs().sum() for p in model.parameters())`. Clients train
copies of that module, so each copy gets a copy of the function in which `model` is that copy.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")
_LIBRARIES = frozenset((*sys.stdlib_module_names, "torch", "numpy", "pandas", "scipy", "sklearn", "fedplat"))
#: A longer collection is data, and is not searched.
_MOST_ITEMS = 10_000


def _parts(module: nn.Module) -> dict[str, object]:
    named = (module.named_modules, module.named_parameters, module.named_buffers)
    parts: dict[str, object] = {name: part for listed in named for name, part in listed(remove_duplicate=False)}
    # A hook that is an object is copied with the module.
    for name, layer in module.named_modules():
        for place, hook in enumerate((*layer._forward_pre_hooks.values(), *layer._forward_hooks.values())):
            parts[f"{name} hook {place}"] = getattr(hook, "__self__", hook)
    return parts


def bound_to(function: T, module: nn.Module, original: nn.Module | None, device: torch.device | None) -> T:
    """`function`, reading `module` wherever it reads `original`, and with its own tensors on `device`.

    It is `function` itself if there is nothing to change. The user's objects are never changed.
    """
    own = _parts(module)
    replacements = (
        {} if original is None else {id(part): own[name] for name, part in _parts(original).items() if name in own}
    )
    bound: T = _Binder(replacements, device).bind(function)
    return bound


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _is_users(owner: object) -> bool:
    return (getattr(owner, "__module__", None) or "").partition(".")[0] not in _LIBRARIES


class _Binder:
    """Copies only what leads to a replacement. All else stays shared, such as a dict that the module's hooks fill."""

    def __init__(self, replacements: Mapping[int, object], device: torch.device | None) -> None:
        self._replacements = replacements
        self._device = device
        self._done = dict(replacements)
        self._seen: list[object] = []

    def bind(self, value: Any) -> Any:
        if id(value) not in self._done:
            # It is held, so that no other object gets its id, and noted first, so that a cycle ends.
            self._seen.append(value)
            self._done[id(value)] = value
            self._done[id(value)] = self._bound(value)
        return self._done[id(value)]

    def _changes(self, entries: Mapping[Any, Any]) -> dict[Any, Any]:
        return {key: bound for key, value in list(entries.items()) if (bound := self.bind(value)) is not value}

    def _bound(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value if self._device is None else value.to(self._device)
        if type(value) is int and value in self._replacements:
            # As in `id(parameter) not in skipped`.
            return id(self._replacements[value])
        if isinstance(value, FunctionType):
            return self._function(value) if _is_users(value) or hasattr(value, "__wrapped__") else value
        if isinstance(value, MethodType):
            function, owner = self.bind(value.__func__), self.bind(value.__self__)
            return value if function is value.__func__ and owner is value.__self__ else MethodType(function, owner)
        if isinstance(value, partial):
            parts = value.func, value.args, value.keywords
            function, args, keywords = bound = self.bind(parts)
            return value if bound is parts else partial(function, *args, **keywords)
        if isinstance(value, dict | list | tuple | set | frozenset):
            return self._collection(value) if len(value) <= _MOST_ITEMS else value
        is_object = hasattr(value, "__dict__") and not isinstance(value, type | ModuleType)
        is_followed = isinstance(value, nn.Module | SimpleNamespace) or _is_users(type(value))
        return self._object(value) if is_object and is_followed else value

    def _collection(self, value: Any) -> Any:
        # A dict's entries are its pairs, since a key may be a parameter or a layer too.
        entries = list(value.items() if isinstance(value, dict) else value)
        if not (changes := self._changes(dict(enumerate(entries)))):
            return value
        bound = (changes.get(at, entry) for at, entry in enumerate(entries))
        if isinstance(value, dict):
            (own := copy.copy(value)).clear()
            own.update(bound)
            return own
        return getattr(type(value), "_make", type(value))(bound)

    def _function(self, function: FunctionType) -> FunctionType:
        cells, contents = function.__closure__ or (), {}
        for place, cell in enumerate(cells):
            # A cell is empty until its variable is assigned.
            with suppress(ValueError):
                contents[place] = cell.cell_contents
        known = function.__globals__
        new_cells = self._changes(contents)
        new_globals = self._changes({name: known[name] for name in _names_in(function.__code__) if name in known})
        defaults = function.__defaults__, function.__kwdefaults__
        if not (new_cells or new_globals) and self.bind(defaults) is defaults:
            return function
        closure = tuple(CellType(new_cells[place]) if place in new_cells else cell for place, cell in enumerate(cells))
        bound = FunctionType(function.__code__, known | new_globals if new_globals else known, closure=closure)
        bound.__defaults__, bound.__kwdefaults__ = self.bind(defaults)
        return bound

    def _object(self, value: Any) -> Any:
        classes = (vars(owner) for owner in reversed(type(value).__mro__) if _is_users(owner))
        methods = self._changes({name: m for own in classes for name, m in own.items() if isinstance(m, FunctionType)})
        if not ((attributes := self._changes(vars(value))) or methods):
            return value
        bound: Any = object.__new__(type(type(value).__name__, (type(value),), methods) if methods else type(value))
        vars(bound).update(vars(value) | attributes)
        return bound
