"""Compares the batched engine with the sequential one."""

import functools

import torch
from hypothesis import strategies as st

from fedplat.clients.algorithms.fedprox import Proximal
from fedplat.clients.engines.batched import native
from fedplat.clients.engines.batched.engine import BatchedEngine
from fedplat.clients.engines.batched.tuning import Tuning
from fedplat.clients.engines.sequential import SequentialEngine
from fedplat.core.weights import Weights
from fedplat.core.work import Work
from tests.helpers import by_client, clients_of, local_training

# (samples, batch size, steps, rate). Among them: one sample, and a batch + 1.
RAGGED = [(11, 6, 5, 0.05), (1, 8, 2, 0.02), (9, 8, 4, 0.03), (21, 7, 2, 0.1), (5, 5, 1, 0.2), (12, 4, 6, 0.04)]
PORTABLE, NATIVE = Tuning(), Tuning("native")
RULES = {
    "plain": {},
    "momentum": {"momentum": 0.9},
    "decay": {"weight_decay": 0.1},
    "proximal": {"objective": Proximal(mu=2.0)},
    "all": {"momentum": 0.5, "weight_decay": 0.05, "objective": Proximal(mu=1.0)},
}
# With a small eps, Adam would turn the rounding in a gradient that should be zero into a full step.
OPTIMIZERS = RULES | {
    "adam": {"optimizer": "adam", "eps": 0.3, "weight_decay": 0.1, "objective": Proximal(mu=0.5)},
    "adamw": {"optimizer": "adamw", "eps": 0.3, "weight_decay": 0.1, "clip_norm": 1.0},
}
PLANS = st.tuples(st.integers(1, 30), st.integers(1, 12), st.integers(1, 7), st.sampled_from([0.03, 0.1]))


@functools.cache
def kernels_of(lanes):
    """Other machines' widths are built quickly, and with their instructions only if this machine has those."""
    own = native.kernels().lanes
    return native.kernels() if lanes == own else native.build(lanes, "-O0", *["-mavx2", "-mfma"] * (lanes == 8 < own))


def work_of(plans):
    return [Work(1, client, *plan) for client, plan in enumerate(plans)]


def assert_engines_agree(module, plans, data, tolerance=2e-5, tunings=(PORTABLE, NATIVE), **settings):
    local, cost = local_training(module, clients_of([plan[0] for plan in plans], **data), **settings)
    start, work = local.layout.read(module), work_of(plans)
    weights = Weights(start.vector.to(local.device), {k: v.to(local.device) for k, v in start.buffers.items()})
    expected = by_client(SequentialEngine(local).train(work, weights))
    for tuning in tunings if local.device.type == "cpu" else [Tuning()]:
        found = list(BatchedEngine(local, cost, tuning).train(work, weights))
        torch.testing.assert_close(by_client(found), expected, rtol=1e-3, atol=tolerance)
    for chunk in found:
        shares = [1.0 + one.client for one in chunk.work]
        total = sum(share * expected[one.client][0] for share, one in zip(shares, chunk.work, strict=True))
        torch.testing.assert_close(chunk.weighted_sum(shares), total, rtol=1e-3, atol=10 * tolerance)
        assert chunk.finite().all()
    assert max(delta.abs().max() for delta, _, _ in expected.values()) > 100 * tolerance
    return local, cost, found
