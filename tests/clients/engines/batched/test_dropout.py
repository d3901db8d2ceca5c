"""Each client's dropout comes from a stream of its own."""

import pytest
import torch
from torch import nn

from fedplat.clients.engines.batched.attention import attend
from fedplat.clients.engines.batched.dropout import Streams, drop
from fedplat.clients.engines.batched.engine import BatchedEngine
from fedplat.clients.engines.batched.self_check import compare_engines
from fedplat.clients.engines.batched.tuning import Tuning
from fedplat.core import seeding
from tests import zoo
from tests.engines import NATIVE, PORTABLE, RAGGED, kernels_of, work_of
from tests.helpers import by_client, clients_of, local_training, weight_gap


def streams(round=1, step=0, is_ragged=False):
    return Streams(seeding.keys(0, "dropout", round, [3, 4]), step, (), False, is_ragged)


@pytest.mark.parametrize("share", [0.1, 0.5, 1.0])
@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_every_path_drops_the_same_share_and_keeps_the_mean(share, lanes):
    ones, mask = torch.ones(2, 7, 5001), streams().mask(share)
    dropped = drop(kernels_of(lanes), mask, ones)
    assert torch.equal(dropped, drop(None, mask, ones))
    assert (dropped == 0).float().mean() == pytest.approx(share, abs=0.007)
    assert dropped.mean() == pytest.approx(float(share < 1), abs=0.015)


def test_no_mask_is_like_another_or_like_itself_shifted():
    first = streams()
    masks = first.mask(0.5), first.mask(0.5), streams(step=1).mask(0.5), streams(round=2).mask(0.5)
    rows = torch.cat([drop(None, mask, torch.ones(2, 40_000)) for mask in masks])
    rows = torch.cat([rows, *(rows[:1].roll(shift, 1) for shift in (1, 2, 16, 64, 4096))])
    assert (torch.corrcoef(rows) - torch.eye(len(rows))).abs().max() < 0.02


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("name", zoo.DROPPING)
def test_a_clients_result_does_not_depend_on_its_company_or_the_path(name):
    build, data = zoo.DROPPING[name]
    local, cost = local_training(module := build(), clients_of([plan[0] for plan in RAGGED], **data))
    assert compare_engines(local, NATIVE) == (None, False)
    work, weights = work_of(RAGGED), local.layout.read(module)
    together = list(BatchedEngine(local, cost, NATIVE).train(work, weights))
    assert len(together) < len(work)
    for tuning in (PORTABLE, Tuning("native", workers=2), Tuning(chunk_mb=1e-6)):
        found = by_client(BatchedEngine(local, cost, tuning).train(work, weights))
        torch.testing.assert_close(found, by_client(together), rtol=1e-3, atol=2e-5)


@pytest.mark.usefixtures("no_fallback")
def test_attention_with_the_heads_first_drops_alike_in_any_company():
    def by_heads(x):
        heads = x.view(-1, 2, 3, 1).transpose(0, 1)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5).transpose(0, 1).flatten(1)

    module = nn.Sequential(zoo.Apply(by_heads), nn.Linear(6, 3))
    local, cost = local_training(module, clients_of([3, 5], **zoo.VECTOR))
    engine, weights = BatchedEngine(local, cost), local.layout.read(module)
    work = work_of([(3, 3, 1, 0.1), (5, 5, 1, 0.1)])
    torch.testing.assert_close(*(by_client(engine.train(own, weights))[0] for own in (work, work[:1])))


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_a_mask_for_samples_of_any_size_is_the_same_however_they_are_padded(lanes):
    mask, kernels, q = streams(is_ragged=True).mask(0.5), kernels_of(lanes), torch.randn(2, 3, 2, 19, 4)
    whole = drop(None, mask, torch.ones(2, 9, 8, 30, 40))
    assert torch.equal(drop(kernels, mask, torch.ones(2, 3, 5, 7, 19)), whole[:, :3, :5, :7, :19])
    shifted = torch.stack([whole.flatten(), *(whole.roll(1, dim).flatten() for dim in range(5))])
    assert (torch.corrcoef(shifted) - torch.eye(6)).abs().max() < 0.02
    torch.testing.assert_close(*(attend(own, (q, q, q), None, mask, 0.5) for own in (kernels, None)))


class Reading(nn.Module):
    """Of sequences that are padded with zeros."""

    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call, self.head = layer, call, nn.Linear(4, 3)

    def forward(self, x):
        is_real = x.abs().sum(2) > 0
        return self.head((self.call(self.layer, x, is_real) * is_real[:, :, None]).sum(1))


def sequences_for(layer, call):
    clients = [([torch.randn(2 + 2 * c + i % 2, 4) for i in range(4)], [0, 1, 2, 0]) for c in range(3)]
    return local_training(Reading(layer, call), clients)


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize(
    ("layer", "call"),
    [
        (nn.Dropout, lambda layer, x, real: layer(x.mT).mT),
        (lambda: nn.GRU(4, 4, 2, batch_first=True, dropout=0.5), lambda layer, x, real: layer(x)[0]),
        (
            lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.3, batch_first=True),
            lambda layer, x, real: layer(x, src_key_padding_mask=~real),
        ),
    ],
    ids=["plain", "recurrent", "transformer"],
)
def test_samples_of_unequal_length_drop_alike_in_any_company(layer, call):
    local, cost = sequences_for(layer(), call)
    assert compare_engines(local, NATIVE) == (None, False)
    work, weights = work_of([(4, 3, 2, 0.1)] * 3), local.layout.read(local.module)
    (together,) = BatchedEngine(local, cost, NATIVE).train(work, weights)
    for tuning in (PORTABLE, Tuning("native", chunk_mb=1e-6)):
        found = by_client(BatchedEngine(local, cost, tuning).train(work, weights))
        torch.testing.assert_close(found, by_client([together]), rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(
    "call",
    [lambda layer, x, real: layer(x.flatten(0, 1)).view_as(x), lambda layer, x, real: layer(x.flip(1)).flip(1)],
    ids=["joined", "reversed"],
)
def test_dropout_whose_indices_move_with_the_padding_is_not_padded(call):
    assert "changes its loss or its dropout" in compare_engines(sequences_for(nn.Dropout(), call)[0], NATIVE)[0]
    assert compare_engines(sequences_for(nn.Identity(), call)[0], NATIVE)[0] is None


def test_a_run_repeats_at_any_thread_count(simulate):
    def run(workers, share=0.5):
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(4, 20), nn.Dropout(share), nn.Linear(20, 3))
        settings = {"engine.threads": workers, "engine.workers": workers, "train.batch_size": 4}
        return simulate(settings, model=module, data=clients_of([9, 3, 14, 6, 5]))

    assert (three := run(3)).setup["tuning"]["workers"] == 3
    assert weight_gap(run(1), three) < 1e-6 < 1e-3 < weight_gap(run(1, 0.0), three)
