"""The rows of the speed workload and of common-models."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedplat.data.builtin import FashionMnist
from fedplat.data.readers import idx
from peers.workload import FILE

COMMON_FILE = FILE.with_name("common-models.toml")
_OTHERS, _COMMON = FILE.with_name("other_networks.py"), FILE.with_name("common_networks.py")
_MOMENTUM = {"train.momentum": 0.9, "train.weight_decay": 5e-4}
_ADAM = {"train.optimizer": "adam", "train.lr": 1e-3}
_COMMON_TRAINING_IMAGES, _COMMON_TEST_IMAGES = 6000, 1000


@dataclass(frozen=True)
class Row:
    file: Path
    settings: dict[str, object]
    #: Some networks guess for longer than a block, when any accuracies would agree. They start so many rounds in.
    head_start: int = 0


SPEED = {
    "linear": Row(FILE, {"model.kind": "linear"}),
    "mlp": Row(FILE, {"model.kind": "mlp"}),
    "lenet": Row(FILE, {"model.kind": "lenet"}, head_start=30),
}
UNTUNED = {
    "padded": Row(FILE, {"model.kind": f"{_OTHERS}:Padded"}, head_start=20),
    "residual": Row(FILE, {"model.kind": f"{_OTHERS}:Residual"}),
    "mobile": Row(COMMON_FILE, {"model.kind": f"{_OTHERS}:Mobile"} | _MOMENTUM),
    "vgg": Row(COMMON_FILE, {"model.kind": f"{_OTHERS}:Vgg"} | _MOMENTUM),
    "gru": Row(COMMON_FILE, {"model.kind": f"{_OTHERS}:Gru"} | _ADAM),
    "attentive": Row(COMMON_FILE, {"model.kind": f"{_OTHERS}:Attentive"} | _ADAM),
}
COMMON_MODELS = {
    "cnn": Row(COMMON_FILE, {"model.kind": f"{_COMMON}:cnn"}),
    "dropout-cnn": Row(COMMON_FILE, {"model.kind": f"{_COMMON}:dropout_cnn"}),
    "resnet8": Row(COMMON_FILE, {"model.kind": f"{_COMMON}:resnet8"} | _MOMENTUM),
    "lstm": Row(COMMON_FILE, {"model.kind": f"{_COMMON}:Lstm"}),
    "transformer": Row(COMMON_FILE, {"model.kind": f"{_COMMON}:Transformer"} | _ADAM),
    "mlp-momentum": Row(COMMON_FILE, {"model.kind": "mlp"} | _MOMENTUM),
    "mlp-adam": Row(COMMON_FILE, {"model.kind": "mlp"} | _ADAM),
}
ROWS = SPEED | UNTUNED | COMMON_MODELS
GROUPS = {"speed": list(SPEED), "common-models": list(COMMON_MODELS), "untuned": list(UNTUNED)}


def write_common_data(folder: Path) -> None:
    """The first images of Fashion-MNIST as IDX files: 60 for each client, and few enough to score quickly."""
    train, test, _ = FashionMnist().read()
    arrays = [array[:_COMMON_TRAINING_IMAGES] for array in train] + [array[:_COMMON_TEST_IMAGES] for array in test]
    for name, array in zip(idx.FILES, arrays, strict=True):
        header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
        (folder / name).write_bytes(header + array.astype(np.uint8).tobytes())
