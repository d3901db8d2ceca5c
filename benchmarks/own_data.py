"""Users' own data: hospitals' tables, a play, attacks, large tables, and a calibrated fleet.

The first two need public data that fedplat does not ship:
  --heart DIR   the four processed files of the UCI Heart Disease data (Janosi, Steinbrunn, Pfisterer and Detrano, 1988)
  --play FILE   input.txt of the data set tinyshakespeare, from karpathy/char-rnn
"""

from __future__ import annotations

import argparse
import logging
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
import tomli_w
import torch
from peaks import peak_mb_of

import fedplat
from fedplat.config.load import Layer, resolve
from fedplat.data.views import training_rows, viewed

HERE = Path(__file__).parent
FEDPLAT = [sys.executable, "-m", "fedplat"]
QUIET = {"output.report": False, "engine.threads": 1}
COLUMNS = [
    "age",
    "sex",
    "cp",
    "trestbps",
    "chol",
    "fbs",
    "restecg",
    "thalach",
    "exang",
    "oldpeak",
    "slope",
    "ca",
    "thal",
    "num",
]
CATEGORICAL = ["cp", "restecg", "slope", "thal"]


def pooled_reference(files: list[Path], seed: int) -> float:
    """scikit-learn with its own preprocessing, on the same split."""
    from sklearn import compose, impute, linear_model, pipeline, preprocessing

    frames = [pd.read_csv(file, names=COLUMNS, na_values="?") for file in files]
    rows = [frame.index.isin(training_rows(len(frame), 0.2, seed, client)) for client, frame in enumerate(frames)]
    table, is_training = pd.concat(frames), np.concatenate(rows)
    numbers = pipeline.make_pipeline(impute.SimpleImputer(add_indicator=True), preprocessing.StandardScaler())
    columns = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), CATEGORICAL), remainder=numbers
    )
    model, inputs, labels = (
        pipeline.make_pipeline(columns, linear_model.LogisticRegression(max_iter=1000)),
        table[COLUMNS[:-1]],
        table.num > 0,
    )
    return model.fit(inputs[is_training], labels[is_training]).score(inputs[~is_training], labels[~is_training])


def as_processes(settings: dict, files: list[Path], folder: Path) -> fedplat.Run:
    """A server that has no data, and a process for each file."""
    folder.mkdir()
    data = {key: value for key, value in settings["data"].items() if key != "path"} | {"clients": len(files)}
    (file := folder / "experiment.toml").write_text(tomli_w.dumps(settings | {"data": data}))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [*FEDPLAT, "client", str(file), "--server", address]
    clients = [
        subprocess.Popen(
            [*command, f"--number={n}", f"--data={own}", f"--state={folder / str(n)}"],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        for n, own in enumerate(files)
    ]
    try:
        return fedplat.serve(file, listen=address, out=folder / "run")
    finally:
        for client in clients:
            client.kill()


def heart(folder: Path, arguments: argparse.Namespace) -> None:
    classes, files = {"healthy": [0], "disease": [1, 2, 3, 4]}, sorted(arguments.heart.resolve().iterdir())
    data = {"kind": "table", "path": str(arguments.heart), "columns": COLUMNS, "label": "num", "classes": classes}
    rows = []
    for seed in range(5):
        settings = QUIET | {"seed": seed, "rounds": 30, "model": "linear", "data": data | {"categorical": CATEGORICAL}}
        # The best of five settings on seeds 100 to 105.
        settings |= {"strategy": "fednova", "train": {"batch_size": 64, "lr": 0.2}}
        runs = [
            fedplat.simulate(settings | {"baseline": b}, out=folder / f"{b}-{seed}")
            for b in ("none", "pooled", "local")
        ]
        runs.insert(1, as_processes(settings, files, folder / f"sites-{seed}"))
        rows.append([*(run.summary["accuracy"] for run in runs), pooled_reference(files, seed)])
    names = ("simulated", "4 processes", "baseline pooled", "baseline local", "scikit-learn")
    print("heart:", ", ".join(f"{name} {mean:.2%}" for name, mean in zip(names, np.mean(rows, 0), strict=True)))


def play(folder: Path, arguments: argparse.Namespace) -> None:
    settings = QUIET | {"rounds": 60, "clients_per_round": 20, "model": "lstm", "evaluate.every": 0}
    settings |= {
        "data": {"kind": "text", "path": str(arguments.play), "speakers": True},
        "strategy.optimizer.momentum": 0.7,
    }
    settings |= {"train": {"optimizer": "adam", "lr": 0.01, "batch_size": 8}}
    run, experiment = fedplat.simulate(settings, out=folder / "play"), resolve([Layer.of(settings)])
    view = viewed(experiment.data.load(0), 0.2, experiment.labels, 0)
    clients = list(range(len(view.sizes)))
    (seen, next_seen), (held, next_held) = (
        pool.take(torch.from_numpy(np.concatenate(shards)))
        for pool, shards in (view.shards(clients), view.held_out(clients))
    )
    counts = torch.bincount((256 * seen + next_seen)[next_seen >= 0], minlength=256**2).view(256, 256)

    def bigram_loss(smoothing: float) -> float:
        losses = -((counts + smoothing) / (counts + smoothing).sum(1, keepdim=True)).log()[held, next_held.clamp(min=0)]
        return float(((losses * (next_held >= 0)).sum(1) / (next_held >= 0).sum(1)).mean())

    bigram = min(map(bigram_loss, (0.001, 0.01, 0.1, 1)))
    print(f"play: {len(clients)} speakers, LSTM {run.summary['loss']:.3f}, bigram {bigram:.3f}")


def attacks(folder: Path, arguments: argparse.Namespace) -> None:
    frame = fedplat.bench("attacks", out=folder / "attacks", jobs=arguments.jobs).frame("table")
    print(frame[["attackers", "variant", "accuracy", "accuracy_ci", "diverged"]].to_string(index=False))


def tables(folder: Path, arguments: argparse.Namespace) -> None:
    rng, path, done = np.random.default_rng(0), folder / "table.csv", 0
    block = pd.DataFrame({f"x{n}": rng.normal(size=10**5).round(3) for n in range(6)})
    block = block.assign(colour=rng.choice(list("rgb"), 10**5), site=rng.integers(100, size=10**5), label=block.x0 > 0)
    path.write_text(",".join(block) + "\n")
    text = block.to_csv(index=False, header=False)
    for rows in (10**5, 10**6, 10**7):
        with path.open("a") as file:
            file.writelines([text] * ((rows - done) // 10**5))
        began, done = time.perf_counter(), rows
        peak_mb = peak_mb_of([*FEDPLAT, "inspect", str(path), "--set=data.client_column=site"])
        size_mb = path.stat().st_size / 1e6
        print(f"{rows:,} rows, {size_mb:.0f} MB: {time.perf_counter() - began:.1f} s, {peak_mb:,.0f} MB", flush=True)


def calibration(folder: Path, arguments: argparse.Namespace) -> None:
    errors = []
    for seed in (0, 1):
        settings = {
            "seed": seed,
            "rounds": 10,
            "data.clients": 6,
            "clients_per_round": 6,
            "fleet": "lognormal",
            "output.report": False,
        }
        first = fedplat.launch(settings, out=folder / f"fedavg-{seed}", emulate=True)
        fleet = fedplat.calibrate(first, folder / f"fleet-{seed}.toml")
        settings |= {"strategy": "amble"}
        predicted = fedplat.simulate(settings | {"fleet": str(fleet)}, out=folder / f"dry-{seed}", dry_run=True)
        real = fedplat.launch(settings, out=folder / f"amble-{seed}", emulate=True)
        times_s = [run.summary["clock_s"] for run in (first, predicted, real)]
        errors.append(times_s[1] / times_s[2] - 1)
        print(
            "calibration: fedavg {:.1f} s; amble predicted {:.1f} s, deployed {:.1f} s".format(*times_s),
            f"({errors[-1]:+.1%})",
            flush=True,
        )
    print(f"mean error {fmean(map(abs, errors)):.1%}")


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (heart, play, attacks, tables, calibration)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--heart", type=Path)
    parser.add_argument("--play", type=Path)
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    given = parser.parse_args()
    logging.getLogger("fedplat").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.only:
            if getattr(given, name, True) is None:
                print(f"{name}: left out, since there is no --{name}")
            else:
                measures[name](Path(scratch), given)
