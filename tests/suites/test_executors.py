"""Suites in worker processes and on Ray."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import fedplat
from tests.helpers import FEDPLAT, assert_same_run
from tests.processes import until
from tests.ray_cluster import ray_cluster

SUITE = """
seeds = [0, 1]
base = { rounds = 4, data = { kind = "synthetic", clients = 6 }, model = "linear", output.checkpoint_every = 1 }
variants = [{ name = "fedavg" }, { name = "mine", set.strategy.optimizer = "mine.py:Mine" }]
"""
MINE = """
from fedplat import parts
import trouble

class Mine(parts.Optimizer):
    def step(self, context, vector, delta):
        print("a user's own output")
        trouble.meet(context)
        return vector + 0.5 * delta
"""


def write_suite(trouble):
    Path("suite.toml").write_text(SUITE)
    Path("mine.py").write_text(MINE)
    head = f"import os, pathlib, sys, time\nHERE = pathlib.Path({str(Path.cwd())!r})\n"
    Path("trouble.py").write_text(f"{head}def meet(context):\n    if not (HERE / 'calm').exists():\n        {trouble}")


def assert_as_in_one_process(folder, monkeypatch):
    Path("calm").touch()
    monkeypatch.setattr("fedplat.suites.run.write_suite_report", lambda comparison: None)
    monkeypatch.delitem(sys.modules, "trouble", raising=False)
    monkeypatch.syspath_prepend(Path.cwd())
    found, expected = fedplat.bench("suite.toml", out=folder, jobs=0), fedplat.bench("suite.toml", out="here", jobs=0)
    assert found.rows == expected.rows
    for run in expected.runs:
        assert_same_run(*(fedplat.load_run(result.path / run["folder"]) for result in (found, expected)))


@pytest.mark.slow
def test_a_crashed_run_is_marked_and_a_killed_suite_resumes(start, monkeypatch):
    write_suite(
        "context.round < 3 or (os._exit(7) if context.seed == 0 else (HERE / 'stuck').touch() or time.sleep(600))"
    )
    process = start("bench", "bench", "suite.toml", "--out", "out", "--jobs", "2")
    until(lambda: Path("stuck").exists() and "[3/4" in Path("bench.log").read_text())
    assert "mine, seed 0: failed: its process ended with status 7." in Path("bench.log").read_text()
    parent = psutil.Process(process.pid)
    workers = parent.children()
    parent.kill()
    until(lambda: not any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers))
    assert_as_in_one_process("out", monkeypatch)


@pytest.mark.slow
def test_ctrl_c_ends_the_workers_with_no_traceback():
    write_suite("(HERE / 'stuck').touch(), time.sleep(600)")
    command = [*FEDPLAT, "bench", "suite.toml", "--out", "out", "--jobs", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            until(lambda: Path("stuck").exists() or process.poll() is not None)
            os.killpg(process.pid, signal.SIGINT)
            # The workers share this pipe, so it closes only when they have ended.
            errors = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert (process.returncode, "Traceback" in errors) == (130, False)
    assert errors.endswith("Interrupted. To go on, run the same command.\n")


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_a_crash_costs_one_run():
    write_suite("context.seed == 0 and os.kill(os.getpid(), 9)")
    Path("script.py").write_text(
        "import json, fedplat\nprint(json.dumps(fedplat.bench('suite.toml', out='out', jobs=1).runs))"
    )
    runs = json.loads(subprocess.check_output([sys.executable, "script.py"]))
    assert [run["status"] for run in runs] == ["finished", "finished", "failed", "finished"]
    assert runs[2]["error"].startswith("its process ended with signal 9, as when memory runs out.")


@pytest.mark.slow
def test_a_users_file_does_not_hide_the_standard_library_from_workers():
    Path("random.py").write_text("raise SystemExit(1)")
    assert fedplat.bench({"base": {"rounds": 1, "model": "linear"}}, jobs=1).runs[0]["status"] == "finished"


@pytest.mark.slow
def test_ray_gives_the_same_numbers_though_a_node_is_killed(monkeypatch):
    with ray_cluster() as nodes:
        write_suite(
            "assert not __file__.startswith(str(HERE)), 'it read the shared disk'\n        "
            f"if sys.modules['ray'].get_runtime_context().get_node_id() == {nodes.second!r}:\n            "
            "(HERE / 'stuck').touch(), time.sleep(600)\n        "
            "while not (HERE / 'stuck').exists(): time.sleep(0.05)"
        )
        command = [*FEDPLAT, "bench", "suite.toml", "--out", "out", "--ray", nodes.address]
        with subprocess.Popen(command, env=nodes.environment) as process:
            try:
                until(lambda: Path("stuck").exists() or process.poll() is not None)
                nodes.kill_second()
                assert (process.wait(120), Path("stuck").exists()) == (0, True)
            finally:
                process.kill()
    assert fedplat.load_suite("out").frame().status.tolist() == ["finished"] * 4
    assert_as_in_one_process("out", monkeypatch)
