"""A client that sends bad replies costs only its own update. Client 1 is the bad one."""

import json
import math
import struct

import pytest
import torch
from flwr.app import Error

from fedplat.flower.protocol.payload import Payload
from tests.helpers import clients_of, weight_gap
from tests.threads import deploy


def header(**changes):
    def change(content):
        content.header = json.dumps(json.loads(content.header) | changes)

    return change


def payload(make):
    def change(content):
        content.payload = Payload(make(content.payload.data))

    return change


BAD = [
    (payload(lambda data: data[:-4]), "it holds 2,600 bytes, where the model has 2,604"),
    (payload(lambda data: data + b"\0"), "it holds 2,605 bytes"),
    (payload(lambda data: b"\x09" + data[1:]), "it has wire format 9"),
    (payload(lambda data: data[:4] + struct.pack("<f", math.nan) + data[8:]), "its update is not finite"),
    (payload(lambda data: data[:-4] + struct.pack("<f", -math.inf)), "its update is not finite"),
    (payload(lambda data: data[:4] + struct.pack("<f", 3e38) + data[8:]), "its update is too large to add up"),
    (payload(lambda data: bytes(2**20)), "it is larger than the 68,140 bytes that it may have"),
    (header(version=99), "it starts from model version 99"),
    (header(client=0), "it is signed as client 0"),
    (header(round=1), "it is signed as client 1 in round 1"),
    (header(samples=10**9), "it claims 1,000,000,000 samples, and the client joined with 718"),
    (header(samples=-1), "its header is malformed (samples:"),
    (header(steps=10**6), "it claims 1,000,000 steps of 20, and the plan allows 36 of 20"),
    (header(batch_size=700), "it claims 36 steps of 700"),
    (header(loss=1e30), "its loss of 1e+30 is above evaluate.max_loss"),
    (header(loss=None), "its update is not finite"),
    (header(compute_s=math.nan), "its header is malformed (compute_s:"),
    (header(module="os:system"), "its header is malformed (module:"),
    (lambda content: vars(content).update(header="[" * 10**5), "its header is malformed"),
    (lambda content: vars(content).update(header=" " * 10**6), "its header is not text of at most"),
    (lambda content: vars(content).update(header=" " * 10**7), "it has a piece of more than"),
]


def tampering(change):
    """Lets `change(answer, number)` alter client 1's replies to tasks, which are numbered from 0."""

    def alter(sites):
        honest, numbers = sites[1].answer, iter(range(1000))

        def answer(message, *rest):
            reply = honest(message, *rest)
            return change(reply, next(numbers)) or reply if message.kind == "train" else reply

        sites[1].answer = answer

    return alter


@pytest.mark.slow
def test_each_bad_reply_is_refused_and_recorded_with_its_client(caplog):
    rounds = {"rounds": len(BAD)}
    run = deploy(rounds, alter=tampering(lambda reply, number: BAD[number][0](reply)))
    tasks = [[task for task in run.tasks() if task["client"] == client] for client in (0, 1)]
    assert {task["outcome"] for task in tasks[0]} == {"aggregated"}
    for task, (_, cause) in zip(tasks[1], BAD, strict=True):
        assert task["outcome"] == "refused", cause
        assert cause in task["cause"]
        assert f"Round {task['round']}: refused the reply of client 1: {task['cause']}" in caplog.text

    def fail(reply, number):
        return Error(0, "=cmd()\r\n" + "x" * 10**5)

    without = deploy(rounds, alter=tampering(fail))
    assert weight_gap(run, without) == 0
    assert ",'=cmd() xxx" in (without.path / "tasks.csv").read_text()
    assert max(len(task["cause"] or "") for task in without.tasks()) == 300


def test_reported_times_cannot_exceed_the_servers_own():
    run = deploy({"strategy": "amble"}, alter=tampering(lambda reply, _: header(compute_s=1e9)(reply)))
    for task in run.tasks():
        phases = sum(task[f"{phase}_s"] for phase in ("download", "probe", "compute", "upload"))
        assert phases == pytest.approx(task["busy_s"], abs=0.01)


@pytest.mark.parametrize(("limit", "counted"), [("none", 1000), (50, 50), (5000, 1000)])
def test_a_claimed_weight_is_capped(limit, counted, caplog):
    own = clients_of([10, 20, 1000])
    overrides = {"rounds": 1, "data.clients": 3, "deploy.max_samples": limit, "train.batch_size": 1000}
    start = torch.nn.Linear(4, 3)
    run = deploy(overrides, own=own, model=start, test_data=own[0])
    assert sorted(task["samples"] for task in run.tasks()) == [10, 20, counted]
    assert ("Client 2 claims 1,000 samples" in caplog.text) == (counted < 1000)
    steps = [torch.autograd.grad(torch.nn.functional.cross_entropy(start(x), y), start.bias)[0] for x, y in own]
    mean = sum(step * weight for step, weight in zip(steps, (10, 20, counted), strict=True)) / (30 + counted)
    torch.testing.assert_close(run.state_dict()["bias"], start.bias.detach() - 0.1 * mean)
