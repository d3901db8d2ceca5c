"""Builders and comparisons that several test files share."""

import copy
import gzip
import math
import shutil
import struct
import subprocess
import sys

import numpy as np
import torch
from torch import nn

import fedplat
from fedplat.clients.algorithms.base import Plain
from fedplat.clients.engines.base import LocalTraining
from fedplat.core.weights import Layout
from fedplat.core.work import Training
from fedplat.data.federated import example
from fedplat.data.from_python import gather
from fedplat.data.readers import idx
from fedplat.models.checks import smallest_batch
from fedplat.models.cost import measure


def clients_of(sizes, shape=(4,), classes=3, seed=0, tokens=None):
    rng = torch.Generator().manual_seed(seed)

    def inputs(size):
        if tokens:
            return torch.randint(tokens, (size, *shape), generator=rng)
        return torch.randn(size, *shape, generator=rng)

    return [(inputs(size), torch.randint(classes, (size,), generator=rng)) for size in sizes]


def local_training(module, clients, objective=None, device="cpu", **train):
    data, device = gather(clients, None, 0), torch.device(device)
    smallest = smallest_batch(module, example(data, 4))
    local = LocalTraining(
        module, Layout.of(module), data.to(device), Training(**train), objective or Plain(), 0, device, smallest
    )
    return local, measure(module, example(data, 4))


def by_client(chunks):
    """Each client's (delta, buffers, loss)."""
    results = {}
    for chunk in chunks:
        for row, (work, delta) in enumerate(zip(chunk.work, chunk.deltas(), strict=True)):
            results[work.client] = (delta, {name: b[row] for name, b in chunk.buffers.items()}, chunk.losses[row])
    return results


def trained_by_hand(module, inputs, labels, steps=1, mu=0.0, **sgd):
    """Full-batch training with nothing but PyTorch."""
    own, start = copy.deepcopy(module).train(), [p.detach().clone() for p in module.parameters()]
    optimizer = torch.optim.SGD([p for p in own.parameters() if p.requires_grad], **sgd)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(own(inputs), labels)
        if mu:
            loss = loss + mu / 2 * sum(((p - s) ** 2).sum() for p, s in zip(own.parameters(), start, strict=True))
        loss.backward()
        optimizer.step()
    return own.state_dict()


def assert_same_run(found, expected):
    """The same weights and records, bit for bit, but for wall time."""

    def timeless(record):
        return {key: value for key, value in record.items() if not key.endswith("wall_s")}

    for name in ("model.safetensors", "tasks.csv"):
        assert (found.path / name).read_bytes() == (expected.path / name).read_bytes(), name
    assert [timeless(line) for line in found.rounds] == [timeless(line) for line in expected.rounds]
    assert timeless(found.summary) == timeless(expected.summary)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def write_idx_folder(folder, train=40, test=10, side=16, gzipped=True):
    rng = np.random.default_rng(0)
    arrays = [
        rng.integers(high, size=shape, dtype=np.uint8)
        for n in (train, test)
        for high, shape in ((256, (n, side, side)), (10, (n,)))
    ]
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in zip(idx.FILES, arrays, strict=True):
        content = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()
        (folder / (f"{name}.gz" if gzipped else name)).write_bytes(gzip.compress(content) if gzipped else content)
    return arrays


FEDPLAT = [sys.executable, "-m", "fedplat"]


def command(*arguments, **options):
    return subprocess.run([*FEDPLAT, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def weight_gap(one, other):
    """The largest difference between two runs' models."""
    ones, others = one.state_dict(), other.state_dict()
    assert ones.keys() == others.keys()
    return max(float((ones[name].double() - others[name].double()).abs().max()) for name in ones)


def normed_mlp(input_shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), 16), nn.LayerNorm(16), nn.Linear(16, classes))


def fitting(kind):
    """Settings without which a recipe or part of this name has nothing to do on a linear model."""
    if kind in ("fedbn", "fedper", "fedrep"):
        return {"model": {"kind": "tests.helpers:normed_mlp"}}
    if kind in ("heterofl", "fedrolex", "narrow"):
        return {"model": {"kind": "mlp", "hidden": [32]}}
    if kind != "pufferfish":
        return {}
    return {
        "model": {"kind": "mlp", "hidden": [32]},
        "strategy.transform.warmup": 1,
        "strategy.transform.rank_ratio": 0.4,
    }


def whole_and_resumed(simulate, settings, stop):
    """A run, the model after round `stop`, and a second run that goes on from the folder as it was then."""
    models = []

    def copy_folder(info):
        if info.round == stop:
            models.append(info.state_dict())
            shutil.copytree("whole", "resumed")

    whole = simulate(settings | {"output.checkpoint_every": stop}, out="whole", on_round=copy_folder)
    return whole, models[0], fedplat.simulate(out="resumed", resume=True)
