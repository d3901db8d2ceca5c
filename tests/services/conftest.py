from contextlib import closing

import pytest

from fedplat.flower.protocol import fleet
from tests.federation import Federation


@pytest.fixture
def federation(monkeypatch):
    # A site hears of its own file, and of a stop, at its next poll.
    monkeypatch.setattr(fleet, "HOLD_S", 0.2)
    with closing(Federation()) as own:
        yield own
