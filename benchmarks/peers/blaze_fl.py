"""BlazeFL in its quickest modes: its pool of threads on free-threaded Python, and no pool on one core.

It runs in the environment that `make blazefl` creates. The server is BlazeFL's own FedAvg. Its stock client trainer
knows only plain SGD, and builds a model and a DataLoader for each task, so this one reuses a model for each thread.
"""

from __future__ import annotations

import os
import queue
import sys
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from peers.client import Client
from peers.job import Job, Stopwatch, Timed
from peers.processes import given_job, hand_back, run_apart

PYTHON = Path(os.environ.get("BLAZEFL") or Path(__file__).parents[2] / ".venv-blazefl", "bin", "python").absolute()


def run(job: Job) -> Timed:
    with tempfile.TemporaryDirectory() as folder:
        # PyTorch imports Triton, which would otherwise switch the interpreter's lock back on.
        return run_apart(job, str(PYTHON), __name__, folder, {"PYTHON_GIL": "0"})


def _trainer(job: Job, cores: int) -> Any:
    from blazefl.contrib import FedAvgDownlinkPackage, FedAvgUplinkPackage
    from blazefl.core import ThreadPoolClientTrainer, deserialize_model, serialize_model

    class Trainer(ThreadPoolClientTrainer[FedAvgUplinkPackage, FedAvgDownlinkPackage]):
        def __init__(self) -> None:
            self.num_parallels, self.device, self.cache, self.stop_event = cores, "cpu", [], threading.Event()
            self._idle: queue.SimpleQueue[Client] = queue.SimpleQueue()
            for _ in range(cores):
                self._idle.put(Client(job))

        def worker(self, cid: int, device: str, payload: FedAvgDownlinkPackage, _: object) -> FedAvgUplinkPackage:
            client = self._idle.get()
            try:
                deserialize_model(client.model, payload.model_parameters)
                samples = client.train(cid)
                return FedAvgUplinkPackage(cid, serialize_model(client.model), samples)
            finally:
                self._idle.put(client)

        def local_process(self, payload: FedAvgDownlinkPackage, cid_list: list[int]) -> None:
            if cores > 1:
                super().local_process(payload, cid_list)
            else:
                self.cache += [self.worker(cid, self.device, payload, None) for cid in cid_list]

        def uplink_package(self) -> list[FedAvgUplinkPackage]:
            packages, self.cache = self.cache, []
            return packages

    return Trainer()


def simulate() -> None:
    from blazefl.contrib import FedAvgBaseServerHandler

    job, watch = given_job(), Stopwatch()
    torch.manual_seed(job.seed)
    trainer = _trainer(job, len(os.sched_getaffinity(0)))
    if sys._is_gil_enabled():
        sys.exit("This Python has the interpreter's lock, which would slow BlazeFL. Run make blazefl.")
    server = FedAvgBaseServerHandler(
        model_selector=SimpleNamespace(select_model=lambda _: job.model),
        model_name="",
        dataset=None,
        global_round=job.rounds,
        num_clients=len(job.shards),
        # BlazeFL rounds the cohort's size down.
        sample_ratio=min((job.cohort + 0.5) / len(job.shards), 1),
        device="cpu",
        batch_size=job.batch,
        seed=job.seed,
    )
    while not server.is_stopped():
        trainer.local_process(server.downlink_package(), server.sample_clients())
        for package in trainer.uplink_package():
            server.load(package)
        watch.lap()
    hand_back(Timed(watch.round_s, server.model.state_dict()))
