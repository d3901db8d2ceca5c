"""Top-k on the device sends what a real client does. The CPU stands in for a GPU."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedplat.compression import selection
from fedplat.pipeline import encode, sums
from tests.helpers import clients_of, whole_and_resumed

SETTINGS = {
    "plain": {"strategy": "topk"},
    "recommended": {"strategy": "fedplat", "fleet": "phones"},
    "all": {"strategy.codec": {"kind": "topk", "density": 1.0, "values": "qsgd"}},
    "no-feedback": {"strategy.codec": {"kind": "topk", "density": 0.1, "feedback": False}},
    "spilled": {"strategy": "compressed", "engine.feedback_mb": 0.01},
    "late": {"strategy": "overselect", "strategy.codec": "topk", "fleet": "lognormal"},
    "stale": {"strategy": "fedbuff", "strategy.codec": "topk", "fleet": "lognormal"},
    "models": {"strategy": "cluster-similar", "strategy.codec": "topk", "strategy.clustering.warmup": 1},
    "budget": {
        "strategy": {"preset": "amble", "codec": {"kind": "topk", "density": 0.5}},
        "fleet": {"preset": "lognormal", "up_mbps": 0.005},
    },
}


@given(st.lists(st.sampled_from([0.0, -0.0, 1.0, -1.0, 2.5, 1e-40]), min_size=1, max_size=20), st.integers(1, 20))
def test_it_chooses_as_the_host_does(values, k):
    row, k = torch.tensor(values), min(k, len(values))
    (chosen,) = sums.largest_in_rows(row[None], k)
    assert chosen[row[chosen] != 0].tolist() == selection.top_k(np.abs(row.numpy()), k).tolist()


def assert_same_but_for_rounding_of_norms(found, expected):
    assert (found.path / "model.safetensors").read_bytes() == (expected.path / "model.safetensors").read_bytes()
    assert list(found.tasks()) == list(expected.tasks())
    norms = ([line["residual_norm"] or -1 for line in run.rounds] for run in (found, expected))
    assert next(norms) == pytest.approx(next(norms), rel=1e-4)


@pytest.fixture
def on_device(monkeypatch):
    def switch():
        monkeypatch.setattr(encode, "_ACCELERATORS", ("cpu",))
        monkeypatch.setattr(
            sums, "largest_in_rows", lambda *both, own=sums.largest_in_rows: calls.append(1) or own(*both)
        )

    calls = []
    yield switch
    assert calls


@pytest.mark.parametrize("name", SETTINGS)
def test_a_run_is_the_same_and_resumes(simulate, on_device, name):
    expected = simulate(settings := SETTINGS[name] | {"rounds": 5, "clients_per_round": 6})
    on_device()
    for found in whole_and_resumed(simulate, settings, 3)[::2]:
        assert_same_but_for_rounding_of_norms(found, expected)


def test_a_client_that_diverges_and_a_module_with_buffers(simulate, on_device):
    clients, model = clients_of([9, 8, 7]), torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
    clients[1][0][3] = 3e38
    expected = simulate({"strategy": "topk"}, model=model, data=clients)
    on_device()
    assert expected.summary["refused"] == 3
    assert_same_but_for_rounding_of_norms(simulate({"strategy": "topk"}, model=model, data=clients), expected)
