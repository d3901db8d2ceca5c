"""The simulators that are timed do the same work, and the figures about them are right."""

import importlib.util
import statistics
from pathlib import Path

import pytest
import torch

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
NETWORK = """
from torch import nn

def normed():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 10))
"""
RULES = {
    "momentum": {"train.momentum": 0.9, "train.weight_decay": 0.05},
    "adam": {"train.optimizer": "adam", "train.lr": 0.01, "train.eps": 1e-4, "train.clip_norm": 0.5},
}


@pytest.fixture(autouse=True)
def _importable(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


def is_installed(peer):
    if peer == "blaze_fl":
        return importlib.import_module("peers.blaze_fl").PYTHON.exists()
    return peer != "pfl_research" or importlib.util.find_spec("pfl")


@pytest.mark.parametrize(
    ("peer", "rule", "form"),
    [
        *(("plain_loop", rule, form) for rule in RULES for form in ("single", "foreach", "fused")),
        *(
            pytest.param(peer, "adam", "fused", marks=pytest.mark.slow)
            for peer in ("pfl_research", "flower_simulation", "blaze_fl")
        ),
    ],
)
def test_a_peer_gives_fedplats_weights_and_statistics(peer, rule, form):
    """All clients take part with one batch each, so that no simulator's own draws matter."""
    from peers.client import with_optimizer_form
    from peers.workload import Workload

    if not is_installed(peer):
        pytest.skip("needs the extra `peers` and `make blazefl`")
    Path("peer_network.py").write_text(NETWORK)
    settings = {"rounds": 3, "clients_per_round": 3, "model.kind": "peer_network.py:normed", "train.batch_size": 2000}
    data = {"data": {"kind": "digits", "clients": 3, "partition": "skewed"}}
    workload = Workload(settings | data | RULES[rule])
    ours = workload.run_fedplat(1)
    theirs = importlib.import_module(f"peers.{peer}").run(with_optimizer_form(workload.job(), form))
    assert len(theirs.round_s) == len(ours.round_s) == 1
    for timed in (ours, theirs):
        del timed.weights["2.num_batches_tracked"]
    torch.testing.assert_close(dict(theirs.weights), ours.weights, rtol=1e-3, atol=1e-5)


# The multiplications of a forward pass over 28 rows, without those of the first layer.
LSTM = 28 * 4 * 128 * ((64 + 128) + (128 + 128)) + 128 * 10
TRANSFORMER = 2 * 28 * (4 * 64 * 64 + 2 * 28 * 64 + 2 * 64 * 128) + 64 * 10


@pytest.mark.parametrize(("name", "products"), [("Lstm", LSTM), ("Transformer", TRANSFORMER)])
def test_the_limit_counts_recurrent_layers_and_attention(name, products):
    from peers.rows import COMMON_FILE
    from peers.workload import Workload

    from tests.helpers import write_idx_folder

    write_idx_folder(Path("images"), train=6000, side=28, gzipped=False)
    workload = Workload({"data.path": "images", "model.kind": f"{BENCHMARKS}/common_networks.py:{name}"}, COMMON_FILE)
    # A product has two gradients, but an image needs none, and neither does an LSTM's first state.
    sample_flops = 2 * (3 * products + 2 * 28 * 28 * 64)
    assert workload.round_flops == pytest.approx(20 * 60 * sample_flops, rel=0.01)


def result_of(round_s):
    from peers.results import Result, Runner

    times = {Runner(*runner): [seconds, seconds, 100] for runner, seconds in round_s.items()}
    return Result(round_flops=5e9, round_s=times, rates={1: [1e10], 2: [1.8e10]})


def test_the_summary_compares_on_the_same_cores():
    from peers.results import summarise

    ahead = result_of({("fedplat", 1): 1, ("loop", 1): 2, ("fedplat", 2): 0.5, ("flower", 2): 3})
    behind = result_of({("fedplat", 1): 1, ("loop", 1): 8, ("fedplat", 2): 0.8, ("flower", 2): 0.6})
    assert ahead.ratios == {"loop on 1": 2, "flower on 2": 6, "the limit": 4, "second core": 2, "in products": 1.8}
    assert "ahead of every peer" in summarise({"a": ahead})
    *_, means, verdict = summarise({"a": ahead, "b": behind}).splitlines()
    assert means.split()[2:5] == ["4.00x", f"{statistics.geometric_mean([6, 0.75]):.2f}x", "8.00x"]
    assert verdict == "fedplat is not ahead of flower on 2 with b (0.75x)."


@pytest.mark.parametrize(("others", "agree"), [([0.53, 0.56, 0.74], True), ([0.45, 0.54, 0.65], False)])
def test_accuracies_agree_within_the_seeds_noise(others, agree):
    from peers.results import LOOP, OURS, Result

    assert Result(accuracies={OURS: [0.5, 0.6, 0.7], LOOP: others}).accuracies_agree == agree
