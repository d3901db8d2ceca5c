"""The gateway, asked by nodes that do not follow the rules."""

import base64
import http.client
import json
import os
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from flwr.app import Error

from fedplat.api.keys import credentials_for
from fedplat.deployment.listener import Listening, bind
from fedplat.flower import internals
from fedplat.flower.internals import fleet_pb2, message_pb2, node_pb2
from fedplat.flower.node.http import Connection, Declined, UnknownNode, Unreachable
from fedplat.flower.node.poller import Incoming
from fedplat.flower.node.responder import Responder
from fedplat.flower.node.transfer import Transfer
from fedplat.flower.protocol import fleet
from fedplat.flower.protocol.content import PROTOCOL, Content, Message
from fedplat.flower.protocol.payload import Payload
from fedplat.flower.server import gateway, nodes
from fedplat.flower.server.endpoint import endpoint
from fedplat.flower.server.link import Outgoing
from tests.processes import until

LARGE = os.urandom(5 * 2**18 + 7)


class Node(Responder):
    def __init__(self, opened, credentials=None):
        super().__init__(0, Path())
        self.connection = Connection(credentials or credentials_for(str(opened.address), None, False, 0))
        request = fleet_pb2.ActivateNodeRequest()
        self.id = self.connection.call("activate-node", request, fleet_pb2.ActivateNodeResponse, 60).node_id

    def answer(self, message, *rest):
        return message.content

    def headers(self):
        return self.connection._signature() | {fleet.PROTOCOL_HEADER: str(PROTOCOL), fleet.NODE_HEADER: str(self.id)}

    def poll(self, holding=""):
        node, kind = node_pb2.Node(node_id=self.id), fleet_pb2.PullMessagesResponse
        headers = {fleet.HOLDING_HEADER: holding, fleet.NODE_HEADER: str(self.id), fleet.HOLD_HEADER: "0"}
        response, self.told = self.connection.post("pull-messages", fleet_pb2.PullMessagesRequest(), kind, 60, headers)
        pairs = zip(response.messages_list, response.message_object_trees, strict=True)
        return [Incoming(node, message, tree) for message, tree in pairs]

    def take(self):
        (incoming,) = self.poll()
        return Transfer(self.connection, incoming, self)


@pytest.fixture
def opened():
    listening = Listening.of("0", None, None, False)
    with bind(listening.address, "") as bound, endpoint(listening, bound, 60, Path()) as own:
        yield own
        assert len(own.link) == 0


@pytest.fixture
def pair(opened):
    both = [Node(opened), Node(opened)]
    yield both
    for node in both:
        node.connection.close()


def ask(opened, node, data=b""):
    sent = Outgoing(os.urandom(4).hex(), node.id, Message("query", Content("question", Payload(data))), len(LARGE))
    opened.link.send([sent])
    return sent.id


def heard(opened):
    return [body.reason if isinstance(body, Error) else body.header for _, body in opened.link.collect()]


def announced(transfer, data):
    metadata = message_pb2.Metadata(reply_to_message_id=transfer._incoming.id)
    return transfer._announce(*fleet.to_proto(Content("half", Payload(data)), metadata))


def test_nothing_but_the_fleet_routes_is_served(opened):
    served = [f"/v1/fleet/{route}" for route in gateway.ROUTES]
    others = ["/v1/control/start-run", "/v1/fleet/../control/start-run", "/v1/fleet/get-fab", "/docs", "/metrics"]
    for method, path, status in [
        *((method, path, 404) for path in [*others, "/v1/fleet/pull-object/"] for method in ("GET", "POST")),
        *(("GET", path, 404) for path in served),
        *(("POST", path, 401) for path in served),
    ]:
        with closing(http.client.HTTPConnection(*opened.address)) as connection:
            connection.request(method, path)
            assert connection.getresponse().status == status, path


def begin_request(opened, route, headers, length):
    """Sends the headers alone."""
    connection = http.client.HTTPConnection(*opened.address, timeout=60)
    connection.request("POST", internals.FLEET_PREFIX + route, headers={**headers, "content-length": length})
    return connection


def refusal_on(connection):
    response = connection.getresponse()
    return response.status, json.load(response)["refusal"]


def test_the_key_is_checked_before_the_body_is_read(opened):
    with closing(begin_request(opened, "push-object", {}, 1000)) as connection:
        assert refusal_on(connection) == (401, "the request has no valid signature")


def test_a_body_is_refused_as_soon_as_it_is_too_large(opened, pair):
    with closing(begin_request(opened, "pull-object", pair[0].headers(), 10**9)) as connection:
        connection.send(bytes(2**12 + 1))
        assert refusal_on(connection) == (413, "it has a piece of more than 4,096 bytes")


def test_a_body_that_is_not_protobuf_is_refused(opened, pair):
    with closing(begin_request(opened, "push-messages", pair[0].headers(), 1)) as connection:
        connection.send(b"\xff")
        assert refusal_on(connection) == (400, "the request is not valid protobuf")


def test_a_node_that_states_no_protocol_is_told_why_it_cannot_join(opened, pair):
    with closing(begin_request(opened, "activate-node", pair[0].connection._signature(), 0)) as connection:
        assert "an earlier release of fedplat" in refusal_on(connection)[1]


def test_a_node_whose_poll_is_cut_off_gives_way_to_its_successor(opened, pair):
    sent, node = ask(opened, pair[0]), opened.link.connected.get(pair[0].id)
    pair[0].poll()
    with pytest.raises(Declined, match="another node with this key"):
        Node(opened, pair[0].connection.credentials)
    with closing(begin_request(opened, "pull-messages", pair[0].headers() | {fleet.HOLDING_HEADER: sent}, 0)):
        until(lambda: node.due_s > time.monotonic())
    until(lambda: node.cut_s)
    successor = Node(opened, pair[0].connection.credentials)
    assert set(opened.link.nodes()) == {successor.id, pair[1].id}
    assert [body.code for _, body in opened.link.collect()] == [internals.ErrorCode.NODE_UNAVAILABLE]
    with pytest.raises(UnknownNode, match="has not joined"):
        pair[0].poll()


def test_silence_counts_only_while_the_server_listens(monkeypatch):
    now_s, left = [0.0], []
    monkeypatch.setattr(nodes, "time", type("Clock", (), {"monotonic": lambda: now_s[0]}))
    connected = nodes.Nodes(15, lambda: None, left.append)
    (node := connected.activate(0)).hear()
    for now_s[0] in (100, *range(101, 113)):
        connected.sweep(1)
    assert left == []
    for now_s[0] in (113, 114):
        connected.sweep(1)
    assert left == [node]


def test_a_signature_must_be_the_keys_own(pair):
    victim, thief = pair
    stolen = base64.b64encode(victim.connection.public_key).decode()
    thief.connection._signature()[internals.SIGNATURE_HEADERS[0]], thief.id = stolen, victim.id
    with pytest.raises(UnknownNode, match="no valid signature"):
        thief.poll()


@pytest.mark.parametrize("skew_s", [-86_400, 86_400])
def test_a_node_with_a_wrong_clock_takes_the_servers(opened, pair, skew_s):
    pair[0].connection._skew_s = skew_s
    with pytest.raises(UnknownNode):
        pair[0].poll()
    sent = ask(opened, pair[0])
    assert [incoming.id for incoming in pair[0].poll()] == [sent]
    opened.link.withdraw(sent)


def test_only_the_first_answer_counts(opened, pair):
    ask(opened, pair[0])
    transfer = pair[0].take()
    transfer.send(Content("first"))
    transfer.send(Content("second"))
    assert heard(opened) == ["first"]


def test_a_node_cannot_answer_for_another_or_read_its_messages(opened, pair):
    ask(opened, pair[0], LARGE)
    honest = pair[0].take()
    theirs = honest._incoming
    forger = Transfer(
        pair[1].connection, Incoming(node_pb2.Node(node_id=pair[1].id), theirs.message, theirs.tree), None
    )
    forger.send(Content("forged"))
    request = message_pb2.PullObjectRequest(object_id=theirs.tree.children[0].object_id)
    assert not forger._call("pull-object", request, message_pb2.PullObjectResponse).object_found
    honest.send(Content("honest"))
    assert heard(opened) == ["honest"]


def test_a_lost_message_is_sent_again_and_a_withdrawn_one_is_called_off(opened, pair):
    sent = ask(opened, pair[0])
    pair[0].poll()
    transfer = pair[0].take()
    opened.link.withdraw(sent)
    assert (pair[0].poll(holding=sent), pair[0].told[fleet.WITHDRAWN_HEADER]) == ([], sent)
    transfer.send(Content("late"))
    assert heard(opened) == []


def test_an_upload_that_breaks_off_is_not_waited_for(opened, pair):
    sent, files = ask(opened, pair[0]), psutil.Process().num_fds()
    announced(pair[0].take(), LARGE)
    pair[0].poll(holding=sent)
    assert heard(opened) == []
    pair[0].poll()
    assert heard(opened) == ["its upload broke off"]
    assert psutil.Process().num_fds() <= files


def test_a_damaged_piece_or_too_large_an_answer_is_refused(opened, pair):
    ask(opened, pair[0])
    accepted = announced(transfer := pair[0].take(), LARGE)
    with pytest.raises(Declined):
        transfer._push(accepted.session_id, accepted.objects_to_push[0], bytes(2**18))
    ask(opened, pair[0])
    with pytest.raises(Declined):
        announced(pair[0].take(), LARGE + b"!")
    assert heard(opened) == [
        "one of its pieces is damaged or out of order",
        f"it is larger than the {len(LARGE):,} bytes that it may have",
    ]


@pytest.mark.parametrize("is_answer_lost", [False, True])
def test_a_cut_transfer_repeats_one_piece_at_most(opened, pair, monkeypatch, is_answer_lost):
    ask(opened, pair[0], LARGE)
    transfer, call, routes = pair[0].take(), pair[0].connection.call, []

    def cutting(route, *rest):
        routes.append(route)
        if routes.count(route) != 3 - 2 * (route == "push-messages"):
            return call(route, *rest)
        if is_answer_lost:
            call(route, *rest)
        raise Unreachable

    monkeypatch.setattr(pair[0].connection, "call", cutting)
    transfer.run()
    ((_, echo),) = opened.link.collect()
    assert echo.payload.data == LARGE
    assert [routes.count(route) for route in ("pull-object", "push-messages", "push-object")] == [7, 2, 7]
