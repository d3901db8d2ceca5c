"""Real clients that list several edges, move among them, and fail over."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import tomli_w

import fedplat
from fedplat.api.join import servers_for
from fedplat.api.serve import _edge_options
from fedplat.config.load import Layer, resolve
from fedplat.flower.node import edge as edge_node
from fedplat.flower.node.roaming import run_roaming
from fedplat.flower.server.edges import TreeTransport
from fedplat.strategies.clustering.placing import Even
from tests.helpers import weight_gap
from tests.processes import free_port, status_of, until
from tests.threads import SMALL, site_of

#: Clients keep a residual and a local layer.
STATEFUL = {
    "data.clients": 2,
    "model": {"kind": "mlp", "hidden": [8]},
    "train.local": ["@last"],
    "strategy.codec": "topk",
    "engine.kind": "sequential",
}
UNMOVED = {"strategy.clustering": {"kind": "edges", "rounds": 1}}


def servers(edges, number=0, experiment=SMALL, **options):
    given = {"server": None, "bundle": None, "insecure": False} | options
    return servers_for(resolve([Layer.of(experiment)]), edges=edges, number=number, **given)


def deploy_roaming(overrides, listed, **arguments):
    """A root, two edges and two clients, as threads. `listed` gives a client's list, from the edges' addresses."""
    overrides = STATEFUL | {"strategy.clustering": "even"} | overrides
    with ExitStack() as stack, ThreadPoolExecutor(5) as pool:
        sites = [site_of(stack, client, overrides) for client in range(2)]

        def address(process, folder):
            found = until(lambda: process.done() or status_of(folder))
            return process.result() if found is True else found["address"]

        own = overrides | {"deploy.edges": True}
        root = pool.submit(fedplat.serve, SMALL, overrides=own, out="root", listen="0", **arguments)
        upper, nodes, addresses = address(root, "root"), [], []
        for number in (0, 1):
            own = {"number": number, "server": upper, "state": f"edge-{number}", "overrides": overrides}
            nodes.append(pool.submit(fedplat.edge, SMALL, listen="0", **own))
            addresses.append(address(nodes[-1], f"edge-{number}"))
        for site in sites:
            nodes.append(pool.submit(run_roaming, site, servers(listed(site.client, addresses), site.client), 10, 5))
        run = root.result()
        for node in nodes:
            node.result()
        return run


def assert_same_models(run, unmoved):
    assert weight_gap(run, unmoved) == 0
    assert [line["client_accuracy"] for line in run.rounds] == [line["client_accuracy"] for line in unmoved.rounds]
    assert [line["loss"] for line in run.rounds] == pytest.approx([line["loss"] for line in unmoved.rounds], rel=1e-6)


def test_clients_that_swap_edges_in_every_round_keep_their_state_across_a_resume(simulate, monkeypatch):
    monkeypatch.setattr(Even, "choose", lambda self, context, cohort, *_: [(c + context.round) % 2 for c in cohort])

    def both(client, addresses):
        return dict(enumerate(addresses))

    deploy_roaming({"rounds": 2}, both)
    run = deploy_roaming({"rounds": 4}, both, resume=True)
    assert all(task["cluster"] == (task["client"] + task["round"]) % 2 for task in run.tasks())
    assert [line["moved"] for line in run.rounds] == [0, 2, 2, 2]
    assert_same_models(run, simulate(STATEFUL | UNMOVED | {"rounds": 4}))


@pytest.mark.slow
def test_an_update_that_an_edge_used_and_the_root_lost_counts_as_unused(simulate, monkeypatch):
    honest, settings = edge_node.pack_report, UNMOVED | {"strategy.codec": "dense"}

    def pack_report(task, *rest):
        if (task.client, task.round) == (1, 2):
            raise OSError("it broke down")
        return honest(task, *rest)

    monkeypatch.setattr(edge_node, "pack_report", pack_report)
    run = deploy_roaming(settings, lambda client, at: {client: at[client], 1 - client: at[1 - client]})
    assert [line["dropped"] for line in run.rounds] == [0, 1, 0]
    failing = {"fleet.edges": [{}, {"failures": [{"round": 2, "until": 2}]}]}
    assert_same_models(run, simulate(STATEFUL | settings | failing))


def test_a_client_stays_if_it_does_not_list_an_edge_or_cannot_reach_it(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "fedplat.events")
    # This root takes no notice of what the clients list.
    monkeypatch.setattr(TreeTransport, "_round_trips", lambda self, client: {0: 0.0, 1: 0.0})
    monkeypatch.setattr(Even, "choose", lambda self, context, cohort, *_: [1] * len(cohort))
    closed = f"127.0.0.1:{free_port()}"
    run = deploy_roaming({"rounds": 1}, lambda client, at: {0: at[0], 1: closed} if client else {5: at[1], 0: at[0]})
    assert [(task["cluster"], task["outcome"]) for task in run.tasks()] == [(0, "aggregated")] * 2
    assert "Refused client 0: it lists this address as edge 5, and this is edge 1" in caplog.text
    assert "Client 0 did not move to edge 1: it does not list edge 1" in caplog.text
    assert "Client 1 did not move to edge 1: it cannot reach edge 1" in caplog.text


@pytest.mark.slow
def test_a_move_that_failed_is_not_tried_again_at_once(caplog):
    closed = f"127.0.0.1:{free_port()}"
    deploy_roaming({"rounds": 4, "evaluate.every": 0}, lambda client, at: {0: at[0], 1: closed})
    tried = [record.args[:2] for record in caplog.records if "could not be moved" in record.msg]
    assert sorted(round for round, _ in tried) == [1, 2]
    assert sorted(client for _, client in tried) == [0, 1]


@pytest.mark.slow
def test_clients_with_keys_fail_over_when_their_edge_is_killed(simulate, start):
    settings = STATEFUL | {"rounds": 4, "clients_per_round": 1, "strategy.clustering": "measured"}
    deploy = {"min_clients": 2, "move_s": 1.0, "silence_s": 1.0, "wait_s": 60}
    Path("e.toml").write_text(
        tomli_w.dumps(resolve([Layer.of(SMALL), Layer.of(settings)]).table() | {"deploy": deploy})
    )
    upper, *addresses = (f"127.0.0.1:{free_port()}" for _ in range(3))
    edges, clients = [], []
    for edge, address in enumerate(addresses):
        fedplat.make_keys(f"keys-{edge}", server=address, clients=2)
        own = ["--number", edge, "--server", upper, "--keys", f"keys-{edge}", "--listen", address, "--health", "0"]
        edges.append(start(f"edge-{edge}", "edge", "e.toml", *own))
    for client in (0, 1):
        listed = [f"--edge={edge}=keys-{edge}/bundles/client-{client}.toml" for edge in (0, 1)]
        clients.append(start(f"client-{client}", "client", "e.toml", *listed))
    killed = []

    def kill_the_edge_in_use(info):
        if info.round == 2:
            killed.append(list(fedplat.load_run("root").tasks())[-1]["cluster"])
            edges[killed[0]].kill()

    arguments = {"listen": upper, "health": "0", "out": "root", "on_round": kill_the_edge_in_use}
    run = fedplat.serve("e.toml", overrides={"deploy.edges": True}, **arguments)
    assert [client.status() for client in clients] == [0, 0]
    assert {task["cluster"] for task in run.tasks() if task["round"] > 2} == {1 - killed[0]}
    assert_same_models(run, simulate(settings | UNMOVED))


def test_a_client_gives_up_when_none_of_its_edges_answers():
    edges = {edge: f"127.0.0.1:{free_port()}" for edge in (0, 1)}
    with pytest.raises(fedplat.RunError, match=r"gave up on its edges after .* connection refused"):
        fedplat.join(SMALL, number=0, edges=edges, overrides={"deploy": {"wait_s": 0.3, "move_s": 0.1}})


def test_a_clients_own_file_lists_edges_and_options_come_first():
    fedplat.make_keys("site/keys", server="127.0.0.1:9001", clients=2)
    routes = [{"edge": 4, "server": "9002"}, {"edge": 2, "bundle": "keys/bundles/client-1.toml"}]
    Path("site/e.toml").write_text(tomli_w.dumps({"deploy": {"routes": routes}}))
    found = servers(None, None, "site/e.toml")
    assert [(edge, own.server.port, own.client, bool(own.authority)) for edge, own in found.items()] == [
        (4, 9002, 1, False),
        (2, 9001, 1, True),
    ]
    assert list(servers(["7=9003"], 0, "site/e.toml")) == [7]
    assert servers(None, 0, "site/e.toml", server="9004").server.port == 9004
    with pytest.raises(fedplat.InputError, match="is the bundle of client 1, and this is client 0"):
        servers(None, 0, "site/e.toml")


@pytest.mark.parametrize(
    ("edges", "options", "message"),
    [
        (["9001"], {}, "Write N=HOST:PORT"),
        ({-1: "9001"}, {}, "Write N=HOST:PORT"),
        ("0=9001", {}, "it should be a dict"),
        (["0=9001", "0=9002"], {}, "edge 0 is listed twice"),
        (["0=9001", "1=9001"], {}, "edges 0 and 1 both have the address"),
        (["0=edge.example.org"], {}, "edge 0: .* is another machine"),
        (["0=none.toml"], {}, "edge 0: .*none.toml"),
        (["0=9001"], {"server": "9002"}, "takes the place of --server"),
        (None, {"experiment": {"deploy.routes": [{"edge": 1}]}}, r"routes\[0\].server: it is missing"),
    ],
)
def test_a_bad_list_of_edges_is_refused(edges, options, message):
    with pytest.raises(fedplat.InputError, match=message):
        servers(edges, **options)


def test_launch_lists_the_edges_that_each_client_reaches_and_cannot_emulate_them():
    def options(fleet):
        experiment = resolve([Layer.of(SMALL), Layer.of({"strategy": "edge-measured", "fleet": fleet})])
        return _edge_options(experiment, experiment.strategy.clustering, ["a", "b"])

    assert options({}) == [["--edge=0=a", "--edge=1=b"], ["--edge=1=b", "--edge=0=a"]]
    fleet = {"edges": [{"share": 1e-9}, {}], "edge_links": {"reach": 1}}
    assert options(fleet) == [["--edge=1=b"]] * 2
    with pytest.raises(fedplat.InputError, match="cannot follow an edge's capacity"):
        fedplat.launch(SMALL, overrides={"strategy": "edge-measured", "fleet": fleet}, emulate=True)
