"""Tensors and plain values in one safetensors file, with a checksum.

Whatever is not a tensor is JSON, stored as the tensor `index`. Nothing is pickled.
"""

from __future__ import annotations

import functools
import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedplat.core.errors import InputError, RunError
from fedplat.core.files import write_atomically
from fedplat.core.run_format import check_format

Migration = Callable[[dict[str, Any]], dict[str, Any]]
_INDEX = "index"
#: What safetensors calls each type of torch's or NumPy's.
_DTYPES = {
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("float", "int", "uint") for bits in (8, 16, 32, 64)},
    **{"bool": "BOOL", "bfloat16": "BF16", "complex64": "C64", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"},
}


class _Entry(NamedTuple):
    """A tensor or an array as a file has it. Where it can, it shares their memory."""

    dtype: str
    shape: list[int]
    item_bytes: int
    data: memoryview

    @classmethod
    def of(cls, value: Tensor | NDArray[Any]) -> _Entry:
        name = str(value.dtype).removeprefix("torch.") if isinstance(value, Tensor) else _array_type(value.dtype)
        if name not in _DTYPES:
            raise RunError(f"a part's state holds values of the type {name}, which a checkpoint cannot store.")
        if isinstance(value, Tensor):
            flat = value.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
            # A lone value counts as contiguous whatever its stride, and could then not be viewed as bytes.
            flat = flat if flat.stride() == (1,) else flat.new_empty(len(flat)).copy_(flat)
            raw = flat.view(torch.uint8).numpy()
        else:
            raw = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return cls(_DTYPES[name], list(value.shape), value.itemsize, raw.data)


@functools.cache
def _array_type(dtype: np.dtype[Any]) -> str:
    return str(dtype)


def save_values(
    path: Path, values: Mapping[str, Any], format: int, *, durable: bool = True, secret: bool = False
) -> None:
    entries: dict[str, _Entry] = {}
    index = json.dumps({key: _pack(value, entries) for key, value in values.items()})
    entries[_INDEX] = _Entry.of(np.frombuffer(index.encode(), np.uint8))
    metadata = {"format": str(format), "crc32": _checksum(entries)}
    write_atomically(path, _as_file(entries, metadata), durable=durable, secret=secret)


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """A plain safetensors file, as other programs read it."""
    write_atomically(path, _as_file({name: _Entry.of(tensors[name]) for name in sorted(tensors)}, {"format": "pt"}))


def _as_file(entries: Mapping[str, _Entry], metadata: Mapping[str, str]) -> list[memoryview]:
    """In safetensors' format, with no copy of the values. Through the library, saving them takes several."""
    header: dict[str, object] = {"__metadata__": metadata}
    parts, end = list[memoryview](), 0
    # With the widest types first, every tensor is aligned.
    for name, entry in sorted(entries.items(), key=lambda pair: -pair[1].item_bytes):
        header[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [end, end := end + len(entry.data)]}
        parts.append(entry.data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [memoryview(len(text).to_bytes(8, "little") + text), *parts]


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
    if metadata.get("crc32") != _checksum({name: _Entry.of(tensor) for name, tensor in tensors.items()}):
        raise damaged("its checksum is wrong")
    index = json.loads(tensors[_INDEX].numpy().tobytes())
    values = {key: _unpack(value, tensors, device) for key, value in index.items()}
    for migrate in migrations[found - 1 :]:
        values = migrate(values)
    return values


def peek_values(path: Path) -> dict[str, Any]:
    """The plain numbers and texts at the top of what `save_values` wrote. None are found in a file that is damaged."""
    with (
        suppress(OSError, safetensors.SafetensorError, ValueError, AttributeError),
        safetensors.safe_open(path, "np") as file,
    ):
        index = json.loads(file.get_tensor(_INDEX).tobytes())
        return {key: value for key, value in index.items() if isinstance(value, int | float | str)}
    return {}


def _checksum(entries: Mapping[str, _Entry]) -> str:
    crc = 0
    for name in sorted(entries):
        crc = zlib.crc32(entries[name].data, crc)
    return str(crc)


def _pack(value: Any, tensors: dict[str, _Entry]) -> Any:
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
    if isinstance(value, Tensor | np.ndarray):
        tensors[name] = _Entry.of(value)
        return {"tensor" if isinstance(value, Tensor) else "array": name}
    if type(value) is bytes:
        tensors[name] = _Entry.of(np.frombuffer(value, np.uint8))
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
