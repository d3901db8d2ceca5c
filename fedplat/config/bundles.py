"""Reads a bundle: the file that holds a client's private key, and says whom it dials."""

from __future__ import annotations

import ssl
from functools import partial
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from pydantic import Field

from fedplat.config.toml_files import Document, validate
from fedplat.core.errors import InputError, UnknownFormat, UnreadableFile, printable
from fedplat.core.run_format import check_format
from fedplat.core.settings import Settings
from fedplat.deployment.address import Address
from fedplat.deployment.certificates import load_key
from fedplat.deployment.keys import KEYS_FORMAT, Credentials

MOST_CLIENTS = 10**7


class _Bundle(Settings):
    format: int
    server: str
    client: int = Field(ge=0, lt=MOST_CLIENTS)
    name: str = ""
    authority: str
    key: str


def _tidy_pem(text: str) -> str:
    return "".join(f"{line.strip()}\n" for line in text.splitlines() if line.strip())


def read_bundle(path: Path, address: Address | None = None, number: int | None = None) -> Credentials:
    try:
        document = Document.read(path)
        check_format(document.table.get("format"), path, KEYS_FORMAT)
        bundle = validate(_Bundle, document.table, document.place)
        authority = _tidy_pem(bundle.authority)
        ssl.create_default_context(cadata=authority)
        key = load_key(_tidy_pem(bundle.key).encode())
        server = address or Address.parse(bundle.server, str(path))
    except (UnreadableFile, UnknownFormat):
        raise
    except (ValueError, TypeError, ssl.SSLError, UnsupportedAlgorithm):
        # Other messages about a file quote its lines, and these hold a private key.
        raise InputError(f"{path} is damaged, or is not a bundle from `fedplat keys`. Copy it again.") from None
    if number not in (None, bundle.client):
        raise InputError(f"--number: found {number}, but {path} is the bundle of client {bundle.client}.")
    reread = partial(read_bundle, path.absolute(), address, bundle.client)
    return Credentials(server, bundle.client, key, authority, printable(bundle.name, 60), reread)
