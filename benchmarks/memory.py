"""Measures memory with 10,000 Fashion-MNIST clients: mlp, 100 a round, 200 rounds. Needs Linux.

python benchmarks/memory.py [--set KEY=VALUE]...
"""

from __future__ import annotations

import argparse
import tempfile

import psutil
from peaks import own_peak_mb

import fedplat
from fedplat.config.merge import parse_assignments

WORKLOAD = {
    "rounds": 200,
    "clients_per_round": 100,
    "data": {"kind": "fashion-mnist", "clients": 10_000, "partition": {"kind": "dirichlet", "alpha": 0.5}},
    "model": "mlp",
    "fleet": "lognormal",
    "strategy": "amble",
}


def resident_mb() -> float:
    return psutil.Process().memory_info().rss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    overrides = parse_assignments(parser.parse_args().set)
    sizes: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        run = fedplat.simulate(
            WORKLOAD, overrides=overrides, out=folder, on_round=lambda _: sizes.append(resident_mb())
        )
    block = max(1, len(sizes) // 4)
    for start in range(0, len(sizes), block):
        part = sizes[start : start + block]
        print(f"rounds {start + 1} to {start + len(part)}: at most {max(part):,.0f} MB resident")
    peak_mb = own_peak_mb()
    print(f"peak, with loading and the report: {peak_mb:,.0f} MB")
    print(f"accuracy {run.summary['accuracy']:.1%} after {run.summary['wall_s']:.0f} s")


if __name__ == "__main__":
    main()
