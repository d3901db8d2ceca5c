import sys

import pytest

from fedplat.core.errors import RunError
from fedplat.deployment.launcher import Clients


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Starts stand-ins for fedplat's processes: one that waits, or one that runs a script and has ended."""
    stand_in = tmp_path / "python"
    stand_in.write_text('#!/bin/sh\neval "$SCRIPT"\n')
    stand_in.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(stand_in))
    clients = Clients(tmp_path)

    def start(role, number, script=None):
        clients.start(role, number, [], {"SCRIPT": script or "read line"})
        if script:
            clients._children[-1].process.wait()
        return clients

    yield start
    clients.kill()


def test_a_dead_client_matters_once_too_few_are_left(launch):
    launch("client", 0)
    clients = launch("client", 1, "echo Error: no data; echo bye; exit 2")
    clients.check(needed=1)
    with pytest.raises(RunError, match=r"^client 1 ended with status 2\. It said: no data$"):
        clients.check(needed=2)


def test_a_dead_edge_matters_unless_any_one_client_will_do(launch):
    for role, number in (("client", 0), ("client", 1), ("edge", 0)):
        launch(role, number)
    clients = launch("edge", 1, "kill -9 $$")
    clients.check(needed=1)
    with pytest.raises(RunError, match=r"^edge 1 was ended by signal 9\.$"):
        clients.check(needed=2)
    clients.fail_over = True
    clients.check(needed=2)
