"""The processor time of one secure sum, on a client and on the server, in fedplat and in Flower's SecAgg+.

    python benchmarks/secure_cost.py

Both run in this process on one thread, with the same updates, neighbours, threshold and dropouts. Clients drop out once
they have shared their secrets, which costs the server most. No training and no network is timed. Each side's mean is
checked against the true one.
"""

from __future__ import annotations

import argparse
import copy
import logging
import os
import time
from collections import defaultdict
from contextlib import contextmanager
from statistics import fmean
from types import SimpleNamespace

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"

import numpy as np
import torch

from fedplat.core.context import Context
from fedplat.core.messages import Plan, Reply, Task
from fedplat.core.updates import Updates
from fedplat.core.weights import Layout, Weights
from fedplat.core.work import Training
from fedplat.pipeline.base import Outgoing
from fedplat.secure.grid import grid_of
from fedplat.secure.identities import simulated_trust
from fedplat.secure.mean_code import MeanCode
from fedplat.secure.protocol.graph import Tolerance, degree_and_threshold
from fedplat.secure.protocol.messages import Step
from fedplat.secure.settings import Masks
from fedplat.secure.stage import SecureSum
from fedplat.strategies.aggregators import Mean

SERVER, NETWORK, SAMPLES = -1, -2, 60


class Costs:
    def __init__(self) -> None:
        self.seconds, self.sent = defaultdict(float), defaultdict(int)

    @contextmanager
    def of(self, who: int):
        # Each side is a process of its own in a deployment, and so draws the shared numbers itself.
        grid_of.cache_clear()
        start = time.process_time()
        yield
        self.seconds[who] += time.process_time() - start


def with_fedplat(deltas: np.ndarray, leavers: set[int], tolerance: Tolerance, state: dict, round: int):
    costs, size = Costs(), deltas.shape[1]
    code = MeanCode(Masks(planned=False), Layout({"all": (size,)}, (), 0), 0, 0, Mean())
    stage, model = SecureSum(code, tolerance, b"", False, simulated_trust(3)), Weights(torch.zeros(size), {})
    tasks = [Task(round, client, 0, Plan(batch_size=10, steps=6, lr=0.1), 0) for client in range(len(deltas))]
    pending, replies = {}, []

    def reply(task: Task, upload) -> Reply:
        costs.sent[task.client] += len(upload.payload)
        untimed = dict.fromkeys(("at_s", "download_s", "probe_s", "compute_s", "upload_s", "up_bytes"), 0)
        return Reply(task=task, work=task.work(SAMPLES, 10, 6), upload=upload, **untimed)

    with costs.of(SERVER):
        receiver = stage.receiver(Context(round, 0, Training(), None, state), model)
        receiver.prepare(tasks)
    for task, delta in zip(tasks, deltas, strict=True):
        updates = Updates.of_one(task.work(SAMPLES, 10, 6), 1.0, Weights(torch.from_numpy(delta), {}))
        with costs.of(task.client):
            stage.send(chunk := Outgoing([task], model, updates, [{}]))
        pending[task.client] = chunk.pending[0]
        replies.append(reply(task, chunk.uploads[0]))
    for step in range(1, len(Step) + 1):
        with costs.of(SERVER):
            requests, replies = receiver.requests(replies), []
        for client in requests.keys() - (leavers if step == Step.MASKED else set()):
            task = tasks[client].follow_up(step, stage.name, requests[client], 0.0)
            with costs.of(client):
                upload, pending[client] = stage.answer(task, pending[client])
            replies.append(reply(task, upload))
    with costs.of(SERVER):
        (chunk,) = receiver.updates(())
        mean = chunk.weighted_sum([1 / len(chunk.work)] * len(chunk.work))
    return costs, mean.numpy()


def with_flower(deltas: np.ndarray, leavers: set[int], degree: int, threshold: int):
    from flwr.app import Context, Message, RecordDict
    from flwr.client import NumPyClient
    from flwr.client.mod import secaggplus_mod
    from flwr.clientapp import ClientApp
    from flwr.common import ndarrays_to_parameters
    from flwr.server import LegacyContext, ServerConfig
    from flwr.server.strategy import FedAvg
    from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
    from flwr.supercore.task_identity import TaskIdentity

    logging.getLogger("flwr").setLevel(logging.ERROR)
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    costs, nodes = Costs(), {10 + client: client for client in range(len(deltas))}
    contexts = {node: Context(1, node, {}, RecordDict(), {}) for node in nodes}

    class Fixed(NumPyClient):
        def __init__(self, context: Context) -> None:
            self.delta = deltas[nodes[context.node_id]]

        def fit(self, parameters, config):
            return [self.delta], SAMPLES, {}

    app = ClientApp(client_fn=lambda context: Fixed(context).to_client(), mods=[secaggplus_mod])

    def answers(messages: list[Message], timeout: float | None = None) -> list[Message]:
        found = []
        for message in messages:
            client = nodes[node := message.metadata.dst_node_id]
            if client in leavers and message.content["secaggplus_configs"]["stage"] == "collect_masked_vectors":
                continue
            with costs.of(NETWORK):
                own = copy.deepcopy(message)
            with costs.of(client):
                found.append(app(own, contexts[node]))
            costs.sent[client] += sum(record.count_bytes() for record in found[-1].content.values())
        return found

    grid = SimpleNamespace(run=SimpleNamespace(run_id=1), get_node_ids=lambda: list(nodes), send_and_receive=answers)
    first = ndarrays_to_parameters([np.zeros_like(deltas[0])])
    strategy = FedAvg(fraction_evaluate=0, min_available_clients=len(nodes), initial_parameters=first)
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(num_rounds=1), strategy)
    secure = SecAggPlusWorkflow(degree + 1, threshold)

    def timed(*arguments: object) -> None:
        with costs.of(SERVER):
            secure(*arguments)
        costs.seconds[SERVER] -= sum(costs.seconds[who] for who in (NETWORK, *nodes.values()))

    DefaultWorkflow(fit_workflow=timed)(grid, context)
    return costs, context.state.array_records["parameters"].to_numpy_ndarrays()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, default=100)
    parser.add_argument("--parameters", type=int, default=10**6)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    deltas = np.random.default_rng(0).standard_normal((arguments.clients, arguments.parameters), np.float32) / 100
    leavers, tolerance = set(range(0, arguments.clients, 10)), Tolerance(0.1, 0.05, 3)
    stayers = sorted(set(range(arguments.clients)) - leavers)
    (degree, threshold), expected, state = (
        degree_and_threshold(arguments.clients, tolerance),
        deltas[stayers].mean(0),
        {},
    )
    print(f"{arguments.clients} clients, {len(leavers)} dropouts, {degree} neighbours, a threshold of {threshold}")
    found = {}
    for name, run in {
        "fedplat, first round": lambda: with_fedplat(deltas, leavers, tolerance, state, 1),
        "fedplat": lambda: with_fedplat(deltas, leavers, tolerance, state, 2),
        "Flower": lambda: with_flower(deltas, leavers, degree, threshold),
    }.items():
        costs, mean = run()
        found[name] = client_s, server_s = fmean(costs.seconds[one] for one in stayers), costs.seconds[SERVER]
        if (error := np.linalg.norm(mean - expected) / np.linalg.norm(expected)) > 0.1:
            raise SystemExit(f"{name}: its mean is off by {error:.0%}")
        sent = fmean(costs.sent[one] for one in stayers) / 1e6
        print(
            f"{name}: a client {client_s * 1e3:,.0f} ms and {sent:.2f} MB; server {server_s:.2f} s; error {error:.2%}"
        )
    client, server = np.divide(found["Flower"], found["fedplat"])
    print(f"Flower takes {client:.1f}x as long on a client, and {server:.1f}x on the server.")


if __name__ == "__main__":
    main()
