"""Measures real server and client processes on this machine, over loopback.

    python benchmarks/deployment.py [weights] [round] [emulated] [narrow] [soak] [large]

Run nothing beside it: `round`, `emulated` and `narrow` measure wall time.
"""

from __future__ import annotations

import itertools
import statistics
import sys
import tempfile
from pathlib import Path

import psutil
import tomli_w

import fedplat
from fedplat.config.templates import write_flower_app

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.helpers import weight_gap
from tests.stock_flower import stock_flower

BASE = {"engine": {"device": "cpu", "threads": 1}, "output": {"report": False}}


def weights(folder: Path) -> None:
    experiment = BASE | {"rounds": 5, "data": {"kind": "fashion-mnist", "clients": 4}, "train": {"batch_size": 100}}
    for name, data in (("digits", {"data.kind": "digits", "train.batch_size": 20}), ("Fashion-MNIST", {})):
        deployed = fedplat.launch(experiment, overrides=data, out=folder / name)
        for engine in ("sequential", "batched"):
            simulated = fedplat.simulate(
                experiment, overrides=data | {"engine.kind": engine}, out=folder / (name + engine)
            )
            print(
                f"{name}, {engine} engine: the largest difference in a weight is {weight_gap(deployed, simulated):.2g}"
            )


def round_s(run: fedplat.Run) -> float:
    """The median wall time of a whole round, evaluation and checkpoint included."""
    return statistics.median(after["wall_s"] - before["wall_s"] for before, after in itertools.pairwise(run.rounds))


def round(folder: Path) -> None:
    experiment = BASE | {"rounds": 6, "model": "linear", "data": {"kind": "synthetic", "clients": 3, "max_samples": 60}}
    app = folder / "app"
    app.mkdir()
    (app / "experiment.toml").write_text(tomli_w.dumps(experiment))
    write_flower_app(app)
    with stock_flower(folder / "flower", nodes=range(3)) as flower:
        stock = flower.run(app, folder / "stock")
    ours = fedplat.launch(app / "experiment.toml", out=folder / "ours")
    print(
        f"a round takes {round_s(stock):.3g} s on stock SuperNodes and {round_s(ours):.3g} s on fedplat's clients: "
        f"{round_s(stock) / round_s(ours):.0f}x. The weights differ by {weight_gap(stock, ours):.2g}"
    )


def emulated(folder: Path) -> None:
    experiment = BASE | {"rounds": 20, "data": {"clients": 8}, "fleet": "lognormal"}
    # One step a task and no emulation: what is left of a task's time is the protocol's.
    idle = fedplat.launch(experiment, overrides={"train.epochs": 0.01}, out=folder / "overhead")
    overhead_ms = 1e3 * statistics.median(task["download_s"] + task["upload_s"] for task in idle.tasks())
    print(f"the protocol's overhead is {overhead_ms:.0f} ms a task")
    for seed, recipe in itertools.product(range(3), ("fedavg", "amble")):
        settings, name = {"strategy": recipe, "seed": seed}, f"{recipe}-{seed}"
        real = fedplat.launch(experiment, overrides=settings, emulate=True, out=folder / name).summary
        bare, told = (
            fedplat.simulate(
                experiment, overrides=settings | {"fleet.overhead_ms": ms}, out=folder / f"{name}-{ms}"
            ).summary
            for ms in (0.0, overhead_ms)
        )
        print(
            f"{recipe}, seed {seed}: idle {real['idle_share']:.1%} (simulated {told['idle_share']:.1%}), "
            f"wall {real['wall_s']:.1f} s, "
            f"predicted {told['clock_s']:.1f} s ({told['clock_s'] / real['wall_s'] - 1:+.1%}), "
            f"with no overhead {bare['clock_s']:.1f} s ({bare['clock_s'] / real['wall_s'] - 1:+.1%})"
        )


def narrow(folder: Path) -> None:
    """Predicted against deployed time, with narrow models and codecs both ways."""
    classes = {"large": (10, 0.016), "medium": (0.4, 0.004), "small": (0.15, 0.001)}
    devices = [{"name": name, "memory_mb": mb, "gflops": rate} for name, (mb, rate) in classes.items()]
    fleet = {"devices": devices, "step_ms": 30, "codec_ns": 1000, "down_mbps": 2, "up_mbps": 1, "speed_spread": 0.3}
    experiment = BASE | {"rounds": 12, "data": {"clients": 6}, "clients_per_round": 6, "model": "mlp", "fleet": fleet}
    idle = fedplat.launch(experiment, overrides={"train.epochs": 0.01}, out=folder / "overhead")
    overhead_ms = 1e3 * statistics.median(task["download_s"] + task["upload_s"] for task in idle.tasks())
    print(f"the protocol's overhead is {overhead_ms:.0f} ms a task")
    recipes = {"fedrolex": {"preset": "fedrolex", "codec": "qsgd", "downlink": "rounded"}, "fedplat": "fedplat"}
    for name, recipe in recipes.items():
        settings, out = {"strategy": recipe}, folder / name
        real = fedplat.launch(experiment, overrides=settings, emulate=True, out=out)
        told = fedplat.simulate(experiment, overrides=settings | {"fleet.overhead_ms": overhead_ms}, out=f"{out}-told")
        wall_s, told_s = real.summary["wall_s"], told.summary["clock_s"]
        print(
            f"{name}: widths {sorted({task['width'] for task in real.tasks()})}, wall {wall_s:.1f} s, "
            f"predicted {told_s:.1f} s ({told_s / wall_s - 1:+.1%})"
        )


def watch(experiment: dict[str, object], out: Path) -> None:
    """Resident memory and the folder's size after each round, by quarters of the run."""
    server, lines = psutil.Process(), []

    def note(_: fedplat.Round) -> None:
        clients = [child.memory_info().rss for child in server.children()]
        disk = sum(path.stat().st_size for path in out.rglob("[!.]*") if path.is_file())
        lines.append((server.memory_info().rss, max(clients), disk))

    run = fedplat.launch(experiment, out=out, on_round=note)
    summary, quarter = run.summary, len(lines) // 4
    print(
        f"{summary['aggregated']} of {summary['selected']} updates in {summary['rounds']} rounds "
        f"of {round_s(run):.3g} s, with a model of {4 * run.setup['parameters'] / 1e6:.3g} MB"
    )
    for name, column in zip(("server", "largest client", "disk"), zip(*lines, strict=True), strict=True):
        peaks = (max(column[start : start + quarter]) / 1e6 for start in range(0, 4 * quarter, quarter))
        print(f"  {name}, most in each quarter: {', '.join(f'{peak:,.2f}' for peak in peaks)} MB")


def soak(folder: Path) -> None:
    watch(BASE | {"rounds": 100, "clients_per_round": 16, "data": {"clients": 16}}, folder / "soak")


def large(folder: Path) -> None:
    model = {"kind": "mlp", "hidden": [7050, 7050]}
    train = {"batch_size": 50, "epochs": 0.05}
    watch(BASE | {"rounds": 16, "data": {"clients": 2}, "model": model, "train": train}, folder / "large")


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (weights, round, emulated, narrow, soak, large)}
    if unknown := set(sys.argv[1:]) - set(measures):
        sys.exit(f"unknown measure {unknown.pop()!r}\n{__doc__}")
    for chosen in sys.argv[1:] or measures:
        print(f"== {chosen}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            measures[chosen](Path(scratch))
