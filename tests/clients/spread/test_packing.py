import random
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn

from fedplat.clients.spread.messages import RawTensor
from fedplat.clients.spread.packing import Packer, unpack
from fedplat.core import usercode
from fedplat.data.federated import Samples
from fedplat.models.frozen import Shared
from tests.fake_workers import travelled


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(7),
        torch.zeros(2, 0),
        torch.tensor([[1.5, 2], [3, 4]], dtype=torch.bfloat16).T,
        torch.tensor([True, False]),
        torch.arange(6.0)[1::9],
        torch.tensor([1 + 2j]).conj(),
    ],
)
def test_a_tensor_of_any_type_and_layout_travels(tensor):
    found = travelled(RawTensor.of(tensor)).copy(torch.device("cpu"))
    assert found.dtype == tensor.dtype
    assert found.equal(tensor)


def test_samples_and_frozen_weights_are_shared_and_other_tensors_are_each_workers_own():
    samples, test = (Samples(torch.rand(1000, 50), torch.arange(1000)) for _ in range(2))
    frozen, whole = Shared.of(torch.rand(300, 100)), torch.rand(10**5)
    packed = Packer().pack((samples, frozen, whole[:3], test), without=[test])
    assert [len(array) for array in packed.bulk] == [200_000, 8000, 120_000]
    assert len(packed.code) < 2000

    own_samples, own_frozen, own_slice, own_test = unpack(packed)
    assert own_samples.inputs.data_ptr() == samples.inputs.data_ptr()
    assert (type(own_frozen), own_frozen.digest, own_test) == (Shared, frozen.digest, None)
    assert own_slice.zero_().sum() == 0 < whole[:3].sum()


def test_tied_frozen_and_parametrised_weights_stay_so():
    module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)))
    module[1].weight = module[0].weight
    module[1].bias.requires_grad_(False)
    inputs = torch.rand(4, 3)
    expected, own = module(inputs), unpack(Packer().pack(module))
    assert own[1].weight is own[0].weight
    assert [p.requires_grad for p in own.parameters()] == [p.requires_grad for p in module.parameters()]
    assert own(inputs).equal(expected)


def test_a_users_files_go_by_value_and_a_change_to_a_variable_shows(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("neighbour.py").write_text("import functools\n@functools.cache\ndef twice(x): return 2 * x")
    Path("mine.py").write_text("import neighbour\nFACTOR = 5\ndef scaled(x): return FACTOR * neighbour.twice(x)")
    function, packer = usercode.load("mine.py:scaled"), Packer()
    packed, before = packer.pack(function), packer.fingerprint(function)
    assert packer.fingerprint(function) == before
    function.__globals__["FACTOR"] = 6
    assert packer.fingerprint(function) != before

    for name in (function.__module__, "neighbour"):
        Path(sys.modules.pop(name).__file__).unlink()
    assert unpack(packed)(3) == 30


def test_code_that_holds_a_global_generator_draws_from_the_workers_own():
    held = random.uniform, random.random, np.random.rand, torch.default_generator
    *methods, generator = unpack(Packer().pack(held))
    assert [own.__self__ for own in methods] == [own.__self__ for own in held[:-1]]
    assert generator is torch.default_generator


def test_what_only_claims_to_be_a_module_is_passed_over(monkeypatch):
    class Library:
        __slots__, __class__ = (), ModuleType

    monkeypatch.setitem(sys.modules, "library", Library())
    assert unpack(Packer().pack(7)) == 7
