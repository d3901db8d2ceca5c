"""A checkpoint is one safetensors file: the model, every part's state, and how long the records were.

Whatever is not a tensor is JSON, stored as the tensor `index`. Nothing is pickled.
"""

from __future__ import annotations

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fedplat.core.errors import InputError, RunError
from fedplat.core.files import write_atomically
from fedplat.core.records import RUN_FORMAT, check_format

_INDEX = "index"


@dataclass(frozen=True)
class Checkpoint:
    round: int
    version: int
    threads: int
    engine: str
    fallback: str | None
    #: What must be the same for a run to go on from here, by dotted key.
    identity: dict[str, Any]
    tasks_bytes: int
    model: dict[str, Tensor]
    parts: dict[str, dict[str, Any]]

    def save(self, path: Path) -> None:
        tensors: dict[str, Tensor] = {}
        index = json.dumps({key: _pack(value, tensors) for key, value in vars(self).items()})
        tensors[_INDEX] = torch.frombuffer(bytearray(index.encode()), dtype=torch.uint8)
        metadata = {"format": str(RUN_FORMAT), "crc32": _checksum(tensors)}
        write_atomically(path, safetensors.torch.save(tensors, metadata))

    @classmethod
    def load(cls, path: Path, device: torch.device) -> Checkpoint:
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            found = int(metadata["format"])
        except (OSError, safetensors.SafetensorError, KeyError, ValueError) as error:
            raise _damaged(path, str(error)) from error
        check_format(found, path)
        if metadata.get("crc32") != _checksum(tensors):
            raise _damaged(path, "its checksum is wrong")
        index = json.loads(tensors[_INDEX].numpy().tobytes())
        return cls(**{key: _unpack(value, tensors, device) for key, value in index.items()})


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged or is no checkpoint ({cause}). Restore it, or delete it to start over.")


def _checksum(tensors: dict[str, Tensor]) -> str:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return str(crc)


def _pack(value: Any, tensors: dict[str, Tensor]) -> Any:
    """JSON for `value`, with its tensors moved into `tensors`. A JSON object's one key names a type."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    # Exact types, since a Counter or a named tuple would come back as something else.
    if type(value) is list:
        return [_pack(item, tensors) for item in value]
    if type(value) is tuple:
        return {"tuple": [_pack(item, tensors) for item in value]}
    if type(value) is dict:
        return {"dict": [[_pack(key, tensors), _pack(item, tensors)] for key, item in value.items()]}
    if isinstance(value, np.generic):
        return {"scalar": [value.dtype.name, value.item()]}
    if isinstance(value, Tensor | np.ndarray):
        name = str(len(tensors))
        kind, tensor = ("tensor", value) if isinstance(value, Tensor) else ("array", torch.from_numpy(value.copy()))
        tensors[name] = tensor.detach().cpu().contiguous().clone()
        return {kind: name}
    raise RunError(
        f"a part's state holds a {type(value).__name__}, which a checkpoint cannot store. Use tensors, arrays, "
        "numbers, strings, and plain lists, tuples and dicts."
    )


def _unpack(value: Any, tensors: dict[str, Tensor], device: torch.device) -> Any:
    if isinstance(value, list):
        return [_unpack(item, tensors, device) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content].to(device)
    if kind == "array":
        return tensors[content].numpy()
    if kind == "scalar":
        return np.dtype(content[0]).type(content[1])
    items = _unpack(content, tensors, device)
    return tuple(items) if kind == "tuple" else dict(items)
