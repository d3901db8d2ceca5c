"""`quantisers.py` for the rows of a matrix on any device. It gives the same bits, and reads no value on the host.

Divisors are tensors, since a GPU multiplies by the reciprocal of a plain number.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedplat.compression.quantisers import BF16_MOST, FLOAT_TYPES, FP16_MOST, Coded, Form, Place
from fedplat.compression.wire_codec import Packing

#: Adding up a bucket in NumPy's order takes a call for every few values, so larger ones are left to the host.
LARGEST_BUCKET = 4096
_HALVES = {Form.FP16: (torch.float16, FP16_MOST), Form.BF16: (torch.bfloat16, BF16_MOST)}


@dataclass(frozen=True)
class CodedRows:
    """As `Coded`, with a row for each message."""

    packing: Packing
    data: Tensor
    scales: Tensor | None
    #: What the receiver will make of them.
    restored: Tensor

    def on_host(self) -> Iterator[Coded]:
        form, data = self.packing.form, self.data.cpu().numpy()
        if self.scales is None:
            return (Coded(form, row.view(FLOAT_TYPES[form])) for row in data)
        alphabet = 2 if form is Form.SIGN else 2 * self.packing.levels + 1
        pairs = zip(data, self.scales.cpu().numpy(), strict=True)
        return (Coded(form, row, alphabet, self.packing.bucket, scales) for row, scales in pairs)


def quantise_rows(rows: Tensor, packing: Packing, places: Sequence[Place]) -> CodedRows:
    form, levels, bucket = packing.form, packing.levels, packing.bucket
    if form in _HALVES:
        dtype, most = _HALVES[form]
        halves = rows.clamp(-most, most).to(dtype)
        return CodedRows(packing, halves.view(torch.int16), None, halves.float())

    def spread(scales: Tensor) -> Tensor:
        return scales.repeat_interleave(min(bucket, rows.shape[1]), 1)[:, : rows.shape[1]]

    if form is Form.SIGN:
        means = _by_bucket(lambda own: _sum(own) / own.new_full((1,), own.shape[2]), rows.abs(), bucket)
        is_positive, sizes = rows > 0, spread(means)
        return CodedRows(packing, is_positive.to(torch.uint8), means, torch.where(is_positive, sizes, -sizes))
    top = _by_bucket(lambda own: own.abs().amax(2), rows, bucket)
    if form is Form.QSGD:
        # PyTorch's square root of a float32 need not be the nearest one.
        top = top.maximum(_by_bucket(_sum, rows * rows, bucket).double().sqrt().float())
    steps, dither = top / top.new_full((1,), levels), _dither(places, rows)
    ratios = (rows / spread(torch.where(steps > 0, steps, 1))).add_(dither)
    integers = ratios.round_().clamp_(-levels, levels).to(torch.int16)
    restored = (integers - dither if form is Form.DITHERED else integers.float()).mul_(spread(steps))
    return CodedRows(packing, (integers + levels).to(torch.uint8), steps, restored)


def _dither(places: Sequence[Place], like: Tensor) -> Tensor:
    """As `Place.dither`. The bits are drawn on the host, where the receiver draws them too."""
    draws = np.stack([place.draws("dither", np.uint16, like.shape[1]) for place in places])
    return torch.from_numpy(draws.view(np.int16)).to(like.device).int().bitwise_and_(0xFFFF).sub(32767.5).mul_(2**-16)


def _by_bucket(reduce: Callable[[Tensor], Tensor], rows: Tensor, bucket: int) -> Tensor:
    """`reduce` is given (rows, buckets, values). The last bucket may be shorter."""
    end = rows.shape[1] // bucket * bucket
    parts = rows[:, :end].unflatten(1, (end // bucket, bucket)), rows[:, None, end:]
    return torch.cat([reduce(part) for part in parts if part.numel()], 1)


def _sum(values: Tensor) -> Tensor:
    """Along the last dimension, in the order of `np.add.reduceat`: the first value plus a pairwise sum of the rest."""
    return values[..., 0] + _pairwise(values[..., 1:]) if values.shape[-1] > 1 else values[..., 0]


def _pairwise(values: Tensor) -> Tensor:
    count = values.shape[-1]
    if count > 128:
        half = count // 16 * 8
        return _pairwise(values[..., :half]) + _pairwise(values[..., half:])
    terms = list(values[..., count // 8 * 8 :].unbind(-1))
    if count >= 8:
        lanes = functools.reduce(torch.add, values[..., : count // 8 * 8].split(8, -1))
        while lanes.shape[-1] > 1:
            lanes = lanes[..., ::2] + lanes[..., 1::2]
        terms.insert(0, lanes[..., 0])
    return functools.reduce(torch.add, terms)
