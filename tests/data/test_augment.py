from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import fedplat
from fedplat.data.augment import Geometry
from tests.helpers import assert_same_run, clients_of, weight_gap
from tests.threads import deploy

OWN = """
import torch
def noise(images): return images + torch.randn_like(images)
def mixup(images, labels): return (images + images.roll(1, 0)) / 2, labels
def shrink(images): return images[:, :, :3]
def nothing(images): pass
"""


def variants(image):
    """Every crop and flip of it, made one at a time."""
    height, width = image.shape[-2:]
    down, across = max(1, height // 8), max(1, width // 8)
    padded = functional.pad(image, (across, across, down, down))
    crops = [padded[..., y : y + height, x : x + width] for y in range(2 * down + 1) for x in range(2 * across + 1)]
    return torch.stack([*crops, *(crop.flip(-1) for crop in crops)]).flatten(1)


@given(st.integers(5, 20), st.integers(5, 20), st.integers(1, 3))
def test_every_crop_and_flip_is_equally_likely_and_the_mask_moves_along(height, width, channels):
    mask = torch.arange(1, 1 + height * width).view(height, width)
    image, count = mask * torch.arange(1.0, 1 + channels).view(-1, 1, 1), len(variants(mask))
    draws = (np.arange(count) + 0.5) / count
    images, masks = Geometry(True, True)(image.expand(count, -1, -1, -1), mask.expand(count, -1, -1), draws)
    assert sorted(images.flatten(1).tolist()) == sorted(variants(image).tolist())
    assert torch.equal(images[:, 0].long(), masks)


def test_a_flip_alone_mirrors_half():
    images, labels = torch.rand(10, 1, 6, 7), torch.arange(10)
    found, same = Geometry(flips=True)(images, labels, np.arange(10) / 10 + 0.05)
    assert torch.equal(found, torch.cat([images[:5], images[5:].flip(-1)]))
    assert torch.equal(same, labels)


@pytest.mark.parametrize("augment", [["crop", "flip"], "own.py:noise", ["flip", "own.py:mixup"]], ids=str)
def test_it_is_the_same_on_both_engines_deployed_and_resumed(simulate, augment):
    Path("own.py").write_text(OWN)
    *clients, test = clients_of([9, 14, 30], (1, 8, 8))
    plain = {"train.batch_size": 4, "model": "mlp", "deploy.min_rows": 1}
    settings, arguments = plain | {"data.augment": augment}, {"data": clients, "test_data": test}
    whole = simulate(settings, **arguments)
    assert whole.summary["engine"] == "batched"
    assert weight_gap(simulate(plain, **arguments), whole) > 1e-3
    assert weight_gap(simulate(settings | {"engine.kind": "sequential"}, **arguments), whole) < 1e-6
    assert weight_gap(deploy(settings, own=clients, test_data=test), whole) < 1e-6
    simulate(settings | {"rounds": 1}, **arguments, out="parts")
    with pytest.raises(fedplat.InputError, match=r"data\.augment was"):
        simulate(plain, **arguments, out="parts", resume=True)
    assert_same_run(simulate(settings, **arguments, out="parts", resume=True), whole)
    assert fedplat.evaluate(whole, test)["loss"] == pytest.approx(whole.summary["loss"])


def test_a_sample_is_changed_anew_in_each_epoch_and_round_and_never_for_scoring(simulate):
    seen = {True: [], False: []}

    class Watching(nn.Linear):
        def forward(self, images):
            seen[self.training].append(images.clone())
            return super().forward(images.flatten(1))

    image, settings = torch.rand(1, 1, 32, 32), {"data.augment": ["crop", "flip"], "engine.kind": "sequential"}
    client = image, torch.tensor([1])
    simulate(settings | {"train.epochs": 10}, model=Watching(1024, 2), data=[client], test_data=client)
    assert len({batch.numpy().tobytes() for batch in seen[True][-30:]}) > 24
    assert all(torch.equal(batch[:1], image) for batch in seen[False][-3:])


def test_a_target_of_another_size_is_refused(simulate):
    module, client = (
        nn.Sequential(nn.Conv2d(1, 4, 1), nn.PixelShuffle(2)),
        (torch.rand(4, 1, 8, 8), torch.rand(4, 1, 16, 16)),
    )
    with pytest.raises(fedplat.InputError, match="could not move alike"):
        simulate({"data.augment": "flip", "task.loss": nn.MSELoss()}, model=module, data=[client])


def test_a_loader_with_a_parameter_of_that_name_gets_the_setting(simulate):
    Path("own.py").write_text(
        "import torch\n"
        "def plain(): return [(torch.rand(4, 1, 8, 8), torch.arange(4))]\n"
        "def own(augment): return plain() * (1 + augment)"
    )
    assert simulate({"data": {"kind": "own.py:own", "augment": True}}).setup["clients"] == 2
    runs = [simulate({"data": {"kind": "own.py:plain", "augment": own}}) for own in ([], "crop")]
    assert weight_gap(*runs) > 1e-3
    with pytest.raises(fedplat.InputError, match=r"data\.augment: found True"):
        simulate({"data": {"kind": "own.py:plain", "augment": True}})


@pytest.mark.parametrize(
    ("augment", "shape", "message"),
    [
        ("crop", (4,), r"take images.*float32 of shape \(3, 4\)"),
        ("flips", (1, 8, 8), "Did you mean 'flip'"),
        ("own.py:shrink", (1, 8, 8), r"makes a batch of \(float32 of shape \(3, 1, 3, 8\)"),
        ("own.py:nothing", (1, 8, 8), "nothing returned a NoneType"),
        ("own.py:missing", (1, 8, 8), "defines no 'missing'"),
    ],
)
def test_refusals(simulate, augment, shape, message):
    Path("own.py").write_text(OWN)
    with pytest.raises(fedplat.InputError, match=f"data.augment.*{message}"):
        simulate({"data.augment": augment}, data=clients_of([5], shape))
