"""A host and a port, as users write them."""

from __future__ import annotations

import ipaddress
import re
from typing import NamedTuple

from fedplat.core.errors import InputError

DEFAULT_PORT = 9460
DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"
_LABEL = r"[a-z0-9_-]{1,63}"
# urllib's urlsplit would let through user@host, tabs, an empty port, and text around the brackets.
_FORM = re.compile(rf"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>{_LABEL}(?:\.{_LABEL})*))(?::(?P<port>[0-9]{{1,5}}))?")
_LOOKS_LIKE_IP = re.compile(r"[\d.]+|.*:.*")


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, key: str) -> Address:
        """HOST:PORT, HOST alone, or a port alone, which is on loopback. `key` names the setting in errors."""
        bare = str(text).strip().lower()
        if match := _FORM.fullmatch(f"127.0.0.1:{bare}" if bare.isdecimal() else bare):
            address = cls(match["ipv6"] or match["name"], int(match["port"] or DEFAULT_PORT))
            if address.port < 2**16 and (address.ip or not _LOOKS_LIKE_IP.fullmatch(address.host)):
                return address
        raise InputError(f"{key}: found {text!r}. Write HOST:PORT, as in {DEFAULT_ADDRESS} or [::1]:{DEFAULT_PORT}.")

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def is_loopback(self) -> bool:
        return self.ip.is_loopback if self.ip else self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
