"""What the batched engine may choose for a model and a machine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Tuning:
    kernels: Literal["native", "portable"] = "portable"
    #: Of the images that PyTorch's own convolutions get.
    layout: Literal["channels-last", "channels-first"] = "channels-last"
    #: A chunk's working set. Larger ones fall out of the cache; smaller ones spend their time in Python.
    chunk_mb: float = 48.0
    #: Threads, each with its own chunks.
    workers: int = 1
    #: The most that the chunks in hand take together.
    memory_mb: float = 1000.0
    precision: Literal["float32", "mixed"] = "float32"
