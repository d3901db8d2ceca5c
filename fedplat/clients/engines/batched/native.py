"""Builds the engine's C kernels with the machine's compiler, once, and keeps the result in the cache."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from fedplat.core.files import cache_folder, write_atomically

_SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
#: The lanes of a vector and the flags for them, by what PyTorch found the CPU to have.
_TARGETS = {"AVX512": (16, "-mavx512f -mavx512dq -mfma"), "AVX2": (8, "-mavx2 -mfma")}
_FLAGS = "-O2 -ffp-contract=fast -fno-strict-aliasing -fopenmp-simd -fno-trapping-math -shared -fPIC"
_LONGEST_BUILD_S = 120


class Unavailable(Exception):
    """The kernels cannot be had on this machine. The text says why."""


@dataclass(frozen=True)
class Kernels:
    library: ctypes.CDLL
    lanes: int


@functools.cache
def kernels() -> Kernels:
    lanes, flags = _TARGETS.get(torch.backends.cpu.get_cpu_capability(), (4, ""))
    return build(lanes, *flags.split())


def chosen(name: str | None) -> Kernels | None:
    """For a value of `engine.kernels`."""
    return kernels() if name == "native" else None


def build(lanes: int, *target: str) -> Kernels:
    flags = [*_FLAGS.split(), f"-DLANES={lanes}", *target]
    described = repr((flags, platform.system(), platform.machine(), [source.read_bytes() for source in _SOURCES]))
    kept = cache_folder() / "kernels" / f"{hashlib.sha256(described.encode()).hexdigest()[:24]}.so"
    with suppress(OSError):
        return Kernels(ctypes.CDLL(str(kept)), lanes)
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if shutil.which(compiler[0]) is None:
        raise Unavailable(f"there is no C compiler {compiler[0]!r}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        built = Path(scratch, kept.name)
        command = [*compiler, *flags, "-o", str(built), *(str(file) for file in _SOURCES if file.suffix == ".c"), "-lm"]
        try:
            subprocess.run(command, check=True, capture_output=True, timeout=_LONGEST_BUILD_S)
            # A cache that cannot be written only costs the next process another build.
            with suppress(OSError):
                kept.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(kept, built.read_bytes(), shared=True)
                return Kernels(ctypes.CDLL(str(kept)), lanes)
            return Kernels(ctypes.CDLL(str(built)), lanes)
        except (OSError, subprocess.SubprocessError) as error:
            raise Unavailable(f"{compiler[0]} could not build them ({type(error).__name__})") from error
