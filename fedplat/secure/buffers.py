"""A model's buffers as one vector of changes, which can be summed whatever their types."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def value_count(buffers: Mapping[str, Tensor]) -> int:
    return sum(buffer.numel() * (1 + buffer.is_complex()) for buffer in buffers.values())


def changes(ends: Mapping[str, Tensor], start: Mapping[str, Tensor], clients: int) -> NDArray[np.float64]:
    """A row for each client. An entry that it left alone has changed by 0, even if it is infinite."""
    parts = [torch.zeros(clients, 0, dtype=torch.float64)]
    for name, first in start.items():
        end, first = _widened(ends[name]), _widened(first)
        is_same = (end == first) | (end.isnan() & first.isnan())
        parts.append((end - first).masked_fill(is_same, 0).reshape(clients, first.numel()).double())
    return torch.cat(parts, 1).numpy()


def changed(start: Mapping[str, Tensor], by: NDArray[np.float64]) -> dict[str, Tensor]:
    ends, rest = {}, torch.from_numpy(by)
    for name, first in start.items():
        wide = _widened(first)
        own, rest = rest[: wide.numel()].view(wide.shape), rest[wide.numel() :]
        end = wide + (own if wide.is_floating_point() else own.round().long())
        ends[name] = (torch.view_as_complex(end) if first.is_complex() else end).to(first)
    return ends


def _widened(values: Tensor) -> Tensor:
    values = torch.view_as_real(values) if values.is_complex() else values
    return values.detach().cpu().to(torch.float64 if values.is_floating_point() else torch.int64)
