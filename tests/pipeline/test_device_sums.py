"""A codec on the device sends what a real client does. The CPU stands in for a GPU."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedplat.compression import selection
from fedplat.compression.device_quantisers import quantise_rows
from fedplat.compression.quantisers import Form, Place, quantise, restore
from fedplat.compression.registry import CODECS
from fedplat.compression.wire_codec import Packing
from fedplat.core.messages import Plan, Task
from fedplat.core.updates import DenseDeltas, Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Work
from fedplat.pipeline import device_sums, encode
from fedplat.pipeline.base import Outgoing
from fedplat.pipeline.error_feedback import RESIDUAL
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
    "randk": {
        "strategy": {"preset": "amble", "codec": {"kind": "randk", "density": 0.5}},
        "fleet": {"preset": "lognormal", "up_mbps": 0.005},
    },
    "sign": {"strategy.codec": "sign", "engine.feedback_mb": 0.01},
}
FORMS = [Form.FP16, Form.BF16, Form.SIGN, Form.QSGD, Form.DITHERED]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
PLACES = [Place(0, 1, client) for client in range(4)]


@given(st.lists(st.sampled_from([0.0, -0.0, 1.0, -1.0, 2.5, 1e-40]), min_size=1, max_size=20), st.integers(1, 20))
def test_it_chooses_as_the_host_does(values, k):
    row, k = torch.tensor(values), min(k, len(values))
    (chosen,) = device_sums.largest_in_rows(row[None], k)
    assert chosen[row[chosen] != 0].tolist() == selection.top_k(np.abs(row.numpy()), k).tolist()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", FORMS)
@given(
    size=st.integers(1, 5000),
    bucket=st.sampled_from([1, 2, 8, 9, 100, 129, 130, 512, 4096]),
    levels=st.sampled_from([1, 3, 127]),
)
def test_it_quantises_to_the_hosts_bits(device, form, size, bucket, levels):
    rows = torch.randn(4, size) * torch.tensor([1, 1e-6, 1e-40, 1e6])[:, None]
    rows[0, : size // 2] = 0
    found = quantise_rows(rows.to(device), Packing(form, levels, bucket), PLACES)
    for row, place, coded, restored in zip(rows.numpy(), PLACES, found.on_host(), found.restored, strict=True):
        expected = quantise(row, form, levels, bucket, place)
        assert coded.data.tobytes() == expected.data.tobytes()
        assert np.array_equal(coded.scales, expected.scales)
        assert restored.cpu().numpy().tobytes() == restore(expected, place).tobytes()


@pytest.mark.parametrize("form", FORMS)
def test_quantising_leaves_nothing_on_the_host_and_reads_no_value(form):
    found = quantise_rows(torch.empty(4, 50, device="meta"), Packing(form, 3, 20), PLACES)
    assert all(own.is_meta for own in (found.data, found.scales, found.restored) if own is not None)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("feedback", [True, False])
@pytest.mark.parametrize("kind", ["topk", "randk", "fp16", "bf16", "sign", "qsgd", "dithered"])
def test_a_chunk_sends_and_keeps_the_same_and_its_residuals_stay_tensors(on_device, kind, feedback, device):
    stage = encode.Encode(CODECS.parse({"kind": kind, "feedback": feedback, "decay": 0.3}), [900], 0, is_simulated=True)
    tasks = [Task(1, client, 0, Plan(batch_size=3, steps=2, lr=0.1), 0) for client in range(4)]
    deltas = torch.randn(4, 900).relu() * torch.tensor([1, -1, 1e30, torch.nan])[:, None]
    work = [Work(1, client, 3, 3, 2, 0.1) for client in range(4)]

    def two_rounds(device):
        states, updates = [{}] * 4, Updates(work, torch.ones(4, device=device), {}, DenseDeltas(deltas.to(device)))
        for _ in range(2):
            stage.send(chunk := Outgoing(tasks, Weights(torch.zeros(900), {}), updates, states))
            states = [stage.commit(pending or {}, True) for pending in chunk.pending]
        return chunk.uploads, [state[RESIDUAL] for state in states if state]

    expected, arrays = two_rounds("cpu")
    on_device()
    found, tensors = two_rounds(device)
    assert [own.payload for own in found] == [own.payload for own in expected]
    norms = ([own.residual_norm or -1 for own in uploads] for uploads in (found, expected))
    assert next(norms) == pytest.approx(next(norms), rel=1e-4)
    assert [own.cpu().numpy().tobytes() for own in tensors] == [own.tobytes() for own in arrays]
    assert len(tensors) == 2 * feedback


def assert_same_but_for_rounding_of_norms(found, expected):
    assert (found.path / "model.safetensors").read_bytes() == (expected.path / "model.safetensors").read_bytes()
    assert list(found.tasks()) == list(expected.tasks())
    norms = ([line["residual_norm"] or -1 for line in run.rounds] for run in (found, expected))
    assert next(norms) == pytest.approx(next(norms), rel=1e-4)


@pytest.fixture
def on_device(monkeypatch):
    def switch():
        monkeypatch.setattr(encode, "_ACCELERATORS", ("cpu", "cuda"))
        monkeypatch.setattr(
            device_sums, "on_device", lambda *given, own=device_sums.on_device: calls.append(1) or own(*given)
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
