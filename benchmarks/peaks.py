"""Peak resident memory, on Linux. A process's ru_maxrss begins at its parent's peak, so it will not do alone."""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

_MB_A_KIB = 1024 / 1e6
_SMALL_PARENT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def own_peak_mb() -> float:
    return _MB_A_KIB * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_mb_of(command: Sequence[str]) -> float:
    """Runs it to its end."""
    return _MB_A_KIB * int(subprocess.check_output([sys.executable, "-c", _SMALL_PARENT, *command]))
