"""Real processes and real signals."""

import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest

import fedplat
from tests.helpers import FEDPLAT, assert_same_run, command

EXPERIMENT = """
rounds = 250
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


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    (folder / "e.toml").write_text(EXPERIMENT)
    return fedplat.simulate(folder / "e.toml", out=folder / "out")


def start_and_wait_for(rounds, *options):
    Path("e.toml").write_text(EXPERIMENT)
    process = subprocess.Popen(
        [*FEDPLAT, "simulate", "e.toml", "--out", "out", "--resume", *options],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts background jobs with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    lines, deadline = Path("out/rounds.jsonl"), time.monotonic() + 120
    while not (lines.exists() and lines.read_bytes().count(b"\n") >= rounds):
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return process


def test_kill_9_again_and_again(expected):
    for rounds, options in ((10, []), (40, ["--set", "output.checkpoint_every=1"]), (70, [])):
        with start_and_wait_for(rounds, *options) as process:
            process.kill()
            assert process.wait() == -signal.SIGKILL
    assert_same_run(fedplat.simulate("e.toml", out="out", resume=True), expected)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_exits_130_and_loses_no_round(expected, number):
    with start_and_wait_for(20) as process:
        process.send_signal(number)
        assert process.wait() == 130
        assert process.stderr.read().splitlines() == [
            "out has no checkpoint, so the run starts from round 1.",
            "Interrupted. To go on: fedplat simulate --resume --out out",
        ]
    done, rounds = len(fedplat.load_run("out").rounds), []
    assert_same_run(fedplat.simulate(out="out", resume=True, on_round=lambda info: rounds.append(info.round)), expected)
    assert rounds[0] == done + 1


def test_two_processes_cannot_write_one_folder(expected):
    with start_and_wait_for(5) as process:
        process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(fedplat.InputError, match="another process"):
                fedplat.simulate("e.toml", out="out", resume=True)
        finally:
            process.send_signal(signal.SIGCONT)
        assert process.wait() == 0
    assert_same_run(fedplat.load_run("out"), expected)


def test_a_disk_that_takes_no_more(expected):
    Path("e.toml").write_text(EXPERIMENT)
    result = command(
        "simulate",
        "e.toml",
        "--out",
        "out",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000)),
    )
    assert (result.returncode, "could not write to out" in result.stderr, "Traceback" in result.stderr) == (
        1,
        True,
        False,
    )
    assert_same_run(fedplat.simulate(out="out", resume=True), expected)
