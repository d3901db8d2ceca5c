"""What a run records of the software and the hardware that it ran on."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from fedplat.core.version import __version__


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_bytes() -> int:
    """The memory that this process may use, within the limit of any container or service that it runs in."""
    limits, root, own = [psutil.virtual_memory().total], Path("/sys/fs/cgroup"), ""
    with suppress(OSError):
        own = Path("/proc/self/cgroup").read_text(encoding="utf-8").rpartition("0::/")[2].strip()
    for path in (root / own / "memory.max", root / "memory.max", root / "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(path.read_text(encoding="ascii")))
    return min(limits)


@functools.cache
def processor() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text(encoding="utf-8"), re.M):
            return found[1]
    return platform.processor() or platform.machine()


@functools.cache
def _versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in ("torch", "numpy", "flwr")}
    return {"fedplat": __version__, "python": platform.python_version(), **libraries}


def provenance(gpu: str | None = None) -> dict[str, Any]:
    """It names no host and no user."""
    hardware = {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": processor(),
        "cores": cores(),
        "memory_mb": round(psutil.virtual_memory().total / 1e6),
        "gpu": gpu,
    }
    return {"versions": dict(_versions()), "hardware": hardware}
