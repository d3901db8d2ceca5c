"""Times the speed workload against a plain PyTorch loop, on one core.

    python benchmarks/speed.py [linear] [mlp] [lenet] [--repeats N] [--set KEY=VALUE]...

Blocks of rounds alternate between the two, so that both meet the same load on the machine. A fedplat round is
timed from one callback to the next, so it includes selection, planning, the clock, records and checkpoints.
"""

from __future__ import annotations

import argparse
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from plain_loop import PlainLoop

import fedplat
from fedplat.experiments.layers import parse_assignments
from fedplat.experiments.loading import Layer, resolve
from fedplat.experiments.preparation import prepare

WORKLOAD = Path(__file__).with_name("speed.toml")


def time_fedplat(overrides: dict[str, object]) -> tuple[list[float], float]:
    ends: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        run = fedplat.simulate(
            WORKLOAD, overrides=overrides, out=folder, on_round=lambda _: ends.append(time.perf_counter())
        )
    # The first round has no callback before it, and the last one is evaluated.
    return [end - start for start, end in itertools.pairwise(ends[:-1])], run.summary["accuracy"]


def time_loop(overrides: dict[str, object]) -> tuple[list[float], float]:
    experiment = resolve([Layer.of(WORKLOAD), Layer.of(overrides)])
    local = prepare(experiment).local
    pool, rows = local.data.shards(list(range(experiment.data.clients)))
    shards = [pool.take(torch.from_numpy(own)) for own in rows]
    train, model = experiment.train, local.module.to(local.device)
    loop = PlainLoop(model, shards, experiment.clients_per_round, train.batch_size, train.lr)
    times = []
    for _ in range(experiment.rounds):
        start = time.perf_counter()
        loop.run_round()
        if local.device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    assert local.data.test is not None
    inputs, labels = local.data.test.take(torch.arange(len(local.data.test)))
    with torch.no_grad():
        return times[1:-1], (model(inputs).argmax(1) == labels).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["linear", "mlp", "lenet"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    print("| model | loop, ms | fedplat, ms | ratio | ratio of means | accuracy: loop | fedplat |\n|" + "---|" * 7)
    for model in arguments.models:
        overrides = parse_assignments([*arguments.set, f"model.kind={model}"])
        loop_s, ours_s = [], []
        for _ in range(arguments.repeats):
            times, loop_accuracy = time_loop(overrides)
            loop_s += times
            times, accuracy = time_fedplat(overrides)
            ours_s += times
        loop, ours = statistics.median(loop_s), statistics.median(ours_s)
        print(
            f"| {model} | {1e3 * loop:,.0f} | {1e3 * ours:,.1f} | {loop / ours:.1f}x "
            f"| {sum(loop_s) / sum(ours_s):.1f}x | {loop_accuracy:.1%} | {accuracy:.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
