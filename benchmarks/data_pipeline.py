"""What built-in augmentation costs a round of `lenet`, and the memory of a run on a lazy data set.

It takes about 3 minutes. The rounds are timed in CPU time, on one thread, in blocks that alternate.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

import fedplat

SHAPE, CLIENTS, CLASSES = (3, 128, 128), 200, 10


def augmentation(repeats: int) -> None:
    def round_s(augment: list[str]) -> list[float]:
        marks: list[float] = []
        overrides = {"model": "lenet", "rounds": 6, "data.augment": augment}
        with tempfile.TemporaryDirectory() as folder:
            file = Path(__file__).with_name("speed.toml")
            fedplat.simulate(
                file, overrides=overrides, out=folder, on_round=lambda _: marks.append(time.process_time())
            )
        return [after - before for before, after in itertools.pairwise(marks)]

    blocks = [[statistics.median(round_s(own)) for own in ([], ["crop", "flip"])] for _ in range(repeats)]
    plain_s, augmented_s = map(statistics.median, zip(*blocks, strict=True))
    ratios = sorted(augmented / plain for plain, augmented in blocks)
    print(
        f"lenet: {1e3 * plain_s:.0f} ms a round, and {1e3 * augmented_s:.0f} ms with crop and flip: "
        f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f} in single blocks)"
    )


class Generated(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    """Each item is made anew when it is read, as an image is that is decoded from a file."""

    def __init__(self, client: int, count: int) -> None:
        self.client, self.count = client, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        image = np.random.default_rng([self.client, row]).random(SHAPE, np.float32)
        image[:, :, : 12 * (row % CLASSES)] += 0.5
        return torch.from_numpy(image), row % CLASSES


def lazy(limit_mb: float) -> None:
    """Rounds go on until as many samples have been read as the data set has."""
    count = round(10 * limit_mb * 1e6 / (4 * np.prod(SHAPE)) / CLIENTS)
    model, used_mb = nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(3 * 16 * 16, CLASSES)), []
    settings = {"rounds": CLIENTS // 10, "train.lr": 0.01, "engine.threads": 1, "output.report": False}
    with tempfile.TemporaryDirectory() as folder:
        run = fedplat.simulate(
            settings | {"data.memory_mb": limit_mb},
            model=model,
            data=[Generated(client, count) for client in range(CLIENTS)],
            test_data=Generated(CLIENTS, 200),
            out=folder,
            on_round=lambda _: used_mb.append(psutil.Process().memory_info().rss / 1e6),
        )
    print(
        f"{count * CLIENTS * 4 * np.prod(SHAPE) / 1e9:.1f} GB of samples, under a limit of {limit_mb:,.0f} MB: "
        f"the process has {used_mb[0]:.0f} MB after round 1, {used_mb[-1]:.0f} MB after round {len(used_mb)}, "
        f"and at most {max(used_mb):.0f} MB. The accuracy is {run.summary['accuracy']:.1%}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["lazy", "augmentation"])
    parser.add_argument("--limit-mb", type=float, default=2000.0)
    parser.add_argument("--repeats", type=int, default=7)
    chosen = parser.parse_args()
    if chosen.only != "augmentation":
        lazy(chosen.limit_mb)
    if chosen.only != "lazy":
        augmentation(chosen.repeats)
