"""The batched engine gives what the sequential one does."""

import logging

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fedplat
from fedplat.clients.algorithms.base import Objective
from fedplat.clients.engines.batched import chunks
from fedplat.clients.engines.batched.engine import BatchedEngine
from fedplat.clients.engines.batched.self_check import compare_engines
from fedplat.clients.engines.batched.tuning import Tuning
from fedplat.clients.engines.batched.weight_forms import FactoredWeight
from fedplat.clients.engines.sequential import SequentialEngine
from fedplat.models.cost import ModelCost
from tests import zoo
from tests.engines import NATIVE, PLANS, RAGGED, RULES, assert_engines_agree, work_of
from tests.helpers import by_client, clients_of, local_training


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("rule", ["plain", "all"])
@pytest.mark.parametrize("name", zoo.BATCHABLE)
def test_users_modules(name, rule):
    build, data = zoo.BATCHABLE[name]
    local, _, found = assert_engines_agree(build(), RAGGED, data, **RULES[rule])
    # One of them asserts on a whole batch, so its clients are not padded.
    assert (len(found) < len(RAGGED)) == (name != "by-hand")
    assert compare_engines(local, NATIVE)[0] is None


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("name", zoo.BATCHABLE)
def test_an_even_cohort(name):
    build, data = zoo.BATCHABLE[name]
    assert_engines_agree(build(), [(8, 4, 3, 0.1)] * 3, data)


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("rule", RULES)
def test_each_rule_in_the_factored_form(rule):
    build, data = zoo.BATCHABLE["wide"]
    *_, found = assert_engines_agree(build(), RAGGED, data, **RULES[rule])
    assert all(isinstance(chunk._deltas.pieces[0], FactoredWeight) for chunk in found)


@settings(max_examples=25)
@given(
    st.lists(PLANS, min_size=1, max_size=6),
    st.sampled_from(sorted(RULES)),
    st.sampled_from(["wide", "reused", "layernorm"]),
)
def test_any_cohort(cohort, rule, name):
    torch.manual_seed(0)
    build, data = zoo.BATCHABLE[name]
    assert_engines_agree(build(), cohort, data, **RULES[rule])


@pytest.mark.usefixtures("no_fallback")
def test_chunks_of_one():
    *_, found = assert_engines_agree(zoo.Tutorial(), RAGGED, zoo.IMAGE, tunings=[Tuning("native", chunk_mb=1e-6)])
    assert len(found) == len(RAGGED)


@pytest.mark.usefixtures("no_fallback")
def test_a_users_penalty():
    class Lasso(Objective):
        def penalty(self, weights, start):
            return sum((weights[name] - start[name]).norm() + 0.1 * weights[name].abs().sum() for name in weights)

    assert_engines_agree(zoo.around(nn.Tanh()), RAGGED, zoo.VECTOR, objective=Lasso())


@pytest.mark.usefixtures("no_fallback")
def test_clipping_scales_a_gradient_that_two_parameters_share_once():
    assert_engines_agree(zoo.TwoShifts(), [(3, 2, 2, 0.1)] * 2, zoo.VECTOR, clip_norm=0.1, **RULES["proximal"])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("name", zoo.BATCHABLE)
def test_on_cuda(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    build, data = zoo.BATCHABLE[name]
    assert_engines_agree(build(), RAGGED, data, device="cuda", **RULES["all"])


@pytest.mark.parametrize("name", zoo.UNBATCHABLE)
def test_a_fallback_names_the_layer(name, simulate, caplog):
    build, layer = zoo.UNBATCHABLE[name]
    arguments = {"model": build(), "data": clients_of([9, 4, 7], **zoo.VECTOR)}
    run = simulate(**arguments)
    assert run.summary["engine"] == "sequential"
    assert layer in run.summary["fallback"]
    assert layer in caplog.text
    with pytest.raises(fedplat.InputError, match=r"engine\.kind") as error:
        simulate({"engine.kind": "batched"}, **arguments)
    assert layer in str(error.value)


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize(
    "layer",
    [nn.Dropout(0.5), zoo.Apply(lambda x: x + torch.randn(x.shape)), zoo.Apply(lambda x: x * torch.rand_like(x))],
)
def test_random_layers_draw_for_each_client_and_repeat(layer):
    module = zoo.around(layer)
    local, cost = local_training(module, clients_of([1], **zoo.VECTOR) * 4)
    assert compare_engines(local, NATIVE)[0] is None
    work, weights = work_of([(1, 1, 4, 0.1)] * 4), local.layout.read(module)
    first, again = (next(BatchedEngine(local, cost).train(work, weights)).deltas() for _ in range(2))
    assert torch.equal(first, again)
    assert len(first.unique(dim=0)) == 4


def test_a_branch_that_only_later_differs_is_trained_one_by_one(caplog):
    module = nn.Sequential(zoo.Apply(lambda x: x / 100 if x.max() > 50 else x), nn.Linear(6, 3))
    clients = clients_of([8] * 6, **zoo.VECTOR)
    clients[5][0].mul_(100)
    local, cost = local_training(module, clients)
    assert compare_engines(local, NATIVE)[0] is None
    work, weights = work_of([(8, 8, 2, 0.1)] * 6), local.layout.read(module)
    with caplog.at_level(logging.WARNING):
        found = by_client(BatchedEngine(local, cost).train(work, weights))
    torch.testing.assert_close(found, by_client(SequentialEngine(local).train(work, weights)))
    assert "one by one" in caplog.text


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("name", ["wide", "tutorial", "residual-batchnorm"])
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_one_clients_bad_values_stay_its_own(name, poison):
    build, data = zoo.BATCHABLE[name]
    module, clients = build(), clients_of([7, 8, 5], **data)
    clients[1][0][2] = poison
    local, cost = local_training(module, clients)
    work, weights = work_of([(7, 8, 2, 0.1), (8, 8, 2, 0.1), (5, 8, 2, 0.1)]), local.layout.read(module)
    (chunk,) = BatchedEngine(local, cost).train(work, weights)
    assert chunk.finite().tolist() == [True, False, True]
    expected = by_client(SequentialEngine(local).train([work[0], work[2]], weights))
    torch.testing.assert_close(by_client([chunk.only(chunk.finite())]), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("sample_flops", "expected"), [(10, [[1, 3, 2, 0]]), (1e7, [[1, 0], [3, 2]]), (1e10, [[0], [1], [2], [3]])]
)
def test_batch_sizes_share_a_chunk_while_padding_costs_less_than_steps(sample_flops, expected):
    chunker = chunks.Chunker(nn.Linear(1, 1), ModelCost(2, 8, sample_flops, 8), 0, Tuning())
    work = work_of([(99, 4, 5, 0.1), (99, 5, 8, 0.1), (99, 40, 6, 0.1), (99, 41, 7, 0.1)])
    assert sorted([one.client for one in chunk] for chunk in chunker.split(work)) == expected
