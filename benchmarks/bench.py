"""A suite on two cores against one and on Ray, and the speed and memory of dry runs.

It takes about 4 minutes, and needs both cores to itself.
"""

from __future__ import annotations

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from peaks import peak_mb_of

import fedplat

sys.path.append(str(Path(__file__).parents[1]))
from tests.ray_cluster import ray_cluster

HERE = Path(__file__).parent
FEDPLAT = [sys.executable, "-m", "fedplat"]
SUITE = f"""
base = "{(HERE / "stragglers.toml").resolve().as_posix()}"
variants = ["overselect", "amble"]
seeds = [0, 1, 2, 3]
"""


def bench(folder: Path, name: str, cores: int, *options: str, environment: dict[str, str] | None = None) -> float:
    """The wall time of the whole command, from its start to its report."""
    allowed, began = sorted(os.sched_getaffinity(0))[:cores], time.perf_counter()
    command = [*FEDPLAT, "bench", str(folder / "suite.toml"), "--set", "train.lr=0.2", "--out", str(folder / name)]
    subprocess.run(
        [*command, *options],
        env=environment,
        check=True,
        capture_output=True,
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
    )
    return time.perf_counter() - began


def cores_and_ray(folder: Path) -> None:
    (folder / "suite.toml").write_text(SUITE)
    one_s, two_s = bench(folder, "one", 1), bench(folder, "two", 2)
    print(f"8 runs: {one_s:.1f} s on one core, {two_s:.1f} s on two: {one_s / two_s:.2f}x", flush=True)
    with ray_cluster() as nodes:
        ray_s = bench(folder, "ray", 2, "--ray", nodes.address, environment=nodes.environment)
    tables = {(folder / name / "table.csv").read_bytes() for name in ("one", "two", "ray")}
    models = [sorted(path.read_bytes() for path in folder.glob(f"{name}/runs/*/model.*")) for name in ("two", "ray")]
    print(f"on two Ray nodes: {ray_s:.1f} s; same tables: {len(tables) == 1}; same models: {models[0] == models[1]}")


def dry_against_sequential(folder: Path) -> None:
    settings = {"model": "lenet", "rounds": 6, "engine.kind": "sequential", "engine.threads": 1, "evaluate.every": 0}
    full, dry = (
        fedplat.simulate(HERE / "speed.toml", overrides=settings, out=folder / f"dry-{is_dry}", dry_run=is_dry)
        for is_dry in (False, True)
    )
    full_s, dry_s = (
        statistics.median(later["wall_s"] - line["wall_s"] for line, later in itertools.pairwise(run.rounds))
        for run in (full, dry)
    )
    same = [line["clock_s"] for line in full.rounds] == [line["clock_s"] for line in dry.rounds]
    print(f"a lenet round: {1e3 * full_s:,.0f} ms, dry {1e3 * dry_s:.1f} ms: {full_s / dry_s:.0f}x; same clock: {same}")


def dry_million(folder: Path) -> None:
    settings = "data.kind=synthetic data.clients=1000000 clients_per_round=1000 rounds=100 fleet=mixed strategy=amble"
    options = [word for setting in settings.split() for word in ("--set", setting)]
    began, command = time.perf_counter(), [*FEDPLAT, "simulate", "--dry-run", "--out", str(folder / "million")]
    peak_mb = peak_mb_of([*command, *options])
    print(f"1,000,000 clients, 100 dry rounds: {peak_mb:,.0f} MB, {time.perf_counter() - began:.0f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for measure in (dry_million, dry_against_sequential, cores_and_ray):
            measure(Path(scratch))
