"""What fedplat/flower/internals.py relies on in Flower. The gateway's tests cover the Fleet routes."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest
from flwr.supercore.primitives.asymmetric import public_key_to_bytes

import fedplat
from fedplat.deployment.certificates import new_key, public_pem
from fedplat.flower import internals
from fedplat.flower.server import gateway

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


def test_a_public_key_is_written_as_flower_writes_it():
    key = new_key()
    assert public_pem(key) == public_key_to_bytes(key.public_key())


@pytest.mark.slow
def test_each_route_of_the_gateway_is_one_of_flowers_own():
    from flwr.superlink.main import create_app

    assert {internals.FLEET_PREFIX + route for route in gateway.ROUTES} < set(create_app().openapi()["paths"])
