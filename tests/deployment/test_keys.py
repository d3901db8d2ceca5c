import stat
import time
from pathlib import Path

import pytest

import fedplat
from fedplat.api.keys import credentials_for
from fedplat.deployment.address import Address
from fedplat.deployment.allowed_keys import AllowedKeys
from fedplat.deployment.keys import Keys


def test_keys_are_private_and_are_never_replaced_unasked():
    first = fedplat.make_keys("keys", server="fl.example.org", clients=2)
    before = [path.read_bytes() for path in first]
    assert {stat.S_IMODE(path.stat().st_mode) for path in (*first, Path("keys/server.key"))} == {0o600}
    fedplat.revoke("keys", 1)
    assert [path.name for path in fedplat.make_keys("keys", clients=3)] == ["client-2.toml"]
    assert first[0].read_bytes() == before[0]
    with pytest.raises(fedplat.InputError, match=r"no key to revoke in keys. Those with one: 0, 2"):
        fedplat.revoke("keys", 1)
    with pytest.raises(fedplat.InputError, match=r"are for fl.example.org:9460"):
        fedplat.make_keys("keys", server="other.example.org", clients=3)
    with pytest.raises(fedplat.InputError, match="is the bundle of client 0"):
        credentials_for(None, first[0], False, 1)


def test_a_damaged_bundle_does_not_show_its_key():
    (path,) = fedplat.make_keys("keys", server="localhost", clients=1)
    text = path.read_text()
    path.write_text(text.replace('key = """', "key = 1"))
    with pytest.raises(fedplat.InputError) as caught:
        credentials_for(None, path, False, None)
    assert str(caught.value) == f"{path} is damaged, or is not a bundle from `fedplat keys`. Copy it again."
    path.write_text(text.replace("format = 1", "format = 2"))
    with pytest.raises(fedplat.InputError, match="Upgrade fedplat"):
        credentials_for(None, path, False, None)


def test_a_missing_bundle_is_not_called_damaged():
    with pytest.raises(fedplat.InputError, match=r"cannot read none\.toml"):
        credentials_for(None, Path("none.toml"), False, None)


def test_no_words_in_a_bundle_get_its_lines_quoted():
    Path("bundle.toml").write_text("key = secret Upgrade fedplat")
    with pytest.raises(fedplat.InputError, match="is damaged") as caught:
        credentials_for(None, Path("bundle.toml"), False, None)
    assert "secret" not in str(caught.value)


def test_a_new_key_works_at_once():
    allowed = AllowedKeys(keys := Keys.create(Path("keys"), Address.parse("localhost:9460", "")))
    for client in (0, 1):
        keys.issue(client + 1)
        assert allowed.client_of(keys.key_path(client).read_bytes()) == client
        time.sleep(0.02)
