import pytest
import torch
from hypothesis import assume, example, given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import fedplat
from fedplat.clients.engines.batched import native, wide_convolution
from fedplat.clients.engines.batched.convolution import Layer, convolve
from fedplat.clients.engines.batched.wide_convolution import convolve_wide
from fedplat.clients.engines.batched.winograd import convolve_by_tiles
from tests.engines import NATIVE, assert_engines_agree, kernels_of

CNN = """
from torch import nn
def build():
    return nn.Sequential(nn.Conv2d(1, 3, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(27, 10))
"""


@st.composite
def layers(draw, is_wide=False):
    sides = draw(st.integers(1, 2))

    def each(least, most):
        return tuple(draw(st.integers(least, most)) for _ in range(sides))

    inputs, outputs = draw(st.integers(1, 5)), draw(st.integers(1, 7))
    if is_wide:
        inputs, outputs = (draw(st.sampled_from([few, 16, 20, 48])) for few in (inputs, outputs))
    filters = (inputs, 1) if is_wide and draw(st.integers(0, 3)) == 3 else (outputs, inputs)
    pool = (each(1, 3), each(1, 3)) if draw(st.booleans()) else None
    sizes = (inputs, *each(3, 13)), (*filters, *each(1, 4))
    layer = Layer(*sizes, each(1, 2), each(0, 2), each(1, 2), draw(st.booleans()), pool)
    assume(min(layer.convolved + layer.outputs) >= 1)
    return layer


def by_torch(layer, x, w, b):
    name = f"{len(layer.stride)}d"
    y = getattr(functional, f"conv{name}")(
        x, w, b, layer.stride, layer.padding, layer.dilation, x.shape[1] // w.shape[1]
    )
    y = y.relu() if layer.relu else y
    return getattr(functional, f"max_pool{name}")(y, *layer.pool) if layer.pool else y


@pytest.mark.parametrize("lanes", [4, 8, 16])
@given(layer=layers(), clients=st.integers(1, 19), batch=st.integers(1, 11), seed=st.integers(0, 99))
def test_the_kernel_gives_torchs_outputs_and_gradients(lanes, layer, clients, batch, seed):
    assert_is_torchs(convolve, lanes, layer, clients, batch, seed)


@pytest.mark.parametrize("lanes", [4, 8, 16])
@given(layer=layers(is_wide=True), clients=st.integers(1, 2), batch=st.integers(1, 5), seed=st.integers(0, 99))
@example(
    layer=Layer((16, 15, 14), (20, 16, 3, 3), (1, 1), (1, 1), (1, 1), True, ((2, 2), (2, 2))),
    clients=2,
    batch=3,
    seed=0,
)
@example(
    layer=Layer((48, 7, 8), (5, 48, 2, 5), (1, 1), (0, 2), (1, 1), False, ((3, 3), (2, 2))), clients=2, batch=7, seed=0
)
@example(layer=Layer((16, 5, 6), (16, 16, 3, 3), (1, 1), (1, 1), (1, 1)), clients=2, batch=2, seed=0)
@example(layer=Layer((32, 9, 6), (32, 32, 3, 3), (2, 1), (1, 0), (1, 1), True), clients=2, batch=3, seed=0)
@example(layer=Layer((20, 9, 6), (20, 1, 3, 3), (1, 1), (1, 1), (1, 1), True), clients=2, batch=3, seed=0)
@example(layer=Layer((20, 9, 8), (20, 1, 3, 2), (2, 1), (0, 0), (1, 2)), clients=2, batch=3, seed=0)
def test_the_wide_kernel_does_too(lanes, layer, clients, batch, seed):
    assert_is_torchs(convolve_wide, lanes, layer, clients, batch, seed)


@pytest.mark.parametrize("lanes", [4, 8, 16])
@given(
    channels=st.tuples(*[st.sampled_from([3, 16, 20, 32])] * 2),
    sides=st.tuples(*[st.integers(3, 9)] * 2),
    padding=st.tuples(*[st.integers(0, 3)] * 2),
    relu=st.booleans(),
    batch=st.integers(1, 5),
)
def test_winograds_kernel_does_too(lanes, channels, sides, padding, relu, batch):
    layer = Layer((channels[1], *sides), (*channels, 3, 3), (1, 1), padding, (1, 1), relu)
    assert_is_torchs(convolve_by_tiles, lanes, layer, 2, batch, 0)


@pytest.mark.parametrize("trains", [True, False])
def test_a_module_takes_winograds_kernel_and_gives_the_sequential_result(trains, monkeypatch):
    calls = []
    monkeypatch.setattr(wide_convolution, "convolve_by_tiles", lambda *a: calls.append(1) or convolve_by_tiles(*a))
    tiled = nn.Conv2d(16, 16, 3, padding=1).requires_grad_(trains)
    module = nn.Sequential(nn.Conv2d(2, 16, 1), tiled, nn.Tanh(), nn.AvgPool2d(6), nn.Flatten(), nn.Linear(64, 3))
    assert_engines_agree(module, [(9, 5, 3, 0.1), (7, 4, 2, 0.1)], {"shape": (2, 12, 12)}, tunings=[NATIVE])
    assert calls


def assert_is_torchs(convolve, lanes, layer, clients, batch, seed):
    # Small whole numbers are exact in any order, and give the pooling many ties.
    generator = torch.Generator().manual_seed(seed)
    shapes = (batch, *layer.image), layer.weight, layer.weight[:1], (batch, *layer.outputs)
    *operands, errors = (torch.randint(-2, 3, (clients, *shape), generator=generator).float() for shape in shapes)
    operands = [operand.requires_grad_() for operand in operands]
    found = convolve(kernels_of(lanes), layer, *operands)
    expected = torch.stack([by_torch(layer, *own) for own in zip(*operands, strict=True)])
    assert torch.equal(found, expected)
    for mine, theirs in zip(*(torch.autograd.grad(y, operands, errors) for y in (found, expected)), strict=True):
        assert torch.equal(mine, theirs)


@pytest.mark.parametrize("convolve", [convolve, convolve_wide])
def test_a_client_that_diverges_spoils_no_other(convolve):
    layer = Layer((1, 6, 6), (2, 1, 3, 3), (1, 1), (0, 0), (1, 1), True, ((2, 2), (2, 2)))
    x, w = torch.rand(3, 5, 1, 6, 6), torch.rand(3, 2, 1, 3, 3, requires_grad=True)
    x[1, 4, 0, 1, 1] = torch.nan
    y = convolve(native.kernels(), layer, x, w, None)
    y.sum().backward()
    for tensor in (y, w.grad):
        assert tensor.flatten(1).isfinite().all(1).tolist() == [True, False, True]


@pytest.fixture
def cnn(tmp_path):
    (tmp_path / "cnn.py").write_text(CNN)
    return {"model": {"kind": "cnn.py:build"}, "rounds": 2}


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("FEDPLAT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(native, "kernels", native.kernels.__wrapped__)


@pytest.mark.usefixtures("no_compiler")
def test_with_no_compiler_the_portable_path_trains(simulate, cnn):
    assert simulate(cnn).setup["tuning"]["kernels"] == "portable"
    with pytest.raises(fedplat.InputError, match="no C compiler 'no-such-compiler'"):
        simulate(cnn | {"engine.kernels": "native"})


def test_a_resume_keeps_its_kernels(simulate, cnn):
    assert simulate(cnn).setup["tuning"]["kernels"] == "native"
    first = simulate(cnn | {"engine.kernels": "portable"})
    assert simulate(cnn | {"rounds": 3}, out=first.path, resume=True).setup["tuning"]["kernels"] == "portable"
