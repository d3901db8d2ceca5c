"""LoRA on MiniLM with a client for each category of product, against the same adapter trained on the pooled reviews.

The data is a table with the columns category, text and sentiment, from the Multi-Domain Sentiment Dataset (Blitzer,
Dredze and Pereira, 2007). Each run is scored on the fifth of the reviews that the clients hold out. A seed takes about
24 minutes on one core, and --tune about 25. Give it the same --out again to go on after a break.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from peaks import peak_mb_of

import fedplat
from fedplat.data.hub import ModelFiles

Settings = dict[str, float | str]
EXPERIMENT = Path(__file__).with_suffix(".toml")
#: Clients take one plain step in a round, and the server's Adam does what the pooled run's does. 49 rounds are a pass.
SERVER_ADAM: Settings = {
    "train.optimizer": "sgd",
    "train.lr": 1.0,
    "train.batch_size": 4,
    "train.epochs": 0.001,
    "rounds": 49,
    "strategy.optimizer.lr": 0.01,
    "strategy.optimizer.kind": "adam",
    "strategy.optimizer.tau": 1e-6,
}
#: What --tune tries.
TRIED: dict[str, dict[str, Settings]] = {
    "federated": {
        "0.003": {"train.lr": 0.003},
        "0.01": {"train.lr": 0.01},
        "quarters": {"train.lr": 0.003, "train.batch_size": 4, "train.epochs": 0.25, "strategy.optimizer.lr": 4.0},
        "eighths": {"train.lr": 0.01, "train.batch_size": 4, "train.epochs": 0.125, "strategy.optimizer.momentum": 0.8},
        "server-adam": SERVER_ADAM,
    },
    "pooled": {
        "0.001": {"train.lr": 0.001},
        "0.003": {"train.lr": 0.003},
        "batch-16": {"train.lr": 0.002, "train.batch_size": 16},
        "0.006": {"train.lr": 0.006},
    },
}
#: Those that gave the lowest loss there.
CHOSEN = {"federated": "server-adam", "pooled": "0.003"}


def simulate(data: Path, name: str, settings: Settings, passes: int, out: Path) -> tuple[fedplat.Run, float]:
    """A run of so many `passes` over the data, and its peak memory."""
    rounds = round(float(settings.get("rounds", 1 / float(settings.get("train.epochs", 1)))))
    whole = {"evaluate.every": rounds, "data.path": data.resolve()}
    whole |= {"baseline": "pooled" if name == "pooled" else "none"} | settings | {"rounds": passes * rounds}
    options = [word for key, value in whole.items() for word in ("--set", f"{key}={value}")]
    command = [sys.executable, "-m", "fedplat", "simulate", str(EXPERIMENT), "--out", str(out), "--resume", *options]
    peak_mb = peak_mb_of(command)
    return fedplat.load_run(out), peak_mb


def tune(data: Path, out: Path) -> None:
    """With a seed that is not reported, on the beginning of each text."""
    for name, tried in TRIED.items():
        for label, settings in tried.items():
            short = settings | {"seed": 0, "data.length": 24, "evaluate.every": 100}
            summary = simulate(data, name, short, 2, out / f"tune-{name}-{label}")[0].summary
            print(f"{name}, {label}: loss {summary['loss']:.3f}, accuracy {summary['accuracy']:.1%}", flush=True)


def compare(data: Path, seed: int, each_passes: list[int], out: Path) -> None:
    for (name, label), passes in zip(CHOSEN.items(), each_passes, strict=True):
        run, peak_mb = simulate(
            data, name, TRIED[name][label] | {"seed": seed}, passes, out / f"{name}-{seed}-{passes}"
        )
        scores = ", ".join(f"{line['accuracy']:.1%}" for line in run.rounds if line["accuracy"] is not None)
        print(f"seed {seed}, {name}: {scores} by pass; loss {run.summary['loss']:.3f}; {peak_mb:,.0f} MB", flush=True)
        if upload := max(task["up_bytes"] for task in run.tasks()):
            whole = (ModelFiles(run.experiment["model"]["kind"]).folder() / "model.safetensors").stat().st_size
            print(f"an upload has {upload:,} bytes, and the model {whole:,}: {whole / upload:.0f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the table of reviews")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--passes", nargs=2, type=int, default=[4, 2], help="over the data: federated, and pooled")
    parser.add_argument("--tune", action="store_true", help="try the settings instead")
    parser.add_argument("--out", type=Path, default=Path("runs/lora-reviews"))
    arguments = parser.parse_args()
    if arguments.tune:
        tune(arguments.data, arguments.out)
    for seed in () if arguments.tune else arguments.seeds:
        compare(arguments.data, seed, arguments.passes, arguments.out)
