import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedplat
from fedplat.config.bundles import read_bundle
from fedplat.deployment.address import Address
from fedplat.deployment.certificates import new_key, private_pem
from fedplat.deployment.invitations import Token
from fedplat.flower.node import enrolment
from fedplat.services.site import enrolling
from fedplat.services.site.settings import SiteFile
from tests.federation import COLUMNS, Federation, write_clinic, write_site
from tests.processes import free_port, status_of, until
from tests.threads import SMALL

TOKEN = Token(Address("fl.example.org", 9460), 7, bytes(range(16)), bytes(18))


@given(st.integers(0, len(str(TOKEN)) - 1), st.sampled_from(["", *"abz27./:"]))
def test_a_token_with_a_slip_in_it_is_refused(place, letter):
    text = str(TOKEN)
    assert Token.parse(f' "{text[:place]}\r\n  {text[place:].upper()}" ') == TOKEN
    if letter != text[place]:
        with pytest.raises(fedplat.InputError, match="cut short or mistyped"):
            Token.parse(text[:place] + letter + text[place + 1 :])


def test_a_token_works_once_and_only_the_public_key_travels(federation):
    token, data = fedplat.invite(federation.hub, "hill")["hill"], {"clinics": write_clinic("hill")}
    with pytest.raises(fedplat.InputError, match=r"--columns.*The token has not been used"):
        fedplat.enrol(token, data=data)
    assert fedplat.enrol(token, data=data, columns=COLUMNS) == "hill"
    site = SiteFile.read(Path("site.toml"))
    assert (site.policy, site.data["clinics"].columns) == (SiteFile().policy, COLUMNS)
    secrets = [private_pem(read_bundle(Path(site.key)).key).splitlines()[2], Token.parse(token).secret.hex().encode()]
    stored = b"".join(path.read_bytes() for path in federation.hub.rglob("*") if path.is_file() and path.name[0] != ".")
    assert (any(secret in stored for secret in secrets), Path(site.key).stat().st_mode & 0o077) == (False, 0)
    with pytest.raises(fedplat.InputError, match="the token has been used"):
        fedplat.enrol(token, "other.toml")
    assert not Path("other.toml").exists()


def test_a_token_that_is_stale_or_for_another_hub_is_refused(federation):
    tokens = fedplat.invite(federation.hub, ["revoked", "replaced", "guessed"]) | fedplat.invite(
        federation.hub, "old", days=1e-9
    )
    fedplat.revoke(federation.hub, "revoked")
    fedplat.invite(federation.hub, "replaced")
    right = Token.parse(tokens["guessed"])
    for token, message in (
        (tokens["revoked"], "revoked or replaced"),
        (tokens["replaced"], "revoked or replaced"),
        (tokens["old"], "has expired"),
        (right._replace(secret=bytes(16)), "is unknown"),
        (right._replace(pin=bytes(18)), "is not the hub that made this token"),
    ):
        with pytest.raises(fedplat.InputError, match=message):
            fedplat.enrol(str(token))
    with pytest.raises(fedplat.RunError, match="The token has not been used"):
        fedplat.enrol(str(right._replace(server=Address("127.0.0.1", free_port()))))
    assert fedplat.enrol(str(right)) == "guessed"


def test_an_enrolment_or_a_renewal_that_is_cut_short_can_be_run_again(federation, monkeypatch):
    token = fedplat.invite(federation.hub, "a")["a"]
    for command in (lambda: fedplat.enrol(token), fedplat.renew):
        with monkeypatch.context() as patch:
            patch.setattr(enrolling, "_keep", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                command()
        command()
    before = read_bundle(Path("site-key.toml"))
    fedplat.renew()
    assert [path.name for path in (federation.hub / "keys/allowed").iterdir()] == ["0.pub"]
    with pytest.raises(fedplat.InputError, match="its key is revoked"):
        enrolment.announce(replace(before, reread=None), new_key())


def test_a_site_cannot_announce_anothers_key(federation):
    a, b = (enrolment.enrol(Token.parse(token), new_key()) for token in fedplat.invite(federation.hub, "a,b").values())
    with pytest.raises(fedplat.RunError, match="used here before"):
        enrolment.announce(a, b.key)


def test_a_released_kind_of_bundle_works_with_a_hub(monkeypatch):
    port = free_port()
    monkeypatch.setattr("tests.federation.free_port", lambda: port)
    (bundle,) = fedplat.make_keys("hub/keys", server=f"127.0.0.1:{port}", clients=1)
    write_site("old", key=str(bundle))
    with closing(Federation()) as federation:
        federation.start("old")
        assert federation.run().setup["client_names"] == ["client-0"]


def test_a_client_of_a_plain_server_can_make_its_own_key():
    address = f"127.0.0.1:{free_port()}"
    fedplat.make_keys("keys", server=address, clients=1)
    fedplat.revoke("keys", 0)
    token, settings = fedplat.invite("keys", "client-0")["client-0"], {"data.clients": 1, "rounds": 1}
    options = {"overrides": settings, "keys": "keys", "listen": address, "health": "0", "out": "out"}
    (server := threading.Thread(target=fedplat.serve, args=(SMALL,), kwargs=options)).start()
    until(lambda: status_of("out"))
    fedplat.enrol(token)
    assert fedplat.join(SMALL, overrides=settings, bundle="site-key.toml") == 1
    server.join()
