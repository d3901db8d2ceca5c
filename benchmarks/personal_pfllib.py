"""PFLlib's table for Fashion-MNIST: 20 clients, Dirichlet 0.1, its CNN, and each client's held-out quarter.

The split, the network, the batch and the epochs are those of https://github.com/TsingZ0/PFLlib. Its rate is 0.005. To
need fewer rounds, the rate here begins at --lr, and falls to that over the first --falling. Give the same --out again
to go on to more rounds.

Ditto's global model is FedAvg's. So `fedavg` and `finetune` begin from it, and have one round more than the others.
"""

from __future__ import annotations

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn

import fedplat
from fedplat.reports.personal import against_alone

CLIENTS, ALPHA, LEAST_SAMPLES, LR = 20, 0.1, 40, 0.005
PUBLISHED = {"fedper": 97.44, "fedrep": 97.56, "ditto": 97.47, "local": None, "fedavg": 85.85, "finetune": None}
SETTINGS = {
    "clients_per_round": CLIENTS,
    "train": {"batch_size": 10, "epochs": 1, "lr": LR},
    "evaluate": {"holdout": 0.25, "every": 2},
    "engine": {"threads": 1, "device": "cpu"},
    "output": {"report": False},
}


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 10)),
    )


def read(folder: Path, kind: str, header: int) -> np.ndarray:
    """The training set and the test set together."""
    files = (folder / f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k"))
    return np.concatenate(
        [np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header) for file in files]
    )


def owners_of(labels: np.ndarray, seed: int) -> np.ndarray:
    """Class by class in Dirichlet shares. A client that already has an even share of all samples gets no more."""
    rng = np.random.RandomState(seed)
    while True:
        owners, sizes = np.empty(len(labels), int), np.zeros(CLIENTS, int)
        for label in range(10):
            rows = rng.permutation(np.flatnonzero(labels == label))
            shares = rng.dirichlet([ALPHA] * CLIENTS) * (sizes < len(labels) / CLIENTS)
            ends = (np.cumsum(shares / shares.sum()) * len(rows)).astype(int)
            owners[rows] = np.searchsorted(ends[:-1], np.arange(len(rows)), side="right")
            sizes += np.bincount(owners[rows], minlength=CLIENTS)
        if sizes.min() >= LEAST_SAMPLES:
            return owners


def clients_in(folder: Path, seed: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    labels = read(folder, "labels-idx1", 8).astype(np.int64)
    images = torch.from_numpy(read(folder, "images-idx3", 16)).view(-1, 1, 28, 28) / 127.5 - 1
    owners = owners_of(labels, seed)
    return [(images[owners == client], torch.from_numpy(labels[owners == client])) for client in range(CLIENTS)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of Fashion-MNIST's four .gz files")
    parser.add_argument("--only", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--falling", type=int, default=15, metavar="ROUNDS")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("runs/pfllib"))
    arguments = parser.parse_args()
    clients, runs = clients_in(arguments.data, arguments.seed), {}
    falling = {"lr": arguments.lr, "cosine_rounds": arguments.falling, "cosine_floor": LR / arguments.lr}
    for name in arguments.only:
        settings = SETTINGS | {"seed": arguments.seed} | {"baseline" if name == "local" else "strategy": name}
        if name in ("fedavg", "finetune"):
            out = arguments.out / f"{name}-{arguments.rounds}"
            settings |= {"rounds": 1, "train.start_from": str(arguments.out / "ditto")}
        else:
            out = arguments.out / name
            settings |= {"rounds": arguments.rounds, "train": SETTINGS["train"] | falling}
        runs[name] = fedplat.simulate(settings, model=network, data=clients, out=out, resume=True)
    for name, run in runs.items():
        accuracy, worst = (100 * run.summary[key] for key in ("accuracy", "worst_tenth"))
        published = f" (published {PUBLISHED[name]}%)" if PUBLISHED[name] else ""
        alone = against_alone(run, runs.values())
        gains = f"; better than alone: {alone}" if alone else ""
        print(f"{name}: {accuracy:.2f}%{published}; worst tenth {worst:.1f}%{gains}")
