"""Puts the engine's C kernels into the wheel, built once for each instruction set.

With no working compiler the wheel is pure Python. An editable install gets none either, since its sources change.
Both build the kernels at first use if they can.
"""

from __future__ import annotations

import importlib.util
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

NATIVE = Path("fedplat/clients/engines/batched/native.py")


def _loaded(file: Path) -> ModuleType:
    """By its path, since importing it would import the engine, and PyTorch with it."""
    spec = importlib.util.spec_from_file_location("fedplat_native", file)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _platform_tag() -> str:
    """The kernels link only the C and maths libraries, so on Linux the tag names this machine's version of those."""
    tags = list(platform_tags())
    return next((tag for tag in tags if not tag.startswith("linux_")), tags[0])


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        if version == "editable":
            return
        native = _loaded(self.root / NATIVE)
        with ThreadPoolExecutor() as pool:
            builds = {own.lanes: pool.submit(own.compile_into, Path(self._scratch.name)) for own in native.targets()}
        for lanes, build in builds.items():
            try:
                library = build.result()
            except native.Unavailable as error:
                self.app.display_warning(f"The wheel has no kernels of {lanes} lanes, since {error}.")
                continue
            build_data["force_include"][str(library)] = (NATIVE.parent / native.SHIPPED.name / library.name).as_posix()
            # They are loaded through ctypes, so they suit every version of Python.
            build_data.update(pure_python=False, tag=f"py3-none-{_platform_tag()}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
