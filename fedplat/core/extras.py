"""The packages that only some features need."""

from __future__ import annotations

import importlib.util

from fedplat.core.errors import InputError


def require(feature: str, extra: str, *modules: str) -> None:
    """Refuse `feature` unless the `modules` of an extra are installed. None of them is imported."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise InputError(
                f"{feature} needs the package {module.replace('_', '-')}. In fedplat's folder, run: "
                f"pip install '.[{extra}]'"
            )
