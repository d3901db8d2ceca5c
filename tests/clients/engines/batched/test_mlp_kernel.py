"""The native kernels for linear layers: single products, and whole MLPs."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from fedplat.clients.algorithms.scaffold import Scaffold
from fedplat.clients.engines.batched import native
from fedplat.clients.engines.batched.engine import BatchedEngine
from fedplat.clients.engines.batched.mlp_detect import mlp_layers
from fedplat.clients.engines.batched.mlp_kernel import MLPTrainer
from fedplat.clients.engines.batched.products import frozen_linear, product, take
from fedplat.data.federated import Samples
from tests import zoo
from tests.engines import NATIVE, OPTIMIZERS, PLANS, RAGGED, assert_engines_agree, kernels_of, work_of
from tests.helpers import clients_of, local_training, weight_gap

SIDES = st.integers(1, 40) | st.sampled_from([70, 128, 300])


@pytest.mark.parametrize("lanes", [4, 8, 16])
@given(sizes=st.tuples(st.integers(1, 3), SIDES, SIDES, SIDES), flips=st.tuples(*[st.booleans()] * 3))
def test_a_product_is_torchs_and_writes_nowhere_else(lanes, sizes, flips):
    (clients, rows, depth, columns), generator = sizes, torch.Generator().manual_seed(0)

    def matrices(down, across, is_flipped=False):
        # Small whole numbers are exact in any order.
        values = torch.randint(-3, 4, (clients, down, across), generator=generator).float()
        return values.mT.contiguous().mT if is_flipped else values

    a, b, whole = matrices(rows, depth, flips[0]), matrices(depth, columns, flips[1]), matrices(rows + 1, columns + 2)
    expected = whole.clone()
    expected[:, 1:, 1:-1] += a @ b
    product(kernels_of(lanes), a, b, whole[:, 1:, 1:-1])
    assert torch.equal(whole, expected)
    assert torch.equal(product(kernels_of(lanes), a, b, bias=whole[:, 0, 2:]), a @ b + whole[:, :1, 2:])


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("is_flipped", [False, True])
def test_a_product_too_tall_for_the_cache_is_made_in_blocks_of_rows(lanes, is_flipped):
    generator = torch.Generator().manual_seed(0)
    a, b, bias = (torch.randint(-3, 4, size, generator=generator).float() for size in ((701, 300), (300, 83), (83,)))
    a = a.mT.contiguous().mT if is_flipped else a
    assert torch.equal(product(kernels_of(lanes), a[None], b[None], bias=bias[None])[0], a @ b + bias)


@pytest.mark.parametrize("without_error", [0, 5, 12])
def test_a_frozen_layer_passes_back_torchs_errors_when_some_rows_have_none(without_error):
    generator = torch.Generator().manual_seed(0)
    weight, errors = (torch.randint(-3, 4, size, generator=generator).float() for size in ((9, 128), (12, 9)))
    errors[0, :2] = torch.tensor([1.0, torch.nan])
    errors[torch.randperm(12, generator=generator)[:without_error]] = 0
    inputs = torch.ones(3, 4, 128, requires_grad=True)
    frozen_linear(native.kernels(), inputs, weight, None).backward(errors.view(3, 4, 9))
    torch.testing.assert_close(inputs.grad.view(12, 128), errors @ weight, rtol=0, atol=0, equal_nan=True)


def test_bytes_are_gathered_as_torch_does():
    pool = Samples(torch.arange(9 * 70).view(9, 7, 10).to(torch.uint8), torch.arange(9), 255)
    rows = torch.tensor([8, 0, 3, 3])
    torch.testing.assert_close(take(native.kernels(), pool, rows), pool.take(rows), rtol=0, atol=0)
    with pytest.raises(IndexError):
        take(native.kernels(), pool, torch.tensor([9]))


class Functional(nn.Module):
    def __init__(self, widths, has_bias=True):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair, has_bias) for pair in itertools.pairwise([*widths, 3]))

    def forward(self, x):
        x = x.view(x.size(0), -1)
        for layer in self.layers[:-1]:
            x = functional.relu(layer(x))
        return functional.linear(x, self.layers[-1].weight, self.layers[-1].bias)


@pytest.mark.usefixtures("no_fallback")
@settings(max_examples=30)
@given(
    st.lists(st.sampled_from([7, 16, 45, 130, 1100]), min_size=1, max_size=3),
    st.booleans(),
    st.lists(PLANS, min_size=1, max_size=5),
    st.sampled_from(["plain", *sorted(OPTIMIZERS)]),
)
def test_any_mlp_and_cohort(widths, has_bias, cohort, rule):
    torch.manual_seed(0)
    module = Functional([widths[0], *(min(width, 130) for width in widths[1:])], has_bias)
    local, cost, _ = assert_engines_agree(
        module,
        [*cohort, (20, 5, 6, 0.3)],
        {"shape": (1, widths[0])},
        tunings=[NATIVE],
        **OPTIMIZERS[rule] | {"clip_norm": None},
    )
    assert isinstance(BatchedEngine(local, cost, NATIVE)._trainers.get(), MLPTrainer)


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("rate", [1, np.float64(0.1)])
def test_a_rate_of_any_type(rate):
    assert_engines_agree(Functional([6]), [(5, 5, 1, rate)] * 2, zoo.VECTOR)


@pytest.mark.parametrize("default", [torch.float64, torch.bfloat16])
def test_the_kernels_get_float32_whatever_torchs_default_is(default):
    local, cost = local_training(module := Functional([130, 130]), clients_of([9] * 2, shape=(130,)))
    engine, work, weights = BatchedEngine(local, cost, NATIVE), work_of([(9, 4, 3, 0.1)] * 2), local.layout.read(module)
    pool = Samples(torch.ones(2, 70, dtype=torch.uint8), torch.arange(2), 4)
    expected = next(engine.train(work, weights)).deltas()
    torch.set_default_dtype(default)
    try:
        found, (taken, _) = next(engine.train(work, weights)).deltas(), take(native.kernels(), pool, torch.arange(2))
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(found, expected)
    assert torch.equal(taken, torch.full((2, 70), 0.25))


def test_an_mlp_reads_pixels_as_the_sequential_engine_does(simulate):
    for model in ("linear", {"kind": "mlp", "hidden": [200]}):
        settings = {"model": model, "data.clients": 60}
        assert weight_gap(simulate(settings), simulate(settings | {"engine.kind": "sequential"})) < 1e-6


@pytest.mark.parametrize(
    ("module", "train"),
    [
        (zoo.around(nn.ReLU()), {"clip_norm": 1.0}),
        (zoo.around(nn.ReLU()), {"objective": Scaffold()}),
        (zoo.around(), {}),
        (zoo.around(nn.ReLU(), nn.Dropout()), {}),
        (zoo.around(nn.ReLU()).append(nn.ReLU()), {}),
        (zoo.around(nn.ReLU(), *[nn.Linear(5, 5), nn.ReLU()] * 2), {}),
        (zoo.around(nn.ReLU(), nn.Linear(5, 5).requires_grad_(False), nn.ReLU()), {}),
        (zoo.around(zoo.Apply(lambda x: x.relu() if len(x) > 1 else x)), {}),
        (zoo.around(nn.ReLU(), zoo.Apply(torch.Tensor.detach)), {}),
        (zoo.hooked(), {}),
    ],
)
def test_what_is_no_mlp(module, train):
    assert mlp_layers(local_training(module, clients_of([9], **zoo.VECTOR), **train)[0]) is None


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("widths", [[6], [130, 130]])
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_one_clients_bad_values_stay_its_own(widths, poison):
    module, clients = Functional(widths), clients_of([plan[0] for plan in RAGGED], shape=widths[:1])
    clients[2][0][4] = poison
    local, cost = local_training(module, clients)
    (chunk,) = BatchedEngine(local, cost, NATIVE).train(work_of(RAGGED), local.layout.read(module))
    assert [one.client for one, finite in zip(chunk.work, chunk.finite(), strict=True) if not finite] == [2]
