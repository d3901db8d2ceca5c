"""Real server and client processes on loopback, and what goes wrong with them."""

import json
import os
import signal
import socket
import ssl
from pathlib import Path

import grpc
import httpx
import numpy as np
import psutil
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import fedplat
from tests.helpers import weight_gap
from tests.processes import OBEDIENT, free_port, status_of, until


@pytest.fixture(autouse=True)
def _experiment(_own_folder):
    Path("net.py").write_text(OBEDIENT)
    Path("e.toml").write_text(
        'rounds = 1000000\ndata.clients = 2\nmodel = "net.py:Net"\nengine.device = "cpu"\noutput.report = false\n'
    )


def sets(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def serve(start, *options, listen="127.0.0.1:0"):
    server = start("server", "server", "e.toml", "--out", "out", "--listen", listen, "--health", "0", *options)
    server.says("Listening on")
    return server, until(lambda: (found := status_of("out")) and found["pid"] == server.pid and found)["address"]


def join(start, address, number, *options, name=None, prelude=""):
    name = name or f"client-{number}"
    arguments = ("client", "e.toml", "--server", address, "--number", number, "--state", f"state-{name}", *options)
    return start(name, *arguments, prelude=prelude)


def outcomes(client):
    return [(task["outcome"], task["cause"]) for task in fedplat.load_run("out").tasks() if task["client"] == client]


def is_used_again(client):
    seen = len(outcomes(client))
    until(lambda: ("aggregated", None) in outcomes(client)[seen:], lambda: outcomes(client)[seen:])


def health(address, service):
    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        assert "grpc.health.v1.Health" in ProtoReflectionDescriptorDatabase(channel).get_services()
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), timeout=30)
    return health_pb2.HealthCheckResponse.ServingStatus.Name(answer.status)


def test_deployed_equals_simulated_across_a_killed_server(start):
    settings = {"rounds": 16, "data.clients": 4, "clients_per_round": 3, "data.partition": "dirichlet"}
    settings |= {"train.momentum": 0.5, "strategy.optimizer.momentum": 0.5, "strategy.objective": "proximal"}
    settings |= {"strategy.codec": "exdyna", "strategy.codec.density": 0.2, "strategy.downlink": "changes"}
    settings |= {"engine.kind": "sequential"}
    server, address = serve(start, *sets(settings), listen=f"127.0.0.1:{free_port()}")
    probe = status_of("out")["health"]
    assert (health(probe, ""), health(probe, "training")) == ("SERVING", "NOT_SERVING")
    clients = {}
    for number in (3, 1, 2, 0):
        clients[number] = join(start, address, number, *sets(settings))
        server.says(f"Client {number} joined")
    clients[0].says("Round", 2)
    clients[0].hold()
    assert health(probe, "training") == "SERVING"
    assert not [c for c in psutil.Process(clients[0].pid).net_connections("all") if c.status == psutil.CONN_LISTEN]

    until(lambda: (held := status_of("out")["clients"][0])["state"] == "training" and held["samples_per_s"])
    shown = start("status", "status", "out")
    assert shown.status() == 0
    assert "4 of 4 clients are connected" in shown.log
    assert {"samples/s", "batch", "steps", "training"} <= set(shown.log.split())

    before = fedplat.load_run("out").rounds
    server.kill()
    clients[0].order("")
    server, _ = serve(start, *sets(settings), "--resume", listen=address)
    assert [process.status() for process in (server, *clients.values())] == [0] * 5

    deployed, simulated = fedplat.load_run("out"), fedplat.simulate("e.toml", overrides=settings, out="simulated")
    assert deployed.rounds[: len(before)] == before
    assert weight_gap(deployed, simulated) < 1e-5
    same = ("round", "client", "outcome", "samples", "batch_size", "steps", "lr")
    assert [[t[key] for key in same] for t in deployed.tasks()] == [[t[key] for key in same] for t in simulated.tasks()]
    assert [deployed.summary[key] for key in ("mode", "up_bytes")] == ["deployment", simulated.summary["up_bytes"]]
    assert not Path("out/status.json").exists()
    with pytest.raises(fedplat.InputError, match="mode was 'deployment' and is now 'simulation'"):
        fedplat.simulate(out="out", resume=True)


@pytest.mark.slow
def test_clients_that_join_late_raise_die_restart_and_freeze(start):
    server, address = serve(start, "--min-clients", 1, "--set", "deploy.silence_s=4")
    steady = join(start, address, 0)
    steady.says("Round 2:")
    frail = join(start, address, 1)
    is_used_again(1)

    frail.order("raise")
    server.says("client 1 dropped out: it raised ValueError. Its own log has the cause")
    assert "unplugged" not in server.log
    frail.hold()
    frail.kill()
    server.says("client 1 dropped out: it went silent or lost its connection")
    is_used_again(0)

    frail.order("")
    frail = join(start, address, 1)
    server.says("Client 1 is back")
    is_used_again(1)

    frail.hold()
    os.kill(frail.pid, signal.SIGSTOP)
    server.says("client 1 dropped out: it went silent", 2)
    is_used_again(0)
    frail.order("")
    os.kill(frail.pid, signal.SIGCONT)
    is_used_again(1)

    twin = join(start, address, 1, name="twin")
    assert twin.status() == 2
    assert "refused client 1: another node with that number is connected" in twin.log

    os.kill(server.pid, signal.SIGTERM)
    assert server.status() == 130
    assert "To go on: fedplat server --listen 127.0.0.1:0 --health 0 --resume --out out" in server.log
    causes = {cause for outcome, cause in outcomes(1) if outcome == "dropped"}
    assert {cause[:14] for cause in causes} == {"it raised Valu", "it went silent"}
    steady.says("Cannot reach")


@pytest.mark.parametrize(
    ("limit", "outcome", "message"),
    [
        (
            {"strategy.schedule": "deadline", "strategy.schedule.deadline_s": 2},
            "late",
            "closed before client 1 replied",
        ),
        ({"deploy.task_s": 2}, "dropped", "client 1 dropped out: it did not reply within 2 s, by deploy.task_s"),
    ],
)
@pytest.mark.slow
def test_a_task_that_takes_too_long_is_given_up_on_both_sides(start, limit, outcome, message):
    server, address = serve(start, *sets(limit))
    _, slow = (join(start, address, number) for number in (0, 1))
    slow.says("Round 1:")
    slow.hold()
    server.says(message)
    is_used_again(0)
    is_used_again(0)
    assert (server.log.count(message) == 1) == (outcome == "dropped"), "a stuck client is left out"
    slow.order("")
    slow.says("Abandoned a task")
    is_used_again(1)
    assert outcome in dict(outcomes(1))


def test_no_wait_is_endless(start):
    alone = join(start, f"127.0.0.1:{free_port()}", 0, "--wait", 1.5, name="alone")
    server, _ = serve(start, "--wait", 1)
    assert (server.status(), alone.status()) == (1, 1)
    assert "only 0 of 2 clients are here. Missing: clients 0, 1." in server.log
    assert "gave up on 127.0.0.1" in alone.log
    assert not Path("out").exists()


@pytest.mark.slow
def test_a_server_whose_clients_all_leave_saves_its_rounds(start):
    address = f"127.0.0.1:{free_port()}"
    only = join(start, address, 0)
    only.says("Cannot reach")
    settings = {"output.checkpoint_every": 1000, "deploy.silence_s": 4}
    server, _ = serve(start, "--wait", 6, "--min-clients", 1, *sets(settings), listen=address)
    only.says("Round 3:")
    only.kill()
    assert server.status() == 1
    assert "add --resume" in server.log
    done = len(fedplat.load_run("out").rounds)
    server = start(
        "server", "server", "--out", "out", "--listen", address, "--health", 0, "--resume", "--set", f"rounds={done}"
    )
    assert server.status() == 0
    assert fedplat.load_run("out").summary["rounds"] == done


@pytest.mark.parametrize("option", ["--listen", "--health"])
def test_a_port_in_use(start, option):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        server = start(
            "server",
            "server",
            "e.toml",
            *(w for o in ("--listen", "--health") for w in (o, address if o == option else "0")),
        )
        assert server.status() == 2
    assert f"{option}: cannot listen on {address}: the port is in use" in server.log
    assert not list(Path("runs").iterdir())


def test_clients_that_do_not_match_are_refused_with_the_cause(start):
    Path("other").mkdir()
    Path("other/net.py").write_text(OBEDIENT.replace("64, 10", "64, 12"))
    np.savez("wide.npz", inputs=np.zeros((20, 64), np.float32), labels=np.arange(20) % 10)
    server, address = serve(start)
    cases = {
        "its model has other layers than the server's, with 780 trainable": ["--set", "model=other/net.py:Net"],
        "it has seed = 1 where the server has 0": ["--set", "seed=1"],
        "its samples have the shape (64,), and the server's (1, 8, 8)": ["--data", "wide.npz"],
    }
    for place, (cause, options) in enumerate(cases.items()):
        client = join(start, address, 1, *options, name=f"wrong-{place}")
        assert client.status() == 2
        assert f"client 1: {cause}" in client.log or f"client 1 cannot take part: {cause}" in client.log
        assert f"Refused client 1: {cause}" in server.log
    newer = join(start, address, 1, prelude="from fedplat.flower.protocol import content; content.PROTOCOL = 5")
    assert newer.status() == 2
    assert "client 1 cannot work with this server: it speaks protocol 4, and this side 5" in newer.log
    server.says("Refused a node at 127.0.0.1: it speaks protocol 5, and this side 4")


def test_tls_and_node_keys(start):
    port = free_port()
    for name, folder in (("ours", "keys"), ("theirs", "other-keys")):
        assert start(name, "keys", folder, "--server", f"localhost:{port}", "--clients", 3).status() == 0
    server, _ = serve(
        start, "--keys", "keys", "--set", "data.clients=3", "--min-clients", 1, listen=f"127.0.0.1:{port}"
    )

    def client(name, bundle, *options):
        return start(name, "client", "e.toml", "--set", "data.clients=3", "--bundle", bundle, "--state", name, *options)

    first, second = (client(f"client-{n}", f"keys/bundles/client-{n}.toml") for n in (0, 1))
    second.says("Round")
    # Rounds at full speed would take the cores from all that follows.
    first.order("dawdle")

    with httpx.Client(verify=ssl.create_default_context(cafile="keys/ca.pem"), trust_env=False) as http:
        for path in ("/v1/control/start-run", "/v1/control/list-runs", "/v1/runtime/pull-task-input", "/docs"):
            assert http.post(f"https://localhost:{port}{path}").status_code == 404
        assert http.post(f"https://localhost:{port}/v1/fleet/pull-messages").status_code == 401

    theirs, ours = (Path(f"{folder}/bundles/client-2.toml").read_text() for folder in ("other-keys", "keys"))
    Path("unknown.toml").write_text(ours.partition("key =")[0] + "key =" + theirs.partition("key =")[2])
    for name, bundle, options, cause in (
        ("stranger", "unknown.toml", [], "refused client 2: its key is unknown"),
        ("doubter", "other-keys/bundles/client-2.toml", [], "client 2 does not trust the certificate of localhost"),
        ("astray", "keys/bundles/client-2.toml", ["--server", f"127.0.0.1:{port}"], "IP address mismatch"),
    ):
        refused = client(name, bundle, *options)
        assert refused.status() == 2
        assert cause in refused.log
    server.says("Refused a node at 127.0.0.1: its key")
    plain = join(start, f"127.0.0.1:{port}", 2, "--set", "data.clients=3", "--wait", 1)
    assert plain.status() == 1
    assert "client with no --bundle" in plain.log

    assert start("revoke", "revoke", "keys", 1).status() == 0
    assert second.status() == 2
    assert "refused client 1: its key is revoked" in second.log
    server.says("Refused client 1 at 127.0.0.1: its key is revoked")
    assert start("renew", "keys", "keys", "--renew", 1).status() == 0
    client("client-1", "keys/bundles/client-1.toml")
    is_used_again(1)

    first.kill()
    client("client-0", "keys/bundles/client-0.toml").says("Round")


def family(pid):
    return [child for child in psutil.Process(pid).children(recursive=True) if child.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.slow
def test_launch_starts_a_tree_emulates_the_fleet_and_leaves_no_process(start):
    Path("fleet.toml").write_text(
        "dropout = 0.25\nstep_ms = 2\n[[devices]]\nname = 'small'\nmemory_mb = 0.0125\n[[devices]]\nname = 'large'\n"
    )
    settings = {"rounds": 8, "fleet": "fleet.toml", "seed": 1, "strategy": "micro", "engine.kind": "sequential"}
    settings |= {"strategy.clustering": "edges", "strategy.clustering.clusters": 1, "strategy.clustering.rounds": 1}
    settings |= {"strategy.downlink": "dense"}
    launch = start("launch", "launch", "e.toml", "--edges", "--emulate", "--out", "out", "--json", *sets(settings))
    launch.says("Waiting")
    children = until(lambda: len(found := family(launch.pid)) == 3 and found)
    assert launch.status() == 0
    assert not any(child.is_running() for child in children)
    assert json.loads(launch.log[launch.log.index("{") :])["mode"] == "deployment"

    deployed, simulated = fedplat.load_run("out"), fedplat.simulate("e.toml", overrides=settings, out="simulated")
    assert weight_gap(deployed, simulated) < 1e-5
    for found, expected in zip(deployed.tasks(), simulated.tasks(), strict=True):
        assert all(found[key] == expected[key] for key in ("device", "outcome", "batch_size", "steps"))
        assert found["busy_s"] >= expected["busy_s"]
    assert deployed.summary["dropped"] > 0
    assert {task["batch_size"] for task in deployed.tasks() if task["outcome"] == "aggregated"} == {5, 20}
    assert "The run is over" in Path("out/clients/0/client.log").read_text()


def test_clients_end_with_a_launcher_that_is_killed(start):
    launch = start("launch", "launch", "e.toml", "--set", "data.clients=1")
    launch.says("Waiting")
    (child,) = until(lambda: family(launch.pid))
    launch.kill()
    until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


def test_launch_does_not_wait_for_a_client_that_died(start):
    launch = start("launch", "launch", "e.toml", "--set", "data.clients=1")
    until(lambda: family(launch.pid))[0].kill()
    assert launch.status() == 1
    assert "client 0 was ended by signal 9" in launch.log


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_client_on_cuda_equals_one_on_the_cpu(start):
    settings = {"rounds": 5, "model": "mlp"}
    server, address = serve(start, *sets(settings))
    for number, device in enumerate(("cuda:0", "cpu")):
        join(start, address, number, *sets(settings), "--device", device)
    assert server.status() == 0
    deployed = fedplat.load_run("out")
    assert {task["device"] for task in deployed.tasks()} == {"cuda:0", "cpu"}
    assert weight_gap(deployed, fedplat.simulate("e.toml", overrides=settings, out="simulated")) < 1e-4


def test_amble_clustered_under_flower(start):
    settings = {"rounds": 4, "data.clients": 4, "strategy": "amble-clustered", "strategy.clustering.clusters": 2}
    server, address = serve(start, *sets(settings))
    clients = [join(start, address, number, *sets(settings)) for number in range(4)]
    assert [process.status() for process in (server, *clients)] == [0] * 5
    run = fedplat.load_run("out")
    assert run.summary["accuracy"] > 0.8
    assert run.summary["up_bytes"] < run.summary["down_bytes"] / 30
    assert {(task["cluster"], task["inner"]) for task in run.tasks()} == {(c, i) for c in (0, 1) for i in (0, 1, 2)}
    assert all(task["budget_s"] for task in run.tasks() if task["round"] > 1)


@pytest.mark.slow
def test_a_tree_with_keys_goes_on_when_an_edge_is_killed_and_takes_it_back(start):
    tree, ports = sets({"strategy.clustering": "edges", "deploy.silence_s": 4}), [free_port() for _ in range(2)]
    for name, port in zip(("root", "lower"), ports, strict=True):
        assert start(name, "keys", name, "--server", f"localhost:{port}", "--clients", 2).status() == 0
    server, _ = serve(start, *tree, "--edges", "--keys", "root", listen=f"127.0.0.1:{ports[0]}")

    def edge(number, *options):
        own = ("--bundle", f"root/bundles/client-{number}.toml", "--state", f"state-{number}", "--health", 0)
        return start(f"edge-{number}", "edge", "e.toml", *tree, *own, *options)

    edge(0, "--listen", 0)
    join(start, until(lambda: status_of("state-0"))["address"], 0, *tree)
    frail = edge(1, "--listen", f"127.0.0.1:{ports[1]}", "--keys", "lower")
    client = start("client-1", "client", "e.toml", *tree, "--bundle", "lower/bundles/client-1.toml")
    client.says("Round 2:")
    client.hold()
    frail.kill()
    server.says("the share of edge 1 is lost: it went silent")
    is_used_again(0)
    client.order("")
    edge(1, "--listen", f"127.0.0.1:{ports[1]}", "--keys", "lower")
    server.says("Edge 1 is back")
    is_used_again(1)
    assert {outcome for outcome, _ in outcomes(0)} == {"aggregated"}
    assert ("dropped", "edge 1: it went silent or lost its connection") in outcomes(1)
