"""What a training step costs in arithmetic and memory, counted by running one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from fedplat.core import seeding
from fedplat.core.dispatch_mode import Watcher
from fedplat.models.clone import copy_of
from fedplat.models.frozen import shared_bytes

#: A batch to score should stay in the cache, and must not fill the memory.
_SCORING_BYTES, _MOST_SCORING_BYTES = 16e6, 512e6


@dataclass(frozen=True)
class ModelCost:
    """`sample_flops` and `sample_bytes` are for one sample's forward and backward pass."""

    trainable: int
    stored_bytes: int
    sample_flops: float
    sample_bytes: float
    #: Frozen weights that a process holds once, however many copies of the module it has.
    shared_bytes: int = 0

    @property
    def scoring_batch(self) -> int:
        least = min(max(int(_MOST_SCORING_BYTES / self.sample_bytes), 4), 32)
        return min(max(int(_SCORING_BYTES / self.sample_bytes), least), 2000)

    def resident_bytes(self, moments: int) -> int:
        """Memory for the module, its gradient, the weights that a task began from, and the optimiser."""
        return self.shared_bytes + self.stored_bytes + 4 * self.trainable * (2 + moments)


class Trimming(nn.Module, ABC):
    """A module that drops its inputs' padding, so that its cost depends on their values."""

    @abstractmethod
    def costliest(self, inputs: Tensor) -> Tensor:
        """Inputs of the same shape, with no padding."""


class FlopCount(Watcher):
    """Sums PyTorch's own formulas, which cover matrix products and convolutions."""

    flops = 0

    def after(self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if formula := flop_registry.get(operation):
            self.flops += formula(*args, **kwargs, out_val=result)


@contextmanager
def unfused() -> Iterator[None]:
    """Recurrent layers and attention run as the matrix products that they are made of."""
    with seeding.TURN, nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        before = torch.backends.mkldnn.set_flags(False, None, None, None)
        try:
            yield
        finally:
            torch.backends.mkldnn.set_flags(before[0], None, None, None)


@contextmanager
def plain_attention() -> Iterator[None]:
    """Outside training, attention takes a fused path that ONNX does not have, and that fails on a batch of padding."""
    with seeding.TURN:
        was_enabled = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(was_enabled)


def _count(module: nn.Module, inputs: Tensor) -> tuple[int, int]:
    """The FLOPs of a step, and the bytes that it keeps for the backward pass."""
    kept: dict[int, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        if not tensor.is_sparse:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    # Fused recurrent and attention kernels have no formulas, so the count uses their plain forms.
    with unfused(), FlopCount() as count:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            scores = module(inputs.clone())
        scores.sum().backward()
    return count.flops, sum(kept.values())


def measure(module: nn.Module, inputs: Tensor) -> ModelCost:
    """Count on the CPU, at two batch sizes, so that what does not grow with the batch cancels."""
    module, inputs = copy_of(module), inputs.cpu()
    inputs = module.costliest(inputs) if isinstance(module, Trimming) else inputs
    (flops_2, bytes_2), (flops_4, bytes_4) = _count(module, inputs[:2]), _count(module, inputs[:4])
    return ModelCost(
        trainable=sum(p.numel() for p in module.parameters() if p.requires_grad),
        stored_bytes=sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers())),
        sample_flops=max(flops_4 - flops_2, 0) / 2,
        # Each kept activation has a gradient of its own size.
        sample_bytes=2 * max((bytes_4 - bytes_2) / 2, inputs[0].nbytes),
        shared_bytes=shared_bytes(module),
    )
