"""fedplat's apps under Flower's own SuperLink, SuperNode and `flwr run`."""

from pathlib import Path

import pytest

import fedplat
from tests.helpers import weight_gap
from tests.stock_flower import stock_flower


@pytest.mark.slow
def test_flwr_run_with_a_stock_node_and_a_fedplat_client(start):
    Path("app").mkdir()
    Path("app/experiment.toml").write_text(
        'rounds = 1\nmodel = "linear"\ndata = { kind = "synthetic", clients = 2 }\n'
        'engine.device = "cpu"\noutput.report = false\n'
    )
    assert start("init", "init", "--flower-app", "app").status() == 0
    with stock_flower(Path("flower").resolve(), nodes=[0]) as flower:
        client = start("client", "client", "app/experiment.toml", "--server", flower.address, "--number", 1)
        deployed = flower.run(Path("app"), Path("out").resolve())
        assert client.status() == 0
    assert deployed.summary["aggregated"] == 2
    assert weight_gap(deployed, fedplat.simulate("app/experiment.toml", out="simulated")) < 1e-5
