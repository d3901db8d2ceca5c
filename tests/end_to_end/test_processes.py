"""Real processes and real signals."""

import os
import signal
from pathlib import Path

import pytest

import fedplat
from tests.helpers import assert_same_run
from tests.processes import until

EXPERIMENT = """
rounds = 130
clients_per_round = 8
data = { kind = "synthetic", clients = 40, max_samples = 60 }
model = "linear"
train.lr = 0.01
fleet = "phones"
strategy = { preset = "amble", optimizer.momentum = 0.5 }
evaluate.every = 7
engine = { threads = 1, device = "cpu" }
output.report = false
"""
# A shell starts background jobs with Ctrl-C ignored.
CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    (folder / "e.toml").write_text(EXPERIMENT)
    return fedplat.simulate(folder / "e.toml", out=folder / "out")


@pytest.fixture
def running(start):
    """A simulation that has done so many rounds."""

    def run(rounds, *options):
        Path("e.toml").write_text(EXPERIMENT)
        process = start("run", "simulate", "e.toml", "--out", "out", "--resume", *options, prelude=CTRL_C)
        lines = Path("out/rounds.jsonl")
        until(lambda: lines.exists() and lines.read_bytes().count(b"\n") >= rounds, lambda: process.log)
        return process

    return run


@pytest.mark.slow
def test_kill_9_again_and_again(expected, running):
    for rounds, options in ((10, []), (40, ["--set", "output.checkpoint_every=1"]), (70, [])):
        (process := running(rounds, *options)).kill()
        assert process.status() == -signal.SIGKILL
    assert_same_run(fedplat.simulate("e.toml", out="out", resume=True), expected)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_exits_130_and_loses_no_round(expected, running, number):
    os.kill((process := running(20)).pid, number)
    assert process.status() == 130
    assert [line for line in process.log.splitlines() if not line.startswith("round ")] == [
        "out has no checkpoint, so the run starts from round 1.",
        "Interrupted. To go on: fedplat simulate --resume --out out",
    ]
    done, rounds = len(fedplat.load_run("out").rounds), []
    assert_same_run(fedplat.simulate(out="out", resume=True, on_round=lambda info: rounds.append(info.round)), expected)
    assert rounds[0] == done + 1


@pytest.mark.slow
def test_two_processes_cannot_write_one_folder(expected, running):
    os.kill((process := running(5)).pid, signal.SIGSTOP)
    with pytest.raises(fedplat.InputError, match="another process"):
        fedplat.simulate("e.toml", out="out", resume=True)
    os.kill(process.pid, signal.SIGCONT)
    assert process.status() == 0
    assert_same_run(fedplat.load_run("out"), expected)


def test_a_disk_that_takes_no_more(expected, start):
    Path("e.toml").write_text(EXPERIMENT)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))"
    process = start("run", "simulate", "e.toml", "--out", "out", prelude=limit)
    assert (process.status(), "could not write to out" in process.log) == (1, True)
    assert_same_run(fedplat.simulate(out="out", resume=True), expected)
