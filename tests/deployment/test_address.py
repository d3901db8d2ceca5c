import pytest

from fedplat.core.errors import InputError
from fedplat.deployment.address import Address


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("9000", ("127.0.0.1", 9000)),
        (" FL.Example.org ", ("fl.example.org", 9460)),
        ("my_host:080", ("my_host", 80)),
        ("[::1]", ("::1", 9460)),
        ("[127.0.0.1]:80", ("127.0.0.1", 80)),
    ],
)
def test_what_is_an_address(text, expected):
    assert Address.parse(text, "--server") == expected


@pytest.mark.parametrize(
    "text",
    [
        *("", "https://host:1", "host:1/path", "user@host:1", "host\t:1", "a..b", "höst"),
        *("host:", "host:65536", "\N{ARABIC-INDIC DIGIT NINE}"),
        *("1.2.3:4", "::1", "x[::1]y:80", "[fe80::1%eth0]:1"),
    ],
)
def test_what_is_not(text):
    with pytest.raises(InputError, match=r"--server: found .* Write HOST:PORT"):
        Address.parse(text, "--server")
