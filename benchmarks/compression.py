"""What compression costs the machine that simulates it.

    python benchmarks/compression.py [selection] [speed] [codecs] [round] [memory]

Run nothing beside it. `memory` needs Linux, and 9 GB free in the temporary folder.
"""

from __future__ import annotations

import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from peaks import own_peak_mb
from peers.workload import Stopwatch

import fedplat
from fedplat import parts
from fedplat.compression.base import CodecContext, Cohort
from fedplat.compression.registry import CODECS

HERE = Path(__file__).parent
ENTRIES, WORKERS, REPEATS = 10_000_000, 20, 7


def selection(folder: Path) -> None:
    """One client's choice of 1% of a heavy-tailed vector in 100 tensors, once any threshold has settled."""
    torch.set_num_threads(1)
    rng, sizes = np.random.default_rng(0), [ENTRIES // 100] * 100
    updates = [rng.laplace(size=ENTRIES).astype(np.float32) for _ in range(3)]

    def by_torch(update: np.ndarray) -> float:
        began = time.perf_counter()
        torch.topk(torch.from_numpy(update).abs(), ENTRIES // 100, sorted=False)
        return time.perf_counter() - began

    def by_codec(kind: str) -> Callable[[np.ndarray], float]:
        codec, state, memory, rounds = CODECS.parse({"kind": kind, "density": 0.01}), {}, {}, itertools.count(1)

        def select(update: np.ndarray) -> float:
            decoder = codec.decoder(Cohort(0, next(rounds), sizes, range(WORKERS), state))
            clients = range(WORKERS if codec.asks_again else 1)
            jobs = {c: CodecContext(decoder.place(c), sizes, decoder.briefs()[c], None, memory) for c in clients}
            encoded = {client: codec.compress(update, context) for client, context in jobs.items()}
            decoder.requests(0, {client: memoryview(one.message) for client, one in encoded.items()})
            return statistics.fmean(one.select_s for one in encoded.values())

        return select

    ways = {"torch.topk": by_torch} | {k: by_codec(k) for k in ("topk", "randk", "sage", "deft", "micro", "exdyna")}
    times: dict[str, list[float]] = {name: [] for name in ways}
    for update, name in itertools.product(itertools.islice(itertools.cycle(updates), 2 + REPEATS), ways):
        times[name].append(ways[name](update))
    medians = {name: statistics.median(column[2:]) for name, column in times.items()}
    for name, seconds in medians.items():
        print(f"{name}: {1e3 * seconds:.3g} ms, {medians['torch.topk'] / seconds:.1f}x")


def round(folder: Path) -> None:
    """The median `topk` round of the bytes workload, on one core with evaluation off, against the dense one."""
    settings = {"rounds": 12, "engine.threads": 1, "evaluate": {"every": 0, "stop_at_target": False}}
    print("the bytes workload")
    _against_dense(folder, ["topk"], 3, settings | {"output.report": False}, "bytes")


def _round_s(folder: Path, workload: str, recipe: str, seed: int, more: dict[str, object]) -> list[float]:
    watch, overrides = Stopwatch(), {"model.kind": "mlp", "strategy": recipe, "seed": seed} | more
    with tempfile.TemporaryDirectory(dir=folder) as out:
        fedplat.simulate(HERE / f"{workload}.toml", overrides=overrides, out=out, on_round=watch.lap)
    return watch.round_s


def _against_dense(
    folder: Path, recipes: list[str], blocks: int, more: dict[str, object], workload: str = "speed"
) -> None:
    times: dict[str, list[float]] = {recipe: [] for recipe in ("fedavg", *recipes)}
    for block, recipe in itertools.product(range(blocks), times):
        times[recipe] += _round_s(folder, workload, recipe, block, more)
    dense = statistics.median(times.pop("fedavg"))
    for recipe, column in times.items():
        own = statistics.median(column)
        print(f"{recipe}: {1e3 * own:.0f} ms against {1e3 * dense:.0f} ms dense, {own / dense:.2f}x", flush=True)


def speed(folder: Path) -> None:
    """The median `topk` round of the speed workload with `mlp`, against the dense one, in alternating runs."""
    for kernels, blocks in (("auto", 3), ("portable", 1)):
        print(f"engine.kernels = {kernels}")
        _against_dense(folder, ["topk"], blocks, {"engine.kernels": kernels})
    print("over 60 rounds, in most of which the clients' residuals need no new memory")
    _against_dense(folder, ["topk"], 2, {"rounds": 60})


def codecs(folder: Path) -> None:
    """The same for the other recipes that compress, over fewer rounds."""
    recipes = ["compressed", "fedplat", "randk", "sage", "deft", "micro", "fp16", "sign", "qsgd", "dithered"]
    _against_dense(folder, recipes, 1, {"rounds": 8})


class InTurn(parts.Selector):
    def select(self, context: parts.Context, available: np.ndarray, count: int) -> list[int]:
        return np.roll(available, -count * (context.round - 1))[:count].tolist()


def memory(folder: Path) -> None:
    """10,000 clients in turn, and then 2,000 of them again, so that residuals are read back too."""
    experiment = {
        "rounds": 120,
        "clients_per_round": 100,
        "data": {"kind": "fashion-mnist", "clients": 10_000},
        "model": "mlp",
        "strategy": {"preset": "topk", "selector": InTurn()},
        "evaluate": {"every": 0},
    }
    run = fedplat.simulate(experiment, out=folder)
    files, trained = list(folder.glob("feedback/*/*")), {task["client"] for task in run.tasks()}
    print(
        f"{len(trained):,} clients trained in {run.summary['wall_s']:.0f} s. "
        f"Peak memory {own_peak_mb():,.0f} MB; "
        f"{len(files):,} residuals take {sum(path.stat().st_size for path in files) / 1e9:.2f} GB on disk"
    )


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (selection, speed, codecs, round, memory)}
    if unknown := set(sys.argv[1:]) - set(measures):
        sys.exit(f"unknown measure {unknown.pop()!r}\n{__doc__}")
    for chosen in sys.argv[1:] or measures:
        print(f"== {chosen}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            measures[chosen](Path(scratch))
