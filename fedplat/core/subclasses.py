"""Finds the mistakes in a user's subclass of a part that would otherwise leave some of it without effect."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Iterator

from pydantic import BaseModel


def mistakes_in(part: type[BaseModel], base: type[BaseModel]) -> Iterator[str]:
    """Each completes a sentence that begins with the class's name."""
    members = {name: inspect.getattr_static(base, name) for name in dir(base) if not hasattr(BaseModel, name)}
    methods = [name for name, member in members.items() if inspect.isfunction(member)]
    properties = [name for name, member in members.items() if isinstance(member, property)]
    for name in part.model_fields:
        if name in methods:
            yield f"has a setting {name!r}, which is the name of a method. Name the setting otherwise"
        elif name in properties:
            yield f"has a setting {name!r}. Name the setting otherwise, and return it from a @property {name}"
    for name, member in vars(part).items():
        if not inspect.isfunction(member) or name.startswith("_"):
            continue
        if name in properties:
            yield f"should have @property above its {name}"
        unwritten = [method for method in methods if getattr(part, method) is members[method]]
        for meant in difflib.get_close_matches(name, unwritten, n=1, cutoff=0.83) if name not in members else ():
            yield f"has a method {name!r}, which is never called. Name it {meant!r}, or begin its name with _"
