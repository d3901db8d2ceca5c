import shutil
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedplat.clients.state.spilling import SpillingStore
from fedplat.core.errors import RunError


def state(value, size=10):
    return {"residual": np.full(size, value, np.float32)}


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("*/*")}


@given(
    st.sampled_from([0, 100, 10**6]),
    st.lists(
        st.sets(st.sampled_from([0, 1, 2, 5000])) | st.sampled_from(["save", "crash", "torn", "clear"]), max_size=25
    ),
)
def test_a_resume_finds_what_the_last_checkpoint_saw(tmp_path_factory, budget, script):
    folder = tmp_path_factory.mktemp("store") / "feedback"
    store, round, truth, saved = SpillingStore(folder, budget, 0, {}), 0, {}, (0, {}, {})
    for step in script:
        if step == "save":
            with store.checkpointing() as kept:
                saved = round, kept, dict(truth)
            assert len(files(folder)) == len(truth)
        elif step == "torn":
            with pytest.raises(OSError, match="full"), store.checkpointing():
                raise OSError("full")
        elif step == "clear":
            store.forget_until(round)
            truth = {}
        elif step != "crash":
            round += 1
            for client in step:
                store.put_pending(client, state(round + client))
            for client in step:
                store.keep(client, round, store.take_pending(client))
                truth[client] = round + client
        if step in ("crash", "torn"):
            store, round, truth = SpillingStore(folder, budget, *saved[:2]), saved[0], dict(saved[2])
            store.reopen()
        assert {c: store.kept(c)["residual"][0] for c in (0, 1, 2, 5000) if store.kept(c)} == truth
    shutil.rmtree(folder, ignore_errors=True)


def test_memory_follows_the_budget_and_a_checkpoint_the_cohort(tmp_path):
    store = SpillingStore(tmp_path / "feedback", 500_000, 0, {})
    store.keep(0, 1, state(0, 200_000))
    tracemalloc.start()
    for client in range(100):
        store.keep(client, 2, state(client, 25_000))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 700_000
    with store.checkpointing():
        before = files(tmp_path / "feedback")
    store.keep(7, 3, state(1))
    with store.checkpointing() as saved:
        assert [path.name for path, _ in files(tmp_path / "feedback").items() - before.items()] == ["7-3.safetensors"]
    assert len(repr(saved)) < 50


def test_a_damaged_file_is_named(tmp_path):
    store = SpillingStore(tmp_path / "feedback", 0, 0, {})
    store.keep(3, 1, state(1))
    (path,) = files(tmp_path / "feedback")
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(RunError, match=r"3-1\.safetensors is damaged"):
        store.kept(3)
