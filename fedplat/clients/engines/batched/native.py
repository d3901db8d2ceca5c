"""Gets the engine's C kernels for this CPU: from the wheel, from the cache, or by building them once.

A library's name is a digest of the sources and the flags, so one that is stale is never found. The wheel's build hook
loads this file where neither PyTorch nor fedplat is installed, so those are imported only in the functions.
"""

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

_SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
#: Only a wheel has this folder.
SHIPPED = Path(__file__).with_name("built")
_FLAGS = "-O2 -ffp-contract=fast -fno-strict-aliasing -fopenmp-simd -fno-trapping-math -shared -fPIC"
_LONGEST_BUILD_S = 120


class Unavailable(Exception):
    """The kernels cannot be had on this machine. The text says why."""


@dataclass(frozen=True)
class Kernels:
    library: ctypes.CDLL
    lanes: int


@dataclass(frozen=True)
class Target:
    """The lanes of a vector, and the compiler's flags for the instructions."""

    lanes: int
    instructions: tuple[str, ...] = ()

    @property
    def flags(self) -> list[str]:
        return [*_FLAGS.split(), f"-DLANES={self.lanes}", *self.instructions]

    def file_name(self) -> str:
        sources = [source.read_bytes() for source in _SOURCES]
        described = repr((self.flags, platform.system(), platform.machine(), sources))
        return f"{hashlib.sha256(described.encode()).hexdigest()[:24]}.so"

    def compile_into(self, folder: Path) -> Path:
        compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
        if shutil.which(compiler[0]) is None:
            raise Unavailable(f"there is no C compiler {compiler[0]!r}")
        built, sources = folder / self.file_name(), [str(file) for file in _SOURCES if file.suffix == ".c"]
        command = [*compiler, *self.flags, "-o", str(built), *sources, "-lm"]
        try:
            subprocess.run(command, check=True, capture_output=True, errors="replace", timeout=_LONGEST_BUILD_S)
        except (OSError, subprocess.SubprocessError) as error:
            said = error.stderr.splitlines() if isinstance(error, subprocess.CalledProcessError) else []
            cause = next((line for line in said if "error" in line), type(error).__name__)
            raise Unavailable(f"{compiler[0]} could not build them ({cause})") from error
        return built


_BASELINE = Target(4)
#: By what PyTorch found the CPU to have.
_X86 = {"AVX512": Target(16, ("-mavx512f", "-mavx512dq", "-mfma")), "AVX2": Target(8, ("-mavx2", "-mfma"))}


def targets() -> list[Target]:
    """All that a CPU of this machine's architecture may take."""
    return [*_X86.values(), _BASELINE] if platform.machine().lower() in ("x86_64", "amd64") else [_BASELINE]


@functools.cache
def kernels() -> Kernels:
    import torch

    target = _X86.get(torch.backends.cpu.get_cpu_capability(), _BASELINE)
    return build(target.lanes, *target.instructions)


def chosen(name: str | None) -> Kernels | None:
    """For a value of `engine.kernels`."""
    return kernels() if name == "native" else None


def build(lanes: int, *instructions: str) -> Kernels:
    from fedplat.core.files import cache_folder, write_atomically

    target = Target(lanes, instructions)
    kept = cache_folder() / "kernels" / target.file_name()
    for path in (SHIPPED / kept.name, kept):
        with suppress(OSError):
            return Kernels(ctypes.CDLL(str(path)), lanes)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            built = target.compile_into(Path(scratch))
            # A cache that cannot be written only costs the next process another build.
            with suppress(OSError):
                kept.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(kept, built.read_bytes(), shared=True)
                return Kernels(ctypes.CDLL(str(kept)), lanes)
            return Kernels(ctypes.CDLL(str(built)), lanes)
        except (Unavailable, OSError) as error:
            raise Unavailable(f"this installation has no kernels built for this machine, and {error}") from error
