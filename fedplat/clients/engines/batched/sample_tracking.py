"""Follows a batch's samples through PyTorch's low-level operations, to prove that none of them mixes samples.

The batch's size is a prime that divides no other size, so a tensor's batch dimension is the one that it divides. For
each block of memory, the stride from one sample to the next is known. A view therefore needs no rule: its strides show
whether it still has the samples apart. Any other operation must be listed here, or nothing is proven.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fedplat.clients.engines.batched.client_tensor import names
from fedplat.core.dispatch_mode import Watcher

#: Beside PyTorch's pointwise ones. Each treats every place alike, so it mixes samples only if its result loses the
#: batch dimension, changes its length, or has it twice.
_UNIFORM = names(
    """clone copy _to_copy fill zero where masked_fill native_dropout bernoulli normal uniform exponential lerp
    gelu silu mish elu celu leaky_relu hardtanh hardswish hardsigmoid hardshrink softshrink softplus threshold
    _prelu_kernel rrelu_with_noise log_sigmoid_forward floor_divide rsub logical_not
    sum mean prod amax amin max min argmax argmin any all var std var_mean std_mean logsumexp linalg_vector_norm norm
    mm addmm bmm baddbmm mv addmv cat stack repeat native_layer_norm _fused_rms_norm
    mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits"""
)
#: Each works along its argument `dim` or `dims`, and on every line alike.
_ALONG = names(
    """_softmax _log_softmax _safe_softmax cumsum cumprod logcumsumexp sort topk flip roll glu gather scatter
    scatter_add index_select"""
)
#: Each takes its first dimension as a batch.
_LEADING = names(
    """convolution native_group_norm max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d
    _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d im2col pixel_shuffle
    pixel_unshuffle upsample_nearest1d upsample_nearest2d upsample_linear1d upsample_bilinear2d upsample_bicubic2d
    reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d nll_loss_forward nll_loss2d_forward"""
)
#: Each makes a tensor that is alike for all samples, or random, and reads no tensor's values.
_FACTORIES = names(
    """zeros ones empty full rand randn empty_strided new_zeros new_ones new_empty new_full zeros_like ones_like
    empty_like full_like rand_like randn_like"""
)


class Unproven(Exception):
    """An operation may mix the samples of a batch."""


class Axis(NamedTuple):
    """Where a tensor has its samples. Along `dim`, each has `run` places in a row; None if all samples are alike."""

    dim: int
    size: int
    run: int | None


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors(value: object) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor) and leaf.numel()]


class SampleTracker(Watcher):
    def __init__(self, samples: int, *batches: Tensor) -> None:
        super().__init__()
        self._samples = samples
        #: For each block of memory, a tensor that keeps it alive, and the stride between samples; 0 if they are mixed.
        self._strides = {_memory(batch): (batch, batch.stride(0)) for batch in batches}
        #: Whether the operations now running are `functional.batch_norm`'s, which the engine does with a mask.
        self.is_in_batch_norm = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        given, made = _tensors((args, kwargs)), _tensors(result)
        name = func.overloadpacket.__name__.removesuffix("_")
        is_written = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
        is_view = made and not is_written and {*map(_memory, made)} <= {*map(_memory, given)}
        if name in _FACTORIES or (is_view and name != "lift_fresh"):
            return result
        axes = [axis for tensor in given if (axis := self.axis(tensor))]
        if axes or any(map(self._batch_dims, made)):
            named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False))
            if not self._keeps_apart(func, name, named | (kwargs or {})):
                raise Unproven(name)
            self._follow(name, axes, made)
        return result

    def _batch_dims(self, tensor: Tensor) -> list[int]:
        return [dim for dim, size in enumerate(tensor.shape) if size % self._samples == 0]

    def axis(self, tensor: Tensor) -> Axis | None:
        """None for a tensor that owes nothing to the batch."""
        dims, known = self._batch_dims(tensor), self._strides.get(_memory(tensor))
        if len(dims) != 1:
            if dims or known:
                raise Unproven("indexing or reshaping across the batch")
            return None
        dim, size, step = dims[0], tensor.shape[dims[0]], tensor.stride(dims[0])
        if known is None:
            return Axis(dim, size, None)
        stride, period = known[1], known[1] * self._samples
        if not (stride and step) or stride % step or size * step % period:
            raise Unproven("indexing or reshaping across the batch")
        # No step along another dimension may lead into the next sample's memory.
        others = (pair for place, pair in enumerate(zip(tensor.shape, tensor.stride(), strict=True)) if place != dim)
        reach = sum((length - 1) * (gap % period) for length, gap in others) + stride - step
        if tensor.storage_offset() % period + reach >= stride:
            raise Unproven("indexing or reshaping across the batch")
        return Axis(dim, size, stride // step)

    def _keeps_apart(self, operation: Any, name: str, named: dict[str, Any]) -> bool:
        if torch.Tag.pointwise in operation.tags or name in _UNIFORM:
            return True
        source = next(iter(named.values()))
        if not isinstance(source, Tensor):
            return False
        if (axis := self.axis(source)) is None:
            # A table that the samples look up.
            return name in ("embedding", "index", "index_select")
        if name in _ALONG:
            dims = pytree.tree_leaves(named.get("dim", named.get("dims", -1 if name != "roll" else [])))
            return bool(dims) and axis.dim not in (dim % source.ndim for dim in dims)
        if name == "index":
            return axis.dim < len(named["indices"]) and all(
                index is None or (place != axis.dim and not self.axis(index))
                for place, index in enumerate(named["indices"])
            )
        if name == "constant_pad_nd":
            return len(named["pad"]) // 2 < source.ndim - axis.dim
        if name == "native_batch_norm" and named["training"]:
            # With the samples among the channels, this is InstanceNorm.
            is_masked = self.is_in_batch_norm and axis.dim == 0 and axis.size == (axis.run or 0) * self._samples
            return is_masked or axis.dim == 1
        return (name in _LEADING or name == "native_batch_norm") and axis.dim == 0

    def _follow(self, name: str, axes: Sequence[Axis], made: Sequence[Tensor]) -> None:
        sizes, runs = {axis.size for axis in axes}, {axis.run for axis in axes if axis.run}
        dims = self._batch_dims(made[0]) if made else []
        if len(dims) != 1 or len(runs) > 1 or sizes - {made[0].shape[dims[0]]}:
            raise Unproven(name)
        for tensor in made if runs else ():
            # A further result with no batch dimension, such as BatchNorm's mean, must not be used.
            own = self._batch_dims(tensor)
            self._strides[_memory(tensor)] = tensor, tensor.stride(own[0]) * max(runs) if len(own) == 1 else 0
