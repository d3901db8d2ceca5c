"""Tensors and plain values in one safetensors file, with a checksum.

Whatever is not a tensor is JSON, stored as the tensor `index`. Nothing is pickled.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fedplat.core.errors import InputError, RunError
from fedplat.core.files import write_atomically
from fedplat.core.run_format import check_format

Migration = Callable[[dict[str, Any]], dict[str, Any]]
_INDEX = "index"


def save_values(
    path: Path, values: Mapping[str, Any], format: int, *, durable: bool = True, secret: bool = False
) -> None:
    tensors: dict[str, Tensor] = {}
    index = json.dumps({key: _pack(value, tensors) for key, value in values.items()})
    tensors[_INDEX] = torch.frombuffer(bytearray(index.encode()), dtype=torch.uint8)
    content = safetensors.torch.save(tensors, {"format": str(format), "crc32": _checksum(tensors)})
    write_atomically(path, content, durable=durable, secret=secret)


def load_values(
    path: Path,
    format: int,
    noun: str,
    device: torch.device,
    migrations: Sequence[Migration] = (),
    remedy: str = "delete it",
) -> dict[str, Any]:
    """What `save_values` wrote. The first of `migrations` leads from format 1 to 2, the next from 2 to 3, and so on.

    An error calls the file a `noun`, and gives `remedy` as the way to start over.
    """

    def damaged(cause: object) -> InputError:
        return InputError(f"{path} is damaged or is no {noun} ({cause}). Restore it, or {remedy} to start over.")

    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        found = int(metadata["format"])
    except (OSError, safetensors.SafetensorError, KeyError, ValueError) as error:
        raise damaged(error) from error
    if not 1 <= found <= len(migrations):
        check_format(found, path, format)
    if metadata.get("crc32") != _checksum(tensors):
        raise damaged("its checksum is wrong")
    index = json.loads(tensors[_INDEX].numpy().tobytes())
    values = {key: _unpack(value, tensors, device) for key, value in index.items()}
    for migrate in migrations[found - 1 :]:
        values = migrate(values)
    return values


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
    name = str(len(tensors))
    if isinstance(value, Tensor):
        tensors[name] = value.detach().cpu().contiguous().clone()
        return {"tensor": name}
    if isinstance(value, np.ndarray):
        tensors[name] = torch.from_numpy(value.copy())
        return {"array": name}
    if type(value) is bytes:
        tensors[name] = torch.from_numpy(np.frombuffer(value, np.uint8).copy())
        return {"bytes": name}
    raise RunError(
        f"a part's state holds a {type(value).__name__}, which a checkpoint cannot store. Use tensors, arrays, "
        "numbers, strings, bytes, and plain lists, tuples and dicts."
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
    if kind == "bytes":
        return tensors[content].numpy().tobytes()
    if kind == "scalar":
        return np.dtype(content[0]).type(content[1])
    items = _unpack(content, tensors, device)
    return tuple(items) if kind == "tuple" else dict(items)
