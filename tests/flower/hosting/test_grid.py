"""Users' own Flower apps on the simulated fleet."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAdam, FedAvg

import fedplat
from fedplat.flower.hosting import grid

APP = """
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client, server = ClientApp(), ServerApp()

def load(message, context):
    model = torch.nn.Sequential(torch.nn.Linear(4, 2))
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    inputs = torch.randn(40, 4, generator=torch.Generator().manual_seed(context.node_config["partition-id"]))
    return model, inputs, (inputs[:, 0] > 0).long()

@client.train()
def train(message, context):
    model, inputs, labels = load(message, context)
    optimizer = torch.optim.SGD(model.parameters(), context.run_config["local.lr"])
    for x, y in zip(inputs.split(10), labels.split(10)):
        optimizer.zero_grad()
        loss = torch.nn.CrossEntropyLoss()(model(x), y)
        loss.backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": 40, "train_loss": loss.item()})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)

@client.evaluate()
@torch.no_grad()
def evaluate(message, context):
    model, inputs, labels = load(message, context)
    accuracy = (model(inputs).argmax(1) == labels).float().mean().item()
    return Message(RecordDict({"metrics": MetricRecord({"num-examples": 40, "eval_acc": accuracy})}), reply_to=message)

def first():
    return ArrayRecord(torch.nn.Sequential(torch.nn.Linear(4, 2)).state_dict())

@server.main()
def main(grid, context):
    FedAvg().start(grid, first(), context.run_config["rounds"])
"""
FAST_LINKS = {"data.clients": 6, "fleet.down_mbps": 1e12, "fleet.up_mbps": 1e12, "output.report": False}


def host(strategy, overrides=None, out="out", timeout=3600):
    exec(APP, app := {})
    with fedplat.flower_grid(
        app["client"], FAST_LINKS, overrides=overrides, run_config={"local.lr": 1.0}, out=out
    ) as grid:
        result = strategy.start(grid, app["first"](), num_rounds=4, timeout=timeout)
    run = fedplat.load_run(out)
    assert grid.clock_s == run.summary["clock_s"]
    return run, result


@pytest.mark.slow
def test_the_clock_charges_the_steps_that_the_app_took():
    run, result = host(FedAvg())
    training_s, evaluation_s = 4 * (0.030 + 10 * 0.003), (0.030 + 40 * 0.003) / 3
    assert run.summary["clock_s"] == pytest.approx(4 * (training_s + evaluation_s))
    assert run.summary["accuracy"] == pytest.approx(result.evaluate_metrics_clientapp[4]["eval_acc"])
    assert run.summary["accuracy"] > 0.9
    assert {(task["steps"], task["batch_size"], task["epochs"]) for task in run.tasks()} == {(4, 10, 1.0)}
    assert run.summary["up_bytes"] > 4 * 6 * result.arrays.count_bytes()
    with pytest.raises(fedplat.InputError, match="saves its own model"):
        run.state_dict()


def test_devices_are_those_of_our_own_simulator(simulate):
    fleet = {"fleet": {"preset": "mixed", "memory_mb": "none"}, "rounds": 4}
    hosted, _ = host(FedAvg(), fleet)
    data = [(torch.randn(40, 4), torch.arange(40) % 2)] * 6
    links = {key: value for key, value in FAST_LINKS.items() if key != "data.clients"}
    ours = simulate(links | fleet | {"train.batch_size": 10}, model=torch.nn.Linear(4, 2), data=data)

    def times(run):
        return {(t["round"], t["client"], t["device"]): t["compute_s"] or -1 for t in run.tasks()}

    assert times(hosted) == pytest.approx(times(ours))


def test_sampling_repeats_and_leaves_the_global_generator_alone():
    before = random.getstate()
    runs = [host(FedAdam(fraction_train=0.5), {"fleet.dropout": 0.3}, out)[0] for out in "ab"]
    assert list(runs[0].tasks()) == list(runs[1].tasks())
    assert runs[0].summary["dropped"] > 0
    assert random.getstate() == before


def test_a_timeout_is_on_the_virtual_clock():
    slow = {"fleet.slowdowns": [{"clients": [2], "factor": 1000}]}
    run, _ = host(FedAvg(fraction_evaluate=0.0), slow, timeout=50)
    assert run.summary["clock_s"] == 200
    assert {task["client"] for task in run.tasks() if task["outcome"] == "late"} == {2}


def test_a_strategy_that_waits_for_more_nodes_is_stopped(monkeypatch):
    monkeypatch.setattr(grid, "_MOST_NODE_QUERIES", 1)
    with pytest.raises(fedplat.InputError, match="waiting for more than the 6 nodes"):
        host(FedAvg(min_available_nodes=7))


def test_state_lasts_and_an_exception_is_an_error_reply(caplog):
    app = ClientApp()

    @app.train()
    def train(message, context):
        count = context.state.setdefault("state", MetricRecord({"count": 0}))
        count["count"] += 1
        if count["count"] == 3:
            raise KeyError("third")
        return Message(RecordDict({"state": count.copy()}), reply_to=message)

    with fedplat.flower_grid(app, FAST_LINKS) as grid:
        node = next(iter(grid.get_node_ids()))
        replies = [grid.pull_messages(grid.push_messages([Message(RecordDict(), node, "train")]))[0] for _ in range(3)]
    assert [reply.content["state"]["count"] for reply in replies[:2]] == [1, 2]
    assert "KeyError: 'third'" in replies[2].error.reason
    assert "KeyError: 'third'" in caplog.text


def test_an_app_on_the_older_api_trains_its_clients_side_by_side(caplog):
    class Client(NumPyClient):
        def fit(self, parameters, config):
            return [parameters[0] + 1], 40, {}

        def evaluate(self, parameters, config):
            return 0.0, 40, {"accuracy": float(parameters[0][0]) / 10}

    def components(context):
        strategy = LegacyFedAvg(
            initial_parameters=ndarrays_to_parameters([np.zeros(3)]), min_fit_clients=6, min_available_clients=6
        )
        return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=2))

    with fedplat.flower_grid(ClientApp(lambda context: Client().to_client()), FAST_LINKS, out="out") as grid:
        ServerApp(server_fn=components)(grid, grid.context)
    run = fedplat.load_run("out")
    assert [line["accuracy"] for line in run.rounds] == pytest.approx([0.1, 0.2])
    assert run.summary["clock_s"] == pytest.approx(2 * 2 * (0.030 + 20 * 0.003) * (1 + 1 / 3))
    assert "taken from num-examples and [train]" in caplog.text


def test_a_project_folder_from_the_command_line(start):
    Path("project").mkdir()
    Path("project/quick.py").write_text(APP)
    Path("project/pyproject.toml").write_text(
        '[tool.flwr.app.components]\nserverapp = "quick:server"\nclientapp = "quick:client"\n'
        "[tool.flwr.app.config]\nrounds = 3\nlocal.lr = 1.0\n"
    )
    arguments = (
        "simulate",
        "--flower-app",
        "project",
        "--set",
        "fleet=phones",
        "--set",
        "data.clients=5",
        "--out",
        "out",
    )
    assert start("simulate", *arguments).status() == 0
    summary = json.loads(Path("out/summary.json").read_text())
    assert (summary["mode"], summary["rounds"], summary["selected"]) == ("flower-app", 3, 15)
    assert Path("out/report.html").exists()
    again = start("again", *arguments, "--resume")
    assert again.status() == 2
    assert "cannot resume it" in again.log


def test_an_older_strategy_that_wants_more_nodes_does_not_wait_for_a_day():
    strategy = LegacyFedAvg(initial_parameters=ndarrays_to_parameters([np.zeros(3)]), min_available_clients=7)
    server = ServerApp(server_fn=lambda context: ServerAppComponents(strategy=strategy))
    with (
        pytest.raises(fedplat.InputError, match="more than the 6 nodes"),
        fedplat.flower_grid(ClientApp(), FAST_LINKS) as grid,
    ):
        server(grid, grid.context)


def test_empty_values_in_a_config():
    app = ClientApp()
    app.train()(lambda message, context: Message(message.content, reply_to=message))
    with fedplat.flower_grid(app, FAST_LINKS) as grid:
        content = RecordDict({"config": ConfigRecord({"note": "", "list": []})})
        (reply,) = grid.send_and_receive([Message(content, grid.get_node_ids()[0], "train")])
    assert reply.content["config"]["note"] == ""
