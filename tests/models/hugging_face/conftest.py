import socket

import pytest

from tests.tiny_models import save_model


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def gpt(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("gpt"), is_causal=True)


@pytest.fixture(autouse=True)
def _calls_nobody(monkeypatch):
    """Libraries swallow a failed request, so each attempt is noted."""
    hosts, look_up = [], socket.getaddrinfo

    def loopback_only(host, *rest, **options):
        if host not in ("127.0.0.1", "localhost", None):
            hosts.append(host)
            raise OSError("no network")
        return look_up(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    yield
    assert hosts == []
