"""Flower's own simulation: its FedAvg over the Message API, and a Ray actor on each core, which loads the data once.

It runs in a process of its own, so that nothing of Ray is left to slow the next peer.
"""

from __future__ import annotations

import functools
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.nn import functional

from peers.workload import Stopwatch, Timed, Workload

if TYPE_CHECKING:
    from flwr.app import Context, Message

_QUIET = {
    **dict.fromkeys(["FLWR_TELEMETRY_ENABLED", "RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"], "0"),
    **dict.fromkeys(["FLWR_DISABLE_UPDATE_CHECK", "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"], "1"),
    "FLWR_LOG_LEVEL": "ERROR",
    "OMP_NUM_THREADS": "1",
}


def run(workload: Workload) -> Timed:
    from fedplat.core.files import cache_folder

    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        # Without this file, Ray's head asks cloud metadata addresses where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        places = dict.fromkeys(["HOME", "FLWR_HOME", "RAY_TMPDIR"], home) | {"FEDPLAT_CACHE": str(cache_folder())}
        environment = os.environ | _QUIET | places | {"WORKLOAD": json.dumps(workload.overrides)}
        program = "from peers.flower_simulation import simulate; simulate()"
        done = subprocess.run(
            [sys.executable, "-c", program], env=environment, cwd=Path(__file__).parents[1], capture_output=True
        )
        if not (result := Path(home, "timed.json")).exists():
            sys.exit(done.stderr.decode())
        return Timed(*json.loads(result.read_text()))


@functools.cache
def _loaded() -> tuple[Workload, torch.nn.Module, torch.optim.Optimizer]:
    workload = Workload(json.loads(os.environ["WORKLOAD"]))
    return workload, (model := workload.model()), torch.optim.SGD(model.parameters(), lr=workload.lr)


def _train(message: Message, context: Context) -> Message:
    from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

    workload, model, optimizer = _loaded()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    inputs, labels = workload.shards[int(context.node_config["partition-id"])]
    for batch in torch.randperm(len(labels)).split(workload.batch):
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
        optimizer.step()
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(labels)})}
    return Message(RecordDict(content), reply_to=message)


def simulate() -> None:
    from flwr.app import ArrayRecord
    from flwr.clientapp import ClientApp
    from flwr.serverapp import Grid, ServerApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.simulation import run_simulation

    (workload, model, _), server, client = _loaded(), ServerApp(), ClientApp()
    clients, cores = len(workload.shards), len(os.sched_getaffinity(0))
    client.train()(_train)

    @server.main()
    def _(grid: Grid, context: Context) -> None:
        # Flower draws its cohorts from Python's global generator.
        random.seed(workload.seed)
        watch, strategy = Stopwatch(), FedAvg(workload.cohort / clients, 0.0, min_available_nodes=clients)
        result = strategy.start(
            grid, ArrayRecord(model.state_dict()), workload.rounds, evaluate_fn=lambda r, _: watch.lap() if r else None
        )
        model.load_state_dict(result.arrays.to_torch_state_dict())
        Path.home().joinpath("timed.json").write_text(json.dumps(Timed(watch.round_s, workload.accuracy(model))))

    resources = {"client_resources": {"num_cpus": 1, "num_gpus": 0.0}, "init_args": {"num_cpus": cores}}
    run_simulation(server, client, clients, backend_config=resources)
