import errno
import itertools
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fedplat
from fedplat.server.checkpoint import Checkpoint
from tests import zoo
from tests.helpers import assert_same_run, clients_of, contents, write_idx_folder

STATEFUL = {
    "rounds": 7,
    "clients_per_round": 5,
    "data.partition": "dirichlet",
    "train": {"momentum": 0.5, "lr_decay": 0.9},
    "fleet.preset": "phones",
    "strategy": {"preset": "amble", "optimizer.momentum": 0.5},
    "evaluate": {"every": 2, "target_accuracy": 0.3},
}


class Crash(BaseException):
    pass


@pytest.mark.parametrize("engine", ["batched", "sequential"])
@pytest.mark.parametrize("every", [0, 1, 2])
def test_extending_a_finished_run(simulate, engine, every):
    def build():
        module = nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.BatchNorm1d(9), nn.Dropout(0.1), nn.Linear(9, 10))
        module[1].bias.requires_grad_(False)
        return module

    settings, module = STATEFUL | {"engine.kind": engine, "evaluate.every": every}, build()
    short = simulate(settings | {"rounds": 3}, model=module)
    # A new process would build its module with other random weights, frozen ones too.
    assert_same_run(simulate(settings, model=build(), out=short.path, resume=True), simulate(settings, model=module))


class Projected(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 10))
        self.register_buffer("projection", torch.randn(64, 8), persistent=False)

    def forward(self, x):
        return self.layer(x.flatten(1) @ self.projection)


def test_state_that_does_not_travel_is_resumed_too(simulate):
    module = Projected()
    short = simulate({"rounds": 1}, model=module)
    assert_same_run(simulate(model=Projected(), out=short.path, resume=True), simulate(model=module))


def test_a_resume_keeps_its_engine_unless_the_other_is_named(simulate):
    out = simulate({"rounds": 1, "engine.kind": "sequential"}).path
    assert simulate({"rounds": 2}, out=out, resume=True).summary["engine"] == "sequential"
    assert simulate({"engine.kind": "batched"}, out=out, resume=True).summary["engine"] == "batched"


@pytest.mark.parametrize("more", [{}, {"strategy.codec": "topk", "clients_per_round": 2, "engine.feedback_mb": 0.004}])
def test_a_crash_at_every_write(simulate, tmp_path, monkeypatch, more):
    settings = STATEFUL | {"rounds": 5, "output.checkpoint_every": 2} | more
    expected, real_fsync = simulate(settings), os.fsync
    for fatal in itertools.count():
        calls, out = itertools.count(), tmp_path / f"crash-{fatal}"

        def fsync(descriptor, calls=calls, fatal=fatal):
            if next(calls) == fatal:
                raise Crash
            real_fsync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            try:
                simulate(settings, out=out)
            except Crash:
                pass
            else:
                break
        assert_same_run(simulate(settings, out=out, resume=True), expected)
    assert fatal > 10


def test_records_past_the_checkpoint_and_torn_lines_are_cut(simulate):
    short, expected = simulate(STATEFUL | {"rounds": 3}), simulate(STATEFUL)
    for name in ("rounds.jsonl", "tasks.csv"):
        (short.path / name).write_bytes((expected.path / name).read_bytes()[:-25])
    assert_same_run(simulate(STATEFUL, out=short.path, resume=True), expected)


def test_ctrl_c_saves_the_round(simulate, tmp_path):
    out, before = tmp_path / "out", signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            simulate(STATEFUL, out=out, on_round=lambda info: info.round == 3 and signal.raise_signal(signal.SIGINT))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    summary = fedplat.load_run(out).summary
    assert (summary["status"], summary["rounds"]) == ("unfinished", 3)
    rounds = []
    assert_same_run(
        simulate(STATEFUL, out=out, resume=True, on_round=lambda r: rounds.append(r.round)), simulate(STATEFUL)
    )
    assert rounds == [4, 5, 6, 7]


def test_a_callbacks_error_is_its_own_and_loses_nothing(simulate, tmp_path):
    with pytest.raises(ZeroDivisionError):
        simulate(STATEFUL, out=tmp_path / "out", on_round=lambda info: 1 / (info.round - 4))
    assert Checkpoint.load(tmp_path / "out" / "checkpoint.safetensors", torch.device("cpu")).round == 4


def test_a_full_disk_leaves_the_last_checkpoint_whole(simulate, monkeypatch):
    short, real_open = simulate(STATEFUL | {"rounds": 3}), Path.open
    checkpoint = (short.path / "checkpoint.safetensors").read_bytes()

    def half_written(path, mode="r", *args, **kwargs):
        file = real_open(path, mode, *args, **kwargs)
        if "checkpoint" in path.name and "w" in mode:
            with file:
                file.write(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return file

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", half_written)
        with pytest.raises(fedplat.RunError, match=r"No space left.*--resume"):
            simulate(STATEFUL, out=short.path, resume=True)
    assert [content for name, content in contents(short.path).items() if "checkpoint" in name] == [checkpoint]
    assert_same_run(simulate(STATEFUL, out=short.path, resume=True), simulate(STATEFUL))


def test_resuming_a_finished_run_changes_nothing(simulate):
    run = simulate(STATEFUL)
    before = contents(run.path)
    fedplat.simulate(out=run.path, resume=True)
    assert contents(run.path) == before


def test_going_on_past_a_target(simulate):
    stopped = simulate(STATEFUL | {"evaluate.stop_at_target": True})
    assert stopped.summary["rounds"] < 7
    assert_same_run(simulate(STATEFUL, out=stopped.path, resume=True), simulate(STATEFUL))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train.lr": 0.3}, r"another experiment: train\.lr was 0\.1 and is now 0\.3"),
        ({"seed": 1}, "another experiment: seed"),
        ({"data.clients": 13}, r"another experiment: data\.clients"),
        ({"model.kind": "mlp"}, r"another experiment: model\.kind"),
        ({"strategy.preset": "amble"}, r"another experiment: strategy\.planner\.kind"),
        ({"fleet.slowdowns": [{"round": 9}]}, "another experiment: the fleet differs"),
        ({"rounds": 2}, "rounds: found 2.*already run 3"),
    ],
)
def test_another_experiment_is_refused_and_nothing_is_lost(simulate, change, message):
    run = simulate()
    before = contents(run.path)
    with pytest.raises(fedplat.InputError, match=message):
        simulate(change, out=run.path, resume=True)
    assert contents(run.path) == before


def test_other_data_or_another_module_is_refused(simulate):
    arguments = {"model": zoo.around(nn.ReLU()), "data": clients_of([5, 5], **zoo.VECTOR)}
    out = simulate(**arguments).path
    for what, other in (("data", clients_of([5, 5], seed=1, **zoo.VECTOR)), ("model", zoo.around(nn.Tanh()))):
        with pytest.raises(fedplat.InputError, match=f"the {what} differs"):
            simulate(**arguments | {what: other}, out=out, resume=True)


def test_the_data_and_the_run_may_move(simulate, tmp_path):
    write_idx_folder(tmp_path / "here")
    short = simulate({"data": {"kind": "mnist", "path": "here"}, "model": "lenet", "rounds": 1})
    shutil.move("here", "there")
    shutil.move(short.path, "moved")
    settings = {"data": {"kind": "mnist", "path": "there"}, "model": "lenet"}
    assert_same_run(simulate(settings, out="moved", resume=True), simulate(settings))


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "rounds.jsonl", "tasks.csv"])
def test_a_truncated_file_is_named(simulate, name):
    run = simulate()
    (run.path / name).write_bytes((run.path / name).read_bytes()[:-40])
    with pytest.raises(fedplat.InputError, match=name):
        simulate(out=run.path, resume=True)


def test_a_flipped_bit_and_a_newer_format_are_refused(simulate):
    run = simulate()
    path = run.path / "checkpoint.safetensors"
    whole = path.read_bytes()
    for content, message in (
        (whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:], "checksum"),
        (whole.replace(b'"format":"2"', b'"format":"3"'), "Upgrade fedplat"),
    ):
        path.write_bytes(content)
        with pytest.raises(fedplat.InputError, match=message):
            simulate(out=run.path, resume=True)


def test_results_outlive_their_deleted_checkpoint(simulate):
    run = simulate()
    (run.path / "checkpoint.safetensors").unlink()
    (run.path / "summary.json").unlink()
    for change, message in (({"seed": 1}, "another experiment"), ({"rounds": 1}, "already run 3")):
        with pytest.raises(fedplat.InputError, match=message):
            simulate(change, out=run.path, resume=True)
    assert_same_run(simulate(out=run.path, resume=True), simulate())


def test_any_plain_state_comes_back_as_it_was(tmp_path):
    plain = {7: (0.1 + 0.2, None), "x": [True, float("inf"), {"dict": "y"}], (1, 2): np.float32(0.1), "big": 2**70}
    arrays = {
        "array": np.arange(6, dtype=np.uint8).reshape(2, 3)[:, ::-1],
        "tensor": torch.eye(2).bfloat16().T,
        "empty": torch.zeros(0),
    }
    Checkpoint(1, 1, 1, "batched", None, {}, 0, {}, {"plain": plain, "arrays": arrays}).save(tmp_path / "c")
    parts = Checkpoint.load(tmp_path / "c", torch.device("cpu")).parts
    assert repr(parts["plain"]) == repr(plain)
    assert repr(parts["arrays"]) == repr(arrays)


def test_a_folder_is_never_overwritten(simulate, tmp_path):
    run = simulate()
    before = contents(run.path)
    with pytest.raises(fedplat.InputError, match=r"already holds a run.*--resume"):
        simulate(out=run.path)
    assert contents(run.path) == before
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "experiment.toml").write_text("rounds = 2  # my notes")
    for resume in (False, True):
        with pytest.raises(fedplat.InputError, match="not fedplat's"):
            simulate(out=tmp_path / "mine", resume=resume)
        with pytest.raises(fedplat.InputError, match="is a file"):
            simulate(out=tmp_path / "mine" / "experiment.toml", resume=resume)
    assert [path.read_text() for path in (tmp_path / "mine").iterdir()] == ["rounds = 2  # my notes"]


def test_default_folders_are_numbered_and_the_latest_is_resumed(simulate):
    assert [simulate(out=None).path for _ in range(2)] == [Path("runs/experiment"), Path("runs/experiment-2")]
    assert simulate({"rounds": 4}, out=None, resume=True).path == Path("runs/experiment-2")


def test_a_users_own_files_and_folders_stay(simulate, tmp_path):
    run = simulate()
    (run.path / "report.html").write_text("mine")
    (tmp_path / "empty").mkdir()
    for change, out in (({}, run.path), ({"model": "lenet"}, "empty"), ({}, "x" * 300)):
        with pytest.raises(fedplat.InputError):
            simulate(change, out=out, resume=True)
    assert (run.path / "report.html").read_text() == "mine"
    assert list((tmp_path / "empty").iterdir()) == []
