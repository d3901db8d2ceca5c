"""What fedplat/flower/internals.py relies on in Flower. The gateway's tests cover the Fleet routes."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest
from flwr.app import Message
from flwr.supercore.primitives.asymmetric import public_key_to_bytes

import fedplat
from fedplat.deployment.job import JobSpec
from fedplat.deployment.keys import new_key, public_pem
from fedplat.flower import internals
from fedplat.flower.protocol import messages
from tests.fleet_api import held_by

PUBLIC = {"flwr.app", "flwr.clientapp", "flwr.serverapp"}


def test_one_module_has_every_internal_import():
    users = {
        path.name
        for path in Path(fedplat.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for name in ([node.module or ""] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names])
        if name.partition(".")[0] == "flwr" and name not in PUBLIC
    }
    assert users == {"internals.py"}


def test_flowers_telemetry_is_off():
    code = "import fedplat.flower.internals; from flwr.supercore import telemetry as t; print(t.FLWR_TELEMETRY_ENABLED)"
    bare = {key: value for key, value in os.environ.items() if not key.startswith("FLWR_")}
    assert subprocess.run([sys.executable, "-c", code], env=bare, capture_output=True, text=True).stdout == "0\n"


@pytest.fixture
def core(monkeypatch):
    monkeypatch.setenv("FLWR_DATABASE", "state.db")
    core = internals.SuperLinkCore(keyed=True)
    internals.speak_as_server(core.run.run_id)
    assert not Path("state.db").exists()
    return core


def test_a_key_is_one_node_that_is_online_for_as_long_as_we_say(core):
    key = new_key()
    assert public_pem(key) == public_key_to_bytes(key.public_key())
    node = core.register(public_pem(key))
    assert (core.register(public_pem(key)), core.online()) == (node, set())
    core.keep_online(node, 600)
    assert core.online() == {node}
    core.keep_online(node, 0)
    assert core.online() == set()


def test_a_cohort_shares_one_copy_of_a_large_model_and_none_is_left(core):
    payload, sent = messages.Payload(os.urandom(internals.CHUNK_BYTES + 1)), []
    for classes in (1, 2, 3):
        node = core.register(public_pem(new_key()))
        core.keep_online(node, 600)
        sent.append(core.store_objects(Message(messages.pack(JobSpec(classes=classes), payload), node, "train")))
        core.dispatch(sent[-1])
    own, shared = 1 + 3, 2 + 2
    assert held_by(core) == 3 * own + shared
    for message in sent:
        core.forget(message.metadata.message_id, [], [])
    assert held_by(core) == 0
