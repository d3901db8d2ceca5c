"""Rules for scaled dot-product attention and nn.MultiheadAttention. attention.c does the heads where it can."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedplat.clients.engines.batched.client_tensor import ChunkStep, Function, PerClient
from fedplat.clients.engines.batched.dropout import Mask, drop
from fedplat.clients.engines.batched.native import Kernels
from fedplat.clients.engines.batched.structures import Field, are_float32, call


def _in_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _fields(*tensors: Tensor | None) -> list[Field]:
    fields: list[Field] = []
    for own in tensors:
        fields += [None] * 5 if own is None else [own, *own.stride()[:4]]
    return fields


def _empty_heads(*shape: int) -> Tensor:
    """With a token's heads together in memory, as the linear layers around them have it."""
    return torch.empty_permuted(shape, (0, 1, 3, 2, 4), dtype=torch.float32)


def _apart(operands: Sequence[Tensor]) -> Sequence[Tensor]:
    return operands if len(operands) == 3 else operands[0].permute(3, 0, 1, 4, 2, 5).unbind()


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bias: Tensor | None, mask: Mask, scale: float, kernels: Kernels, *operands: Tensor) -> Tensor:
        q, k, v = _apart(operands := tuple(map(_in_rows, operands)))
        (*heads, queries, width), keys = q.shape, k.shape[3]
        masks_each_query = bias is not None and bias.shape[3] > 1
        bias = None if bias is None else _in_rows(bias.mT).expand(*heads, keys, -1)
        shares = q.new_empty(*heads, keys, queries + -queries % kernels.lanes)
        out = _empty_heads(*heads, queries, v.shape[4])
        ctx.sizes = *mask, *heads, queries, keys, width, v.shape[4], masks_each_query, float(scale), shares
        call(kernels.library.attention_forward, *ctx.sizes, *_fields(q, k, v, bias, out, None, None, None))
        ctx.save_for_backward(*operands)
        ctx.kernels = kernels
        return out

    @staticmethod
    def backward(ctx: Any, errors: Tensor) -> tuple[Tensor | None, ...]:
        operands = ctx.saved_tensors
        gradients = [_empty_heads(*own.shape) if len(operands) == 3 else own.new_empty(own.shape) for own in operands]
        tensors = _fields(*_apart(operands), None, _in_rows(errors), *_apart(gradients))
        call(ctx.kernels.library.attention_backward, *ctx.sizes, *tensors)
        return None, None, None, None, *gradients


def attend(
    kernels: Kernels | None, operands: Sequence[Tensor], bias: Tensor | None, mask: Mask, scale: float
) -> Tensor:
    """`bias` is added to the scores, and may have sizes of 1.

    The queries, keys and values are each (clients, batch, heads, rows, values). They may also be one tensor of
    (clients, batch, rows, 3, heads, values), whose gradient then need not be joined from three.
    """
    q, k, v = _apart(operands)
    # The kernel would read past the end of a mask that is too short. Torch is left to refuse that.
    takes_bias = bias is None or (bias.shape[3] in (1, q.shape[3]) and not bias.requires_grad)
    if (
        kernels
        and takes_bias
        and are_float32(q, k, v, bias)
        and k.shape[:4] == v.shape[:4]
        and q.shape[:3] == k.shape[:3]
    ):
        out: Tensor = _Attention.apply(bias, mask, scale, kernels, *operands)  # type: ignore[no-untyped-call]
        return out
    shares: Tensor = torch.ops.aten._safe_softmax(_scores(q, k, bias, scale), -1)
    return drop(kernels, mask, shares).to(v.dtype) @ v


def _scores(q: Tensor, k: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    return (q * scale) @ k.mT if bias is None else (q * scale) @ k.mT + bias


def _additive(step: ChunkStep, mask: Tensor, hides: bool) -> Tensor:
    """Each client's, with the clients first unless they share it. `hides` is the truth value that hides a key."""
    stack = mask[None] if (own := step.stack_of(mask)) is None else own
    if stack.dtype != torch.bool:
        return stack
    return torch.zeros_like(stack, dtype=torch.float32).masked_fill_(stack == hides, -math.inf)


def _causal(queries: int, keys: int, device: torch.device) -> Tensor:
    return torch.full((1, 1, 1, queries, keys), -math.inf, dtype=torch.float32, device=device).triu_(1)


def scaled_dot_product(
    step: ChunkStep,
    func: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if not query.ndim == key.ndim == value.ndim in (3, 4) or (is_causal and attn_mask is not None):
        return NotImplemented
    q, k, v = (step.stacked(own) if query.ndim == 4 else step.stacked(own)[:, :, None] for own in (query, key, value))
    if enable_gqa and query.ndim == 4:
        k, v = (own.repeat_interleave(q.shape[2] // own.shape[2], 2) for own in (k, v))
    if not (q.shape[:3] == k.shape[:3] and k.shape[:4] == v.shape[:4] and q.shape[4] == k.shape[4]):
        return NotImplemented
    bias = _causal(q.shape[3], k.shape[3], q.device) if is_causal else None
    if attn_mask is not None:
        bias = _additive(step, attn_mask, hides=False)
        bias = bias.reshape(len(bias), *[1] * (query.ndim - attn_mask.ndim), *attn_mask.shape)
        bias = bias if query.ndim == 4 else bias[:, :, None]
        if bias.shape[3] not in (1, q.shape[3]):
            return NotImplemented
    out = attend(step.kernels, (q, k, v), bias, step.mask(dropout_p), q.shape[4] ** -0.5 if scale is None else scale)
    return PerClient(out if query.ndim == 4 else out[:, :, 0])


def multi_head(
    step: ChunkStep,
    func: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor | None,
    in_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_weight: Tensor,
    out_bias: Tensor | None,
    **options: Any,
) -> Any:
    """For `functional.multi_head_attention_forward`, which passes its later arguments by name."""
    extras = bias_k, bias_v, options["static_k"], options["static_v"]
    if query.ndim != 3 or add_zero_attn or any(extra is not None for extra in extras):
        return NotImplemented
    if query is key is value and in_weight is not None:
        operands = [step.linear(step.stacked(query).transpose(1, 2), in_weight, in_bias).unflatten(-1, (3, heads, -1))]
    else:
        inputs = [step.stacked(own).transpose(1, 2) for own in (query, key, value)]
        weights = [options[f"{name}_proj_weight"] for name in "qkv"] if in_weight is None else _thirds(step, in_weight)
        projected = map(step.linear, inputs, weights, [None] * 3 if in_bias is None else _thirds(step, in_bias))
        operands = [own.unflatten(-1, (heads, -1)).transpose(2, 3) for own in projected]
    q, k, v = _apart(operands)
    bias, scale = _multi_head_bias(step, q, k, options), q.shape[4] ** -0.5
    mask, shares = step.mask(dropout_p * options["training"]), None
    if options["need_weights"]:
        shares = drop(step.kernels, mask, _scores(q, k, bias, scale).softmax(-1))
    mixed = attend(step.kernels, operands, bias, mask, scale) if shares is None else shares @ v
    outputs = PerClient(step.linear(mixed.transpose(2, 3).flatten(3), out_weight, out_bias).transpose(1, 2))
    return outputs, None if shares is None else PerClient(shares.mean(2) if options["average_attn_weights"] else shares)


def _thirds(step: ChunkStep, tensor: Tensor) -> list[Tensor]:
    stack = step.stack_of(tensor)
    return list(tensor.chunk(3) if stack is None else map(PerClient, stack.chunk(3, 1)))


def _multi_head_bias(step: ChunkStep, q: Tensor, k: Tensor, options: dict[str, Any]) -> Tensor | None:
    pairs, padding, bias = options["attn_mask"], options["key_padding_mask"], None
    if options["is_causal"] and padding is None and not options["need_weights"]:
        return _causal(q.shape[3], k.shape[3], q.device)
    if pairs is not None:
        bias = _additive(step, pairs, hides=True)
        bias = bias[:, None, None] if pairs.ndim == 2 else bias.unflatten(1, q.shape[1:3])
    if padding is None:
        return bias
    hidden = _additive(step, padding, hides=True)[:, :, None, None]
    return hidden if bias is None else bias + hidden
