"""The SuperLink behind its gateway, asked by nodes that do not follow the rules."""

import base64
import http.client
import json
from contextlib import closing

import pytest
from flwr.app import ConfigRecord, Message, RecordDict

from fedplat.api.keys import credentials_for
from fedplat.deployment.listener import Listening, bind
from fedplat.flower import internals
from fedplat.flower.internals import fleet_pb2, node_pb2
from fedplat.flower.node.http import Connection, Declined, UnknownNode
from fedplat.flower.node.loop import Transfer
from fedplat.flower.node.poller import Incoming
from fedplat.flower.protocol import messages
from fedplat.flower.server import gateway
from fedplat.flower.server.superlink import super_link
from tests.fleet_api import held_by
from tests.processes import until


class Node:
    def __init__(self, link):
        self.connection = Connection(credentials_for(str(link.address), None, False, 0))
        key, call = self.connection.public_key, self.connection.call
        call("register-node", fleet_pb2.RegisterNodeFleetRequest(public_key=key), fleet_pb2.RegisterNodeFleetResponse)
        request = fleet_pb2.ActivateNodeRequest(public_key=key, heartbeat_interval=10)
        self.id = call("activate-node", request, fleet_pb2.ActivateNodeResponse).node_id

    def poll(self, holding=""):
        node, kind = node_pb2.Node(node_id=self.id), fleet_pb2.PullMessagesResponse
        request, headers = fleet_pb2.PullMessagesRequest(node=node), {messages.HOLDING_HEADER: holding}
        response, self.headers = self.connection.post("pull-messages", request.SerializeToString(), kind, 60, headers)
        pairs = zip(response.messages_list, response.message_object_trees, strict=True)
        return [Incoming(node, message.metadata, tree) for message, tree in pairs]

    def take(self):
        (incoming,) = self.poll()
        transfer = Transfer(self.connection, incoming, confirms=False)
        return transfer, transfer.fetch()


@pytest.fixture
def link():
    listening = Listening.of("0", None, None, False)
    with bind(listening.address, "") as bound, super_link(listening, bound, 60) as opened:
        yield opened
        assert held_by(opened.grid.pending.core) == 0


@pytest.fixture
def nodes(link):
    pair = [Node(link), Node(link)]
    yield pair
    for node in pair:
        node.connection.close()


def saying(text):
    return RecordDict({"record": ConfigRecord({"text": text})})


def ask(link, node):
    return link.grid.push_messages([Message(saying("question"), node.id, "query")])


def heard(link, ids):
    return [m.content["record"]["text"] if m.has_content() else m.error.reason for m in link.grid.pull_messages(ids)]


def test_nothing_but_the_fleet_routes_is_served(link):
    paths = set(link.grid.pending.core.app.openapi()["paths"])
    fleet = {path for path in paths if path.startswith("/v1/fleet/")}
    assert fleet == {f"/v1/fleet/{route}" for route in gateway.ROUTES}
    assert "/v1/control/start-run" in paths
    disguised = ["/v1/fleet/../control/start-run", "/v1/fleet/%2e%2e/control/start-run", "//v1/control/start-run"]
    for method, path, status in [
        *(
            (method, path, 404)
            for path in [*(paths - fleet), *disguised, "/docs", "/v1/fleet/get-run/"]
            for method in ("GET", "POST")
        ),
        *(("GET", path, 404) for path in fleet),
        *(("POST", path, 401) for path in fleet),
    ]:
        with closing(http.client.HTTPConnection(*link.address)) as connection:
            connection.request(method, path)
            assert connection.getresponse().status == status, path


def begin_request(link, route, headers, length):
    """Sends the headers alone."""
    connection = http.client.HTTPConnection(*link.address, timeout=60)
    connection.request("POST", internals.FLEET_PREFIX + route, headers={**headers, "content-length": length})
    return connection


def refusal_on(connection):
    response = connection.getresponse()
    return response.status, json.load(response)["refusal"]


def test_the_key_is_checked_before_the_body_is_read(link):
    with closing(begin_request(link, "push-object", {}, 1000)) as connection:
        assert refusal_on(connection) == (401, "the request has no valid signature")


def test_a_body_is_refused_as_soon_as_it_is_too_large(link, nodes):
    with closing(begin_request(link, "pull-object", nodes[0].connection._signature(), 10**9)) as connection:
        connection.send(bytes(2**16 + 1))
        assert refusal_on(connection) == (413, "it has a piece of more than 65,536 bytes")


def test_a_body_that_is_not_protobuf_is_refused(nodes):
    with pytest.raises(Declined, match="not valid protobuf"):
        nodes[0].connection.post("push-messages", b"\xff", fleet_pb2.PushMessagesResponse, 60, {})


def test_a_node_whose_poll_is_cut_off_counts_as_gone(link, nodes, monkeypatch):
    monkeypatch.setattr(gateway, "_LONGEST_POLL_S", 600)
    leases_s = []
    monkeypatch.setattr(link.grid.pending.core, "keep_online", lambda node, seconds: leases_s.append(seconds))
    with closing(begin_request(link, "pull-messages", nodes[0].connection._signature(), 0)):
        until(lambda: leases_s)
    until(lambda: len(leases_s) > 1)
    assert leases_s == [60, gateway._GRACE_S]


def test_a_signature_must_be_the_keys_own(nodes):
    victim, thief = nodes
    thief.connection._signature()[internals.SIGNATURE_HEADERS[0]] = base64.b64encode(
        victim.connection.public_key
    ).decode()
    with pytest.raises(UnknownNode, match="no valid signature"):
        thief.poll()


@pytest.mark.parametrize("skew_s", [-86_400, 86_400])
def test_a_node_with_a_wrong_clock_takes_the_servers(link, nodes, skew_s):
    nodes[0].connection._skew_s = skew_s
    with pytest.raises(UnknownNode):
        nodes[0].poll()
    (sent,) = ask(link, nodes[0])
    assert [incoming.id for incoming in nodes[0].poll()] == [sent]
    link.grid.pending.withdraw(sent)


def test_a_duplicate_counts_once(link, nodes, caplog):
    ids = ask(link, nodes[0])
    transfer, message = nodes[0].take()
    first = Message(saying("first"), reply_to=message)
    transfer.send(first)
    transfer.send(first)
    with pytest.raises(Declined, match="has been answered"):
        transfer.send(Message(saying("second"), reply_to=message))
    assert heard(link, ids) == ["first"]
    assert "A second reply" in caplog.text
    with pytest.raises(Declined, match="no reply to that message is awaited"):
        transfer.send(first)
    assert heard(link, ids) == []


def test_a_node_cannot_answer_for_another_or_send_tasks(link, nodes):
    ids = [*ask(link, nodes[0]), *ask(link, nodes[1])]
    (honest, theirs), (forger, own) = (node.take() for node in nodes)
    for forged in (Message(saying("forged"), reply_to=theirs), Message(saying("a task"), nodes[0].id, "train")):
        with pytest.raises(Declined, match="no reply to that message is awaited"):
            forger.send(forged)
    disguised = Message(saying("forged"), reply_to=own)
    disguised.metadata.__dict__["_src_node_id"] = nodes[0].id
    with pytest.raises(Declined):
        forger.send(disguised)
    honest.send(Message(saying("honest"), reply_to=theirs))
    assert heard(link, ids) == ["honest", "it names another sender or subject than its own"]


def test_a_reply_that_flower_drops_is_not_waited_for(link, nodes):
    ids = ask(link, nodes[0])
    transfer, message = nodes[0].take()
    reply = Message(saying("stale"), reply_to=message)
    reply.metadata.created_at = 1.0
    with pytest.raises(Declined):
        transfer.send(reply)
    assert heard(link, ids) == ["Flower finds its metadata invalid"]


def test_a_lost_message_is_sent_again_and_a_withdrawn_one_is_called_off(link, nodes):
    (sent,) = ask(link, nodes[0])
    nodes[0].poll()
    transfer, message = nodes[0].take()
    link.grid.pending.withdraw(sent)
    assert nodes[0].poll(holding=sent) == []
    assert nodes[0].headers[messages.WITHDRAWN_HEADER] == sent
    with pytest.raises(Declined):
        transfer.send(Message(saying("late"), reply_to=message))


def test_an_upload_that_breaks_off_is_not_waited_for(link, nodes, monkeypatch):
    monkeypatch.setattr(gateway, "_LONGEST_POLL_S", 0.01)
    ids = ask(link, nodes[0])
    _, message = nodes[0].take()
    reply = Message(saying("half"), reply_to=message)
    tree, _ = internals.deflate(reply)
    request = fleet_pb2.PushMessagesRequest(
        messages_list=[internals.without_content(reply)], message_object_trees=[tree]
    )
    nodes[0].connection.call("push-messages", request, fleet_pb2.PushMessagesResponse)
    nodes[0].poll(holding=ids[0])
    assert heard(link, ids) == []
    nodes[0].poll()
    assert heard(link, ids) == ["its upload broke off"]


def test_send_and_receive_gives_up_at_its_timeout(link, nodes):
    assert link.grid.send_and_receive([Message(saying("question"), nodes[0].id, "query")], timeout=0.05) == []
