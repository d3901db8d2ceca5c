"""The native normalisation, recurrent and attention layers give torch's outputs and gradients at every width."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from fedplat.clients.engines.batched import normalisation, recurrent
from fedplat.clients.engines.batched.attention import attend
from fedplat.clients.engines.batched.client_tensor import ChunkStep, PerClient
from fedplat.clients.engines.batched.dropout import NO_MASK, Streams
from fedplat.clients.engines.batched.structures import channels_last
from fedplat.core import seeding
from tests.engines import kernels_of

pytestmark = pytest.mark.parametrize("lanes", [4, 8, 16])
FEW, SIDES = st.integers(1, 3), st.integers(1, 37)
quickly = settings(max_examples=15)


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape).requires_grad_() for shape in shapes]


def assert_same(found, expected, operands):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    errors = torch.randn(found.shape)
    gradients = (torch.autograd.grad(y, operands, errors, materialize_grads=True) for y in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=3e-4)


@quickly
@given(batch=FEW, groups=FEW, group=SIDES, pixels=st.integers(2, 90), is_by_batch=st.booleans())
def test_batch_and_group_norm(lanes, batch, groups, group, pixels, is_by_batch):
    shape, kernels = (2, batch, groups * group, pixels), kernels_of(lanes)
    x, w, b, link = operands = leaves(shape, shape[::2], shape[::2], shape)
    # Far from zero, a variance that is taken from the mean square would be lost in rounding.
    values, running, theirs = channels_last(x + 30), torch.ones(2, *w.shape), torch.ones(2, *w.shape)
    if is_by_batch:
        norm = normalisation.of_batches(kernels, values, 0.1, None, running.unbind(), 0.2)
        each = [functional.batch_norm(x[c], *theirs[:, c], w[c], b[c], True, 0.2, 0.1) for c in range(2)]
        torch.testing.assert_close(running - torch.tensor([6.0, 0]).view(2, 1, 1), theirs)
    else:
        norm = normalisation.of_groups(kernels, values, 0.1, groups)
        each = [functional.group_norm(x[c], groups, w[c], b[c], 0.1) for c in range(2)]
    assert_same(normalisation.normalise(kernels, norm, values, w, b, link), torch.stack(each) + link, operands)


@quickly
@given(channels=SIDES, pixels=st.integers(2, 90), ceiling=st.sampled_from([0.5, 6.0, math.inf]), links=st.booleans())
def test_a_relu_with_a_ceiling_joins_a_norm(lanes, channels, pixels, ceiling, links):
    shape, kernels = (2, 2, channels, pixels), kernels_of(lanes)
    x, w, b, link = operands = leaves(shape, shape[::2], shape[::2], shape)
    norm = normalisation.of_batches(kernels, values := channels_last(x), 0.1, None, (None, None), 0.0)
    plain = normalisation.normalise(kernels, norm, values, 4 * w, b, link if links else None)
    capped = replace(norm, relu=True, ceiling=ceiling)
    found = normalisation.normalise(kernels, capped, channels_last(x), 4 * w, b, link if links else None)
    assert_same(found, functional.hardtanh(plain, 0, ceiling), operands)


@quickly
@given(rows=FEW, shape=st.tuples(FEW, SIDES))
def test_layer_norm(lanes, rows, shape):
    x, w, b = operands = leaves((2, rows, *shape), (2, *shape), (2, *shape))
    expected = torch.stack([functional.layer_norm(x[c], shape, w[c], b[c], 0.1) for c in range(2)])
    assert_same(normalisation.layer_norm(kernels_of(lanes), x + 30, w, b, 0.1), expected, operands)


@quickly
@given(st.sampled_from([nn.LSTM, nn.GRU]), FEW, FEW, SIDES, SIDES, st.booleans(), st.sampled_from([1, 200]))
def test_recurrent_layers(lanes, kind, time, batch, features, width, has_bias, scale):
    layers = [kind(features, width, bias=has_bias) for _ in range(2)]
    x, *first = leaves((2, time, batch, features), *[(2, batch, width)] * (1 + (kind is nn.LSTM)))
    weights = [PerClient(torch.stack(own)) for own in zip(*(layer.parameters() for layer in layers), strict=True)]
    step = ChunkStep({}, {}, 2, None, kernels_of(lanes))
    hidden, last = recurrent._run(step, kind.__name__.lower(), x * scale, tuple(first), weights)
    expected = []
    for client, layer in enumerate(layers):
        state = tuple(own[client, None] for own in first)
        outputs, final = layer(x[client] * scale, state if kind is nn.LSTM else state[0])
        expected.append(torch.cat([outputs, *(final if kind is nn.LSTM else [final])]))
    found = torch.cat([hidden, torch.stack(last, 1)], 1)
    assert_same(
        found / scale, torch.stack(expected) / scale, [x, *first, *layers[0].parameters(), *layers[1].parameters()]
    )


@quickly
@given(heads=FEW, sizes=st.tuples(*[SIDES] * 4), masked=st.sampled_from([None, "keys", "pairs"]), drops=st.booleans())
def test_attention(lanes, heads, sizes, masked, drops):
    queries, keys, width, value_width = sizes
    q, k, v = operands = leaves(
        *[(2, 2, heads, *own) for own in ((queries, width), (keys, width), (keys, value_width))]
    )
    # Some queries may then see no key at all.
    bias = torch.rand(2, 1, 1, queries if masked == "pairs" else 1, keys).round().log() if masked else None
    mask = Streams(seeding.keys(0, "dropout", 1, [0, 1]), 0, (), False).mask(0.3 * drops)
    plain = functional.scaled_dot_product_attention(q, k, v, bias, scale=0.4)
    expected = attend(None, operands, bias, mask, 0.4) if drops else plain
    assert_same(attend(kernels_of(lanes), operands, bias, mask, 0.4), expected, operands)


@quickly
@given(heads=FEW, rows=SIDES, width=SIDES)
def test_attention_from_one_tensor(lanes, heads, rows, width):
    operands = leaves((2, 2, rows, 3, heads, width))
    expected = functional.scaled_dot_product_attention(*operands[0].transpose(2, 4).unbind(3), scale=0.4)
    assert_same(attend(kernels_of(lanes), operands, None, NO_MASK, 0.4), expected, operands)


def test_attention_refuses_a_mask_that_is_too_short(lanes):
    q, bias = torch.ones(2, 1, 1, 5, 4), torch.zeros(1, 1, 1, 3, 5)
    with pytest.raises(RuntimeError, match="must match"):
        attend(kernels_of(lanes), (q, q, q), bias, NO_MASK, 1.0)
