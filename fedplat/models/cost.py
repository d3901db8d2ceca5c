"""What a training step costs in arithmetic and memory, counted by running one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from fedplat.core import seeding, trees
from fedplat.core.dispatch_mode import Watcher
from fedplat.core.trees import Tree
from fedplat.data.federated import Samples, largest
from fedplat.models.calling import Call, total_of
from fedplat.models.checks import trial_batch
from fedplat.models.clone import copy_of
from fedplat.models.frozen import shared_bytes

#: A batch to score should stay in the cache, and must not fill the memory.
_SCORING_BYTES, _MOST_SCORING_BYTES = 16e6, 512e6


@dataclass(frozen=True)
class LengthCost:
    """A sample's FLOPs as a share of the largest one's. They are a quadratic of its size, as those of attention are."""

    curve: np.polynomial.Polynomial
    #: Whether each sample of a batch costs as much as its largest, since it is padded to that.
    pays_for_padding: bool

    @classmethod
    def fitted(cls, lengths: NDArray[np.int64], relative: Callable[[int, int], float]) -> LengthCost | None:
        """`relative` counts a batch of two examples, given their rows. None if all cost the same."""
        sizes, rows = np.unique(lengths, return_index=True)
        shares = [relative(row, row) for row in rows.tolist()]
        if set(shares) == {1}:
            return None
        mixed = relative(int(rows[0]), int(rows[-1]))
        curve = np.polynomial.Polynomial.fit(sizes, shares, min(len(sizes) - 1, 2))
        return cls(curve, mixed > (shares[0] + 3 * shares[-1]) / 4)

    def mean(self, lengths: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.float64]:
        """For each client, over its samples. `lengths` is (steps, clients, batch), of which `counts` are real."""
        lengths = lengths.max(2, keepdims=True) if self.pays_for_padding else lengths
        is_real = np.arange(counts.max()) < counts[:, :, None]
        shares = self.curve(lengths[:, :, : counts.max()]).clip(min=0)
        return np.asarray((shares * is_real).sum((0, 2)) / counts.sum(0))


@dataclass(frozen=True)
class ModelCost:
    """`sample_flops` and `sample_bytes` are for one sample's forward and backward pass."""

    trainable: int
    stored_bytes: int
    sample_flops: float
    sample_bytes: float
    #: Frozen weights that a process holds once, however many copies of the module it has.
    shared_bytes: int = 0
    #: Where samples differ in size, the figures above are the largest one's, and this has the others' FLOPs.
    by_length: LengthCost | None = None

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
        if operation is torch.ops.aten.convolution_backward:
            # PyTorch's formula takes a grouped convolution for a dense one. Each gradient costs a forward pass.
            errors, inputs, weight, *_, is_transposed, _, _, wanted = args
            self.flops += 2 * (inputs if is_transposed else errors).numel() * weight.shape[1:].numel() * sum(wanted[:2])
        elif formula := flop_registry.get(operation):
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


def _count(module: nn.Module, call: Call, batch: tuple[Tree, Tree]) -> tuple[int, int]:
    """The FLOPs of a step, and the bytes that it keeps for the backward pass."""
    kept: dict[int, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        if not tensor.is_sparse:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    # Fused recurrent and attention kernels have no formulas, so the count uses their plain forms.
    with unfused(), FlopCount() as count:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            outputs = call(module, *batch)
        total_of(outputs).backward()
    module.zero_grad()
    return count.flops, sum(kept.values())


def measure(module: nn.Module, examples: Samples, call: Call = Call()) -> ModelCost:
    """Count on the CPU, at two batch sizes, so that what does not grow with the batch cancels.

    Where the `examples` differ in size, it is the cost of the largest.
    """
    module, lengths = copy_of(module), examples.lengths
    two, four = (trial_batch(largest(examples), range(count)) for count in (2, 4))
    if isinstance(module, Trimming):
        two, four = ((module.costliest(inputs), labels) for inputs, labels in (two, four))
    (flops_2, bytes_2), (flops_4, bytes_4) = _count(module, call, two), _count(module, call, four)
    sample_flops, by_length = max(flops_4 - flops_2, 0) / 2, None
    if lengths is not None and sample_flops and lengths.min() < lengths.max():

        def relative(*rows: int) -> float:
            return 1 + (_count(module, call, trial_batch(examples, rows))[0] - flops_2) / (2 * sample_flops)

        by_length = LengthCost.fitted(lengths, relative)
    return ModelCost(
        trainable=sum(p.numel() for p in module.parameters() if p.requires_grad),
        stored_bytes=sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers())),
        sample_flops=sample_flops,
        # Each kept activation has a gradient of its own size.
        sample_bytes=2 * max((bytes_4 - bytes_2) / 2, sum(own.nbytes for own in trees.tensors(two[0])) / 2, 1),
        by_length=by_length,
        shared_bytes=shared_bytes(module),
    )
