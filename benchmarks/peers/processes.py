"""Runs a peer in a process of its own, on the cores that the caller is pinned to. The job goes through a file."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import torch

from peers.job import Job, Timed

_FOLDER = "PEER_FOLDER"
_SETTINGS = {
    "OMP_NUM_THREADS": "1",
    # fedplat has the allocator keep freed memory, which also serves the peers that share its process.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


def run_apart(job: Job, python: str, module: str, folder: str, settings: Mapping[str, str]) -> Timed:
    """Calls `simulate()` of `module`, which takes its job from `given_job` and ends with `hand_back`."""
    torch.save(job, Path(folder, "job.pt"))
    # The benchmarks come last on the path, since Python 3.14 has a module of its own that is named compression.
    program = f"import os, sys; sys.path.append(os.getcwd()); from {module} import simulate; simulate()"
    command = [python, "-P", "-c", program]
    environment = os.environ | _SETTINGS | dict(settings) | {_FOLDER: folder}
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    if not (result := Path(folder, "timed.pt")).exists():
        sys.exit(f"{module} failed:\n{done.stderr}")
    return Timed(*torch.load(result))


def given_job() -> Job:
    return torch.load(Path(os.environ[_FOLDER], "job.pt"), weights_only=False)


def hand_back(timed: Timed) -> None:
    torch.save(tuple(timed), Path(os.environ[_FOLDER], "timed.pt"))
