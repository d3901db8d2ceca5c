"""Times the speed workload in fedplat and in its peers: a plain PyTorch loop, pfl-research and Flower's simulation.

It needs Linux, two cores to itself, and the extra `peers`. Blocks of rounds alternate between the simulators, so that
all meet the same load on the machine. A round is timed from one callback to the next, so fedplat's includes selection,
planning, the clock, records and checkpoints. It exits with 1 if their accuracies differ.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from peers.workload import FILE, Stopwatch, Timed, Workload

import fedplat
from fedplat.config.merge import flattened, parse_assignments

OTHERS = Path(__file__).with_name("other_networks.py")
MODELS = {name: name for name in ("linear", "mlp", "lenet")} | {
    name.lower(): f"{OTHERS}:{name}" for name in ("Padded", "Residual")
}
#: Each peer's module, and its cores.
PEERS = {"loop": ("plain_loop", 1), "pfl": ("pfl_research", 1), "flower": ("flower_simulation", 2)}
CORES = sorted(os.sched_getaffinity(0))[-2:]
ACCURACY_GAP = 0.02
#: These guess at random for longer than a block, when any accuracies would agree. So they start so many rounds in.
HEAD_START = {"lenet": 30, "padded": 20}


def pin(cores: int, turn: int) -> None:
    """A lone core is another in each turn, since they need not be equally fast."""
    torch.set_num_threads(cores)
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), CORES if cores == 2 else [CORES[turn % 2]])


def run_fedplat(workload: Workload, cores: int) -> Timed:
    watch, overrides = Stopwatch(), workload.overrides | {"engine.threads": cores}
    with tempfile.TemporaryDirectory() as folder:
        run = fedplat.simulate(FILE, overrides=overrides, out=folder, on_round=watch.lap)
    return Timed(watch.round_s, run.summary["accuracy"])


def matrix_rate(device: torch.device) -> float:
    """FLOPs a second, at the median of some large products."""
    side, times = 1024 if device.type == "cpu" else 8192, []
    matrix = torch.rand(side, side, device=device)
    for _ in range(9):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * side**3 / statistics.median(times)


def agree(ones: list[float], others: list[float]) -> bool:
    """Each simulator draws its own cohorts, which alone moves one seed's accuracy by up to several points."""
    gaps = [one - other for one, other in zip(ones, others, strict=True)]
    error = statistics.stdev(gaps) / len(gaps) ** 0.5 if len(gaps) > 1 else 0
    return abs(statistics.mean(gaps)) <= max(ACCURACY_GAP, 3 * error)


def compare(model: str, overrides: dict[str, object], peers: list[str], repeats: int) -> bool:
    runners: dict[str, tuple[Callable[[Workload], Timed], int]] = {}
    for cores in (1, 2) if overrides.get("engine.device", "cpu") == "cpu" else (1,):
        for name, (module, own) in PEERS.items():
            if name in peers and own == cores:
                runners[name] = importlib.import_module(f"peers.{module}").run, cores
        runners[f"fedplat on {cores}"] = functools.partial(run_fedplat, cores=cores), cores
    times, accuracies, rates = defaultdict(list), defaultdict(list), defaultdict(list)
    first_scores = []
    for turn in range(repeats):
        workload = Workload(overrides | {"seed": turn})
        first_scores.append(workload.accuracy(workload.model()))
        for name, (run, cores) in runners.items():
            pin(cores, turn)
            rates[cores].append(matrix_rate(workload.device))
            timed = run(workload)
            times[name] += timed.round_s
            accuracies[name].append(timed.accuracy)

    medians, rate = {name: statistics.median(own) for name, own in times.items()}, statistics.median(rates[1])
    print(
        f"\n{model}: the arithmetic alone takes {1e3 * workload.round_flops / rate:.1f} ms at {rate / 1e9:.0f} GFLOP/s"
    )
    print(f"  the first weights score {statistics.mean(first_scores):.1%}")
    if rates[2]:
        print(f"  two cores multiply large matrices {statistics.median(rates[2]) / rate:.2f}x as fast as one")
    for name, (_, cores) in runners.items():
        # Our own two cores are set against our one.
        ours = "fedplat on 2" if cores == 2 or name == "fedplat on 1" else "fedplat on 1"
        gain = "" if name == ours or ours not in medians else f"{ours}: {medians[name] / medians[ours]:.2f}x as fast"
        accuracy, mean_s = statistics.mean(accuracies[name]), statistics.mean(times[name])
        print(
            f"  {name:<13}{1e3 * medians[name]:9,.1f} ms  mean {1e3 * mean_s:7,.1f}  {accuracy:.1%}  {gain}", flush=True
        )
    return all(itertools.starmap(agree, itertools.combinations(accuracies.values(), 2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["linear", "mlp", "lenet"])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--repeats", type=int, default=4)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    if "pfl" in arguments.peers and not importlib.util.find_spec("pfl"):
        parser.error("pfl-research is missing. Run pip install '.[peers]', or leave it out of --peers.")
    apart = []
    for model in arguments.models:
        overrides = flattened(parse_assignments(arguments.set)) | {"model.kind": MODELS[model]}
        with tempfile.TemporaryDirectory() as folder:
            if model in HEAD_START:
                fedplat.simulate(FILE, overrides=overrides | {"rounds": HEAD_START[model]}, out=folder)
                overrides["train.start_from"] = str(Path(folder, "model.safetensors"))
            apart += [] if compare(model, overrides, arguments.peers, arguments.repeats) else [model]
    if apart:
        sys.exit(f"The accuracies differ by more than {ACCURACY_GAP:.0%} and the seeds' noise with {', '.join(apart)}.")


if __name__ == "__main__":
    main()
