"""Flower's own simulation: its FedAvg over the Message API, and a Ray actor on each core, which loads the data once.

It runs in a process of its own, so that nothing of Ray is left to slow the next peer.
"""

from __future__ import annotations

import functools
import os
import random
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from peers.client import Client
from peers.job import Job, Stopwatch, Timed
from peers.processes import given_job, hand_back, run_apart

if TYPE_CHECKING:
    from flwr.app import Context, Message

_QUIET = {
    **dict.fromkeys(["FLWR_TELEMETRY_ENABLED", "RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"], "0"),
    **dict.fromkeys(["FLWR_DISABLE_UPDATE_CHECK", "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"], "1"),
    "FLWR_LOG_LEVEL": "ERROR",
}


def run(job: Job) -> Timed:
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        # Without this file, Ray's head asks cloud metadata addresses where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        places = dict.fromkeys(["HOME", "FLWR_HOME", "RAY_TMPDIR"], home)
        return run_apart(job, sys.executable, __name__, home, _QUIET | places)


@functools.cache
def _client() -> Client:
    return Client(given_job())


def _train(message: Message, context: Context) -> Message:
    from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

    client = _client()
    client.model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    samples = client.train(int(context.node_config["partition-id"]))
    content = {"arrays": ArrayRecord(client.model.state_dict()), "metrics": MetricRecord({"num-examples": samples})}
    return Message(RecordDict(content), reply_to=message)


def simulate() -> None:
    from flwr.app import ArrayRecord
    from flwr.clientapp import ClientApp
    from flwr.serverapp import Grid, ServerApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.simulation import run_simulation

    job, server, client = given_job(), ServerApp(), ClientApp()
    clients, cores = len(job.shards), len(os.sched_getaffinity(0))
    client.train()(_train)

    @server.main()
    def _(grid: Grid, context: Context) -> None:
        # Flower draws its cohorts from Python's global generator.
        random.seed(job.seed)
        watch, first = Stopwatch(), ArrayRecord(job.model.state_dict())
        strategy = FedAvg(job.cohort / clients, 0.0, min_train_nodes=job.cohort, min_available_nodes=clients)
        result = strategy.start(grid, first, job.rounds, evaluate_fn=lambda r, _: watch.lap() if r else None)
        # Flower goes on when every task of a round fails, and such a round would look quick.
        if len(result.train_metrics_clientapp) == job.rounds:
            hand_back(Timed(watch.round_s, dict(result.arrays.to_torch_state_dict())))

    resources = {"client_resources": {"num_cpus": 1, "num_gpus": 0.0}, "init_args": {"num_cpus": cores}}
    run_simulation(server, client, clients, backend_config=resources)
