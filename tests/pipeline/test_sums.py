"""A chunk is encoded as its clients would encode one by one, on any number of threads and with no matrix of deltas."""

import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn

from fedplat.clients.engines.base import no_starts
from fedplat.clients.engines.batched import codec_loops, mlp_kernel
from fedplat.clients.engines.batched.engine import BatchedEngine
from fedplat.clients.engines.batched.parameters import JoinedDeltas
from fedplat.clients.engines.batched.tuning import Tuning
from fedplat.compression.registry import CODECS
from fedplat.core.messages import Plan, Task
from fedplat.pipeline.base import Outgoing
from fedplat.pipeline.encode import Encode
from fedplat.pipeline.error_feedback import RESIDUAL, ErrorFeedback
from fedplat.pipeline.vector_pool import VectorPool
from tests.engines import local_training, work_of
from tests.helpers import clients_of

CASES = [
    {"kind": "topk", "density": 0.05},
    {"kind": "topk", "density": 0.2, "values": "dithered", "decay": 0.3},
    {"kind": "sage"},
    {"kind": "sign"},
]


def trained(workers):
    module, sizes = (
        nn.Sequential(nn.Linear(4, 200), nn.ReLU(), nn.Linear(200, 170), nn.ReLU(), nn.Linear(170, 3)),
        [9, 4, 7, 8],
    )
    local, cost = local_training(module, clients_of(sizes))
    engine, start = BatchedEngine(local, cost, Tuning("native", workers=workers)), local.layout.read(module)
    (updates,) = engine.train(work_of([(size, 3, 2, 0.1) for size in sizes]), start, no_starts)
    return local.layout, start, updates


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("settings", CASES, ids=str)
def test_a_chunk_sends_and_keeps_what_each_client_would(settings, workers, monkeypatch):
    (layout, start, updates), codec = trained(workers), CODECS.parse(settings)
    deltas, alone = updates.deltas().numpy(), ErrorFeedback(codec, layout.sizes)
    for kind in (JoinedDeltas, mlp_kernel._FactoredDeltas):
        monkeypatch.delattr(kind, "dense")
    stage = Encode(codec, layout.sizes, 0, codec_loops.quickest(), is_simulated=True)
    tasks, states = (
        [Task(1, work.client, 0, Plan(batch_size=3, steps=2, lr=0.1), 0) for work in updates.work],
        [{}] * len(deltas),
    )
    for _ in range(2):
        stage.send(chunk := Outgoing(tasks, start, updates, list(states)))
        drafts = list(map(alone.compress, deltas, states, map(stage.place, tasks)))
        states = [stage.commit(pending, True) for pending in chunk.pending]
        for upload, state, draft in zip(chunk.uploads, states, drafts, strict=True):
            assert (upload.payload, upload.residual_norm) == (draft.message, draft.residual_norm)
            assert state[RESIDUAL].tobytes() == alone.commit(draft.pending, True)[RESIDUAL].tobytes()


def test_a_delta_that_is_formed_alone_is_its_share_of_the_sum():
    updates = trained(1)[2]
    torch.testing.assert_close(updates.deltas(), torch.stack([updates.weighted_sum(row) for row in torch.eye(4)]))


@pytest.mark.parametrize("side_by_side", [True, False])
def test_parts_go_to_the_engines_threads_only_if_they_may(side_by_side):
    parts = trained(2)[2].map_parts(lambda rows, part: (rows, len(part.work), threading.get_ident()), side_by_side)
    assert [part[:2] for part in parts] == [(range(2), 2), (range(2, 4), 2)]
    assert all((thread != threading.get_ident()) == side_by_side for *_, thread in parts)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the pool leaves it to NumPy")
def test_a_vector_is_used_again_only_once_nothing_shares_its_memory():
    pool = VectorPool(500_001)
    vectors = [pool.empty() for _ in range(9)]
    for number, vector in enumerate(vectors):
        vector[:] = number
    assert [np.unique(vector[::1000]).tolist() for vector in vectors] == [[number] for number in range(9)]
    address, tensor = vectors[0].ctypes.data, torch.from_numpy(vectors.pop(0)[5:][::2])
    vectors.append(pool.empty())
    assert vectors[-1].ctypes.data != address
    del tensor
    assert pool.empty().ctypes.data == address
