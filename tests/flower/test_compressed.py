"""Compression on real clients: state that outlasts restarts and refusals, and payloads that cannot be trusted."""

from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from flwr.app import Error

import fedplat
from fedplat.compression.bits import varint
from tests.flower.test_untrusted import header, payload, tampering
from tests.helpers import weight_gap
from tests.threads import deploy, site_of

SPARSE = {"rounds": 4, "strategy.codec": {"kind": "topk", "density": 0.1}, "strategy.downlink": "changes"}
SEQUENTIAL = {"data.clients": 2, "engine.kind": "sequential"}


def restarting(settings, forget=False):
    """Client 1 is a new process for every message, as on a stock SuperNode."""

    def alter(sites):
        honest = sites[1].answer

        def answer(message, *rest):
            if not message.kind.startswith("train"):
                return honest(message, *rest)
            if forget:
                Path("state-1/state.safetensors").unlink(missing_ok=True)
            with ExitStack() as stack:
                return site_of(stack, 1, settings).answer(message, *rest)

        sites[1].answer = answer

    return alter


@pytest.mark.parametrize("kind", ["sage", "deft", "nested-dithered"])
def test_a_client_that_restarts_loses_nothing(simulate, kind):
    settings = SPARSE | {"strategy.codec": kind, "strategy.downlink": "topk"}
    deployed, simulated = deploy(settings, alter=restarting(settings)), simulate(settings | SEQUENTIAL)
    assert weight_gap(deployed, simulated) == 0
    assert deployed.summary["down_bytes"] == simulated.summary["down_bytes"]


def test_a_client_that_lost_its_copy_is_sent_the_model_and_both_are_counted():
    run = deploy(SPARSE, alter=restarting(SPARSE, forget=True))
    assert run.summary["aggregated"] == 8
    steady, forgetful = ([t["down_bytes"] for t in run.tasks() if t["client"] == client] for client in (0, 1))
    assert forgetful == [2604, *(size + 2604 for size in steady[1:])]


def test_state_from_another_run_is_not_used(simulate):
    deploy(SPARSE)
    assert weight_gap(deploy(SPARSE), simulate(SPARSE | SEQUENTIAL)) == 0


def test_a_bad_payload_is_refused_and_its_mass_comes_back(caplog):
    bad = [
        (payload(lambda data: data[:-1]), "it is cut short"),
        (payload(lambda data: data + b"\0"), "1 bytes too many"),
        (payload(lambda data: b"\x07" + data[1:]), "wire format 7"),
        (payload(lambda data: data[:2] + varint(10**12) + data[4:]), "about 1,000,000,000,000 values"),
        (payload(lambda data: bytes(2**20)), "it is larger than"),
        (header(residual_norm=-1.0), "its header is malformed"),
    ]
    settings = SPARSE | {"rounds": len(bad) + 1}
    run = deploy(settings, alter=tampering(lambda reply, n: bad[n][0](reply) if n < len(bad) else None))
    *refused, last = (task for task in run.tasks() if task["client"] == 1)
    for task, (_, cause) in zip(refused, bad, strict=True):
        assert (task["outcome"], cause in task["cause"]) == ("refused", True)
        assert f"Round {task['round']}: refused the reply of client 1: {task['cause']}" in caplog.text
    assert last["outcome"] == "aggregated"

    def lose(reply, number):
        return Error(0, "lost") if number < len(bad) else None

    assert weight_gap(run, deploy(settings, alter=tampering(lose))) == 0
    assert run.rounds[-1]["residual_norm"] > 1.5 * deploy(settings).rounds[-1]["residual_norm"]


def test_a_client_that_fails_in_the_second_exchange_costs_its_own_share():
    def alter(sites):
        honest = sites[1].answer
        sites[1].answer = lambda message, *rest: (
            Error(0, "it left") if message.kind == "train.again" else honest(message, *rest)
        )

    run = deploy({"strategy": "micro"}, alter=alter)
    assert {(task["client"], task["outcome"], task["cause"]) for task in run.tasks()} == {
        (0, "aggregated", None),
        (1, "dropped", "in the second exchange, it left"),
    }


def test_rounds_that_are_not_each_saved_are_refused():
    with pytest.raises(fedplat.InputError, match="each round must be saved"):
        deploy(SPARSE | {"output.checkpoint_every": 5})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_compression_on_cuda_deploys_as_it_simulates(simulate):
    settings = SPARSE | {"engine.device": "cuda", "model": {"kind": "mlp"}, "strategy.transform": "pufferfish"}
    assert weight_gap(deploy(settings), simulate(settings | SEQUENTIAL)) < 1e-5


def test_an_update_that_is_refused_for_its_loss_does_not_come_back():
    def alter(sites):
        honest = sites[1].answer

        def answer(message, *rest):
            if '"round": 2,' in message.content.header:
                header(lr=1e6)(message.content)
            return honest(message, *rest)

        sites[1].answer = answer

    run = deploy(SPARSE, alter=alter)
    assert run.summary["refused"] == 1
    assert run.summary["accuracy"] > 0.8
