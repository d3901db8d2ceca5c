import pytest

from fedplat.clients.engines.batched.engine import BatchedEngine


@pytest.fixture
def no_fallback(monkeypatch):
    def refuse(self, chunk, weights, starts, cause):
        raise cause

    monkeypatch.setattr(BatchedEngine, "_try_again", refuse)
