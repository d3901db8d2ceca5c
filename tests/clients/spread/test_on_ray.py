"""Runs on real Ray processes."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import fedplat
from tests.helpers import FEDPLAT, weight_gap
from tests.processes import until
from tests.ray_cluster import ray_cluster

pytestmark = pytest.mark.slow

#: In its hundredth batch, a worker on the node STUCK says so and waits to be killed. A run would refuse a counter of
#: the user's own, so it is kept in a module that is not sent.
NETWORK = """
import pathlib, sys, time
from torch import nn
import layers

HERE, STUCK = pathlib.Path({here!r}), {stuck!r}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(64, 16), nn.Linear(16, 10)

    def forward(self, inputs):
        if "ray" in sys.modules and sys.modules["ray"].get_runtime_context().get_actor_id():
            sys.batches = getattr(sys, "batches", 0) + 1
            if sys.batches == 100 and sys.modules["ray"].get_runtime_context().get_node_id() == STUCK:
                (HERE / "stuck").touch(), time.sleep(600)
        return self.last(layers.activation(self.first(inputs.flatten(1))))
"""
EXPERIMENT = """
rounds = 12
clients_per_round = 8
data = { clients = 12 }
model = { kind = "code/network.py:Net" }
strategy = { preset = "scaffold", codec = { kind = "topk", density = 0.1 } }
engine = { kind = "sequential", device = "cpu", threads = 1 }
output = { report = false }
"""
#: One worker is killed just before it is asked for a partial sum. Before that, Ray's processes all get SIGTERM.
SCRIPT = """
import json, os, sys
import psutil, ray, torch, fedplat
from torch import nn
from fedplat.parts import Aggregator

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
data = [(torch.randn(20, 4), torch.randint(3, (20,))) for _ in range(6)]

def loss(outputs, labels):
    return nn.functional.cross_entropy(outputs, labels) + 0.01 * sum(p.abs().sum() for p in model.parameters())

class Killing(Aggregator):
    def combine(self, context, chunks):
        chunks = list(chunks)
        if context.round == 1 and ray.is_initialized():
            family = psutil.Process().children(recursive=True)
            for process in family:
                process.terminate()
            assert not psutil.wait_procs(family, 3)[0]
        if context.round == 2 and ray.is_initialized():
            os.kill(next(own["Pid"] for own in ray._private.state.actors().values()), 9)
        return sum(chunk.weighted_sum([1 / 6] * len(chunk.work)) for chunk in chunks)

settings = {"rounds": 4, "task": {"loss": loss}, "strategy": {"preset": "fedbn", "aggregator": Killing()}}
settings |= {"output": {"report": False}}
home = os.environ["HOME"]
for name, engine in (("alone", {}), ("spread", {"ray": "local", "ray_workers": 2})):
    fedplat.simulate(settings | {"engine": engine | {"device": "cpu"}}, model=model, data=data, out=name)
print(json.dumps([ray.is_initialized(), os.environ["HOME"] == home]))
"""


def assert_alike(found, expected):
    found, expected = fedplat.load_run(found), fedplat.load_run(expected)
    assert [(own["client"], own["outcome"]) for own in found.tasks()] == [
        (own["client"], own["outcome"]) for own in expected.tasks()
    ]
    assert [line["clock_s"] for line in found.rounds] == [line["clock_s"] for line in expected.rounds]
    assert weight_gap(found, expected) < 1e-5


def test_two_nodes_give_the_same_run_though_it_is_stopped_and_resumed_and_a_node_is_killed():
    with ray_cluster() as nodes:
        Path("code").mkdir()
        Path("code/network.py").write_text(NETWORK.format(here=str(Path.cwd()), stuck=nodes.second))
        Path("code/layers.py").write_text("def activation(values): return values.tanh()")
        Path("experiment.toml").write_text(EXPERIMENT)
        command = [*FEDPLAT, "simulate", "--out", "spread", "--set"]
        options = {"env": nodes.environment, "stderr": subprocess.PIPE, "text": True}
        first = [*command, f"engine.ray={nodes.address}", "experiment.toml"]
        with subprocess.Popen(first, **options) as process:
            try:
                until(lambda: Path("stuck").exists() or process.poll() is not None)
                # The round must end without that node, and be saved.
                process.send_signal(signal.SIGTERM)
                nodes.kill_second()
                notices = process.communicate(timeout=180)[1]
            finally:
                process.kill()
        assert "2 of 2" in notices
        assert "A Ray worker was lost" in notices
        assert "Traceback" not in notices
        assert 1 < len(Path("spread/rounds.jsonl").read_text().splitlines()) < 12
        shutil.copytree("spread", "without")

        nodes.wait_until_noticed()
        refused = subprocess.run([*command, "engine.ray_workers=2", "--resume"], timeout=180, **options)
        assert (refused.returncode, "room for 1" in refused.stderr) == (2, True)
        resumed = subprocess.run([*command, "engine.ray_workers=1", "--resume"], timeout=180, **options)
        assert (resumed.returncode, "1 of 1" in resumed.stderr) == (0, True)
    fedplat.simulate(out="without", resume=True, overrides={"engine.ray": "none"})
    fedplat.simulate("experiment.toml", out="alone")
    assert_alike("spread", "alone")
    assert_alike("without", "alone")


def test_a_script_starts_its_own_ray_and_a_worker_dies_while_it_holds_updates():
    Path("script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [False, True]
    assert "A Ray worker was lost" in done.stderr
    assert_alike("spread", "alone")
    spread, alone = (fedplat.load_run(name).state_dict(client=0)["1.running_mean"] for name in ("spread", "alone"))
    assert spread.allclose(alone, atol=1e-5)
