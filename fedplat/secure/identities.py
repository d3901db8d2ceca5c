"""A site's lasting key, and the roster of the sites that it accepts as neighbours. The server has a part in neither.

Both are in OpenSSH's formats.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from fedplat.core.errors import InputError, unreadable
from fedplat.core.files import write_atomically, writing
from fedplat.core.text import text_lines
from fedplat.secure.protocol.ledger import SumLedger
from fedplat.secure.protocol.participant import Trust


def _text(path: Path) -> str:
    try:
        return "".join(text_lines(path))
    except OSError as error:
        raise unreadable(path, error) from error


def roster_line(path: Path) -> str:
    """What other sites list for the identity in `path`. It is made if there is none."""
    if not path.exists():
        key = Ed25519PrivateKey.generate()
        text = key.private_bytes(formats.Encoding.PEM, formats.PrivateFormat.OpenSSH, formats.NoEncryption())
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, text, secret=True)
    public = read_identity(path).public_key().public_bytes(formats.Encoding.OpenSSH, formats.PublicFormat.OpenSSH)
    return f"{public.decode()} {'-'.join(path.stem.split())}"


def read_identity(path: Path) -> Ed25519PrivateKey:
    try:
        key = formats.load_ssh_private_key(_text(path).encode(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(f"{path} is not an identity from `fedplat identity`, or an Ed25519 key with no password.")
    return key


def read_roster(path: Path) -> set[bytes]:
    roster = set()
    for number, line in enumerate(map(str.strip, _text(path).splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        try:
            key = formats.load_ssh_public_key(" ".join(line.split()[:2]).encode())
        except (ValueError, UnsupportedAlgorithm):
            key = None
        # A file that lacked its last line end, joined to another, would lose a site without a word.
        if not isinstance(key, Ed25519PublicKey) or line.count("ssh-ed25519") > 1:
            raise InputError(f"{path}, line {number}: it should be one line as `fedplat identity` prints it.")
        roster.add(key.public_bytes_raw())
    return roster


def site_trust(identity: Path, roster: Path, ledger: SumLedger, min_clients: int) -> Trust:
    key, accepted = read_identity(identity), read_roster(roster)
    if (own := key.public_key().public_bytes_raw()) not in accepted:
        raise InputError(
            f"{roster} lacks this site's own line, so the other sites' rosters may too. "
            f"`fedplat identity {identity}` prints it."
        )
    if len(accepted) < min_clients:
        raise InputError(f"{roster} lists {len(accepted)} sites, and a secure sum needs {min_clients}.")
    return Trust(key, accepted - {own}, ledger, min_clients)


def simulated_trust(min_clients: int) -> Callable[[int], Trust]:
    """Each simulated client gets a key when it is first selected, and all of them trust each other."""
    roster, trusts = set[bytes](), dict[int, Trust]()

    def trust_of(client: int) -> Trust:
        if client not in trusts:
            trusts[client] = Trust(key := Ed25519PrivateKey.generate(), roster, SumLedger(), min_clients)
            roster.add(key.public_key().public_bytes_raw())
        return trusts[client]

    return trust_of
