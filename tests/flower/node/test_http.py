"""A node's requests over real links, with real clocks."""

import contextlib
import random
import socket
import threading
import time
from dataclasses import replace

import pytest

import fedplat
from fedplat.deployment.address import Address
from fedplat.flower.node import http, transfer
from fedplat.flower.node.loop import run_node
from fedplat.flower.protocol import messages
from fedplat.flower.protocol.content import pack
from tests.processes import free_port
from tests.threads import SMALL, deploy

SKEWED = """
import datetime, time
real, Real = time.time, datetime.datetime
time.time = lambda: real() + 3600 * {hours}
now = classmethod(lambda cls, tz=None: cls.fromtimestamp(time.time(), tz))
datetime.datetime = type("datetime", (Real,), dict(now=now))
"""


def test_sites_whose_clocks_are_far_out(start):
    address, settings = f"127.0.0.1:{free_port()}", ("--set", "data.clients=2", "--set", "model=linear")
    sites = [
        start(f"site-{n}", "client", *settings, "--server", address, "--number", n, prelude=SKEWED.format(hours=hours))
        for n, hours in enumerate((15, -30))
    ]
    run = fedplat.serve(SMALL, listen=address, health="0")
    assert (run.summary["aggregated"], [site.status() for site in sites]) == (6, [0, 0])


def test_a_stop_cuts_a_pause_short(monkeypatch):
    monkeypatch.setattr(http, "_BACK_OFF", lambda state: 1e6)
    stop, outcomes = threading.Event(), [http.Unreachable(), http.Declined()]

    def attempt():
        stop.set()
        raise outcomes.pop(0)

    with pytest.raises(http.Declined):
        http.retrying(stop, http.Unreachable)(attempt)


def test_pauses_double_up_to_a_limit_and_leave_the_global_generator_alone():
    before = random.getstate()
    pauses_s = []
    retry = http.retrying(threading.Event(), ZeroDivisionError).copy(sleep=pauses_s.append)
    retry(lambda: 1 / (len(pauses_s) // 9))
    for pause_s, most_s in zip(pauses_s, [0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 4, 4], strict=True):
        assert most_s / 2 <= pause_s <= most_s
    assert random.getstate() == before


def through_a_slow_link(bytes_per_s):
    def pump(source, sink, rate):
        with contextlib.suppress(OSError):
            while piece := source.recv(20_000):
                time.sleep(len(piece) / rate)
                sink.sendall(piece)
            sink.shutdown(socket.SHUT_WR)

    def attend_slowly(site, credentials, wait_s):
        def accept():
            with contextlib.suppress(OSError):
                while near := listener.accept()[0]:
                    far = socket.create_connection(credentials.server)
                    for ends in ((near, far, bytes_per_s), (far, near, 1e9)):
                        threading.Thread(target=pump, args=ends, daemon=True).start()

        with socket.create_server(("127.0.0.1", 0)) as listener:
            threading.Thread(target=accept, daemon=True).start()
            run_node(site, replace(credentials, server=Address(*listener.getsockname())), wait_s)

    return attend_slowly


def test_an_upload_outlasts_the_limit_of_a_request(monkeypatch):
    """The limit is scaled down, to under the time that each piece of this upload of 1.2 MB takes."""
    monkeypatch.setattr(transfer, "_PATIENCE_S", 0.2)
    settings = {"rounds": 1, "data.clients": 1, "model": {"kind": "mlp", "hidden": [4000]}, "train.epochs": 0.01}
    (task,) = deploy(settings, run_node=through_a_slow_link(1e6)).tasks()
    assert (task["outcome"], task["upload_s"] > 1) == ("aggregated", True)


@pytest.mark.parametrize("rounds", [1, 7])
def test_a_run_with_no_usable_reply_says_so(rounds):
    def garble(sites):
        for site in sites:
            site._train = lambda *arguments: pack(messages.Farewell())

    with pytest.raises(fedplat.RunError, match="no usable reply came from clients 0, 1") as error:
        deploy({"rounds": rounds}, alter=garble)
    assert "train.lr" not in str(error.value)


def test_so_does_a_simulation(simulate, caplog):
    simulate({"fleet.dropout": 1})
    assert "No reply came" in caplog.text
