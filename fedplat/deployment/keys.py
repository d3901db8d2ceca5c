"""A deployment's certificates and node keys: making them, revoking them, and reading them back.

keys.toml               the format, and the address that clients dial
ca.pem                  the deployment's own authority; its key signs one certificate and is not kept
server.pem, server.key  the server's certificate, for that address
allowed/N.pub           the public key of client N; the server follows this folder while it runs
revoked/                keys that were allowed once
bundles/client-N.toml   all that client N needs: the address, the authority, and its private key
"""

from __future__ import annotations

import datetime
import hashlib
import re
import time
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import tomli_w
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from fedplat.core.errors import InputError
from fedplat.core.files import is_vacant, locked, write_atomically
from fedplat.core.run_format import check_format
from fedplat.deployment.address import Address

#: The version of a keys folder, and of a bundle.
KEYS_FORMAT = 1
CERTIFICATE, PRIVATE_KEY = "server.pem", "server.key"
_MANIFEST = "keys.toml"
_BUNDLE_NOTE = "# A fedplat client's bundle. It holds a private key.\n"
_YEARS = 10
_RESCAN_S = 0.5
_PEM = serialization.Encoding.PEM


@dataclass(frozen=True)
class Credentials:
    """Whom a client dials, and who it is."""

    server: Address
    client: int
    key: ec.EllipticCurvePrivateKey
    #: The certificate that the server's must be signed by. None: no TLS, and the node registers its own key.
    authority: str | None = None


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def public_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.public_key().public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def fingerprint(public_key: bytes) -> str:
    return hashlib.sha256(public_key).hexdigest()[:12]


def _private_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def load_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem, None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("not an elliptic-curve key")
    return key


def _certificate(
    key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey, host: x509.GeneralName | None
) -> bytes:
    """The server's certificate for `host`, or without one the authority's own."""

    def name(owner: ec.EllipticCurvePrivateKey) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"fedplat {fingerprint(public_pem(owner))}")])

    authority = host is None
    # The server's key signs handshakes. The authority's signs certificates and revocation lists.
    usage = x509.KeyUsage(not authority, False, False, False, False, authority, authority, False, False)
    builder = (
        x509.CertificateBuilder(name(signer), name(key), key.public_key(), x509.random_serial_number())
        # A small device that has lost its clock starts again in some past year.
        .not_valid_before(datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC))
        .not_valid_after(datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=365 * _YEARS))
        .add_extension(x509.BasicConstraints(authority, 0 if authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
    )
    if host is not None:
        builder = builder.add_extension(x509.SubjectAlternativeName([host]), critical=False)
        builder = builder.add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    return builder.sign(signer, hashes.SHA384()).public_bytes(_PEM)


class Keys:
    """A keys folder. Nothing in it is ever overwritten but a renewed client's bundle."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            manifest = tomllib.loads((folder / _MANIFEST).read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise InputError(
                f"cannot read {folder / _MANIFEST}: {cause}. Name a folder that `fedplat keys` made."
            ) from error
        check_format(manifest.get("format"), folder / _MANIFEST, KEYS_FORMAT)
        self.server = Address.parse(manifest.get("server", ""), str(folder / _MANIFEST))
        self._allowed: dict[bytes, int] = {}
        self._scanned_s, self._scanned_ns = -_RESCAN_S, 0

    @classmethod
    def create(cls, folder: Path, server: Address) -> Keys:
        if not server.port or (server.ip and server.ip.is_unspecified):
            raise InputError(f"--server: found {server}, but it should be the name and port that clients will dial.")
        if not is_vacant(folder):
            raise InputError(f"{folder} is not empty, and holds no keys of fedplat's. Choose another folder.")
        authority, key = new_key(), new_key()
        host = x509.IPAddress(server.ip) if server.ip else x509.DNSName(server.host)
        with _writing(folder):
            folder.chmod(0o700)
            write_atomically(folder / "ca.pem", _certificate(authority, authority, None))
            write_atomically(folder / CERTIFICATE, _certificate(key, authority, host))
            write_atomically(folder / PRIVATE_KEY, _private_pem(key), secret=True)
            write_atomically(folder / _MANIFEST, tomli_w.dumps({"format": KEYS_FORMAT, "server": str(server)}))
        return cls(folder)

    @classmethod
    def exist_in(cls, folder: Path) -> bool:
        return (folder / _MANIFEST).exists()

    def bundle_path(self, client: int) -> Path:
        return self.folder / "bundles" / f"client-{client}.toml"

    def issue(self, clients: int, renew: Sequence[int] = ()) -> list[int]:
        """Give a key to each of the first `clients` that never had one, and a new key to those in `renew`."""
        with _writing(self.folder):
            had = {*self._read("allowed").values(), *self._read("revoked").values()}
            fresh = sorted({*(set(range(clients)) - had), *renew})
            authority = (self.folder / "ca.pem").read_text(encoding="ascii")
            for name in ("allowed", "bundles"):
                (self.folder / name).mkdir(exist_ok=True)
            for client in fresh:
                key = new_key()
                self._retire(client)
                bundle = {"format": KEYS_FORMAT, "server": str(self.server), "client": client}
                bundle |= {"authority": authority, "key": _private_pem(key).decode()}
                text = _BUNDLE_NOTE + tomli_w.dumps(bundle, multiline_strings=True)
                write_atomically(self.bundle_path(client), text, secret=True)
                write_atomically(self.folder / "allowed" / f"{client}.pub", public_pem(key))
        return fresh

    def revoke(self, client: int) -> None:
        with _writing(self.folder):
            if not self._retire(client):
                allowed = ", ".join(map(str, sorted(self._read("allowed").values()))) or "none"
                raise InputError(f"client {client} has no key to revoke in {self.folder}. Those with one: {allowed}.")

    def _retire(self, client: int) -> bool:
        path = self.folder / "allowed" / f"{client}.pub"
        if not path.exists():
            return False
        (self.folder / "revoked").mkdir(exist_ok=True)
        path.replace(self.folder / "revoked" / f"{client}-{fingerprint(path.read_bytes())}.pub")
        self.bundle_path(client).unlink(missing_ok=True)
        return True

    def _read(self, name: str) -> dict[bytes, int]:
        found = {}
        for path in (self.folder / name).glob("*.pub"):
            with suppress(OSError):
                if match := re.fullmatch(r"(\d+)(-\w+)?", path.stem, re.ASCII):
                    found[path.read_bytes().replace(b"\r", b"")] = int(match[1])
        return found

    def client_of(self, public_key: bytes) -> int | None:
        """Whose allowed key this is. A new key works at once, and a revoked one stops within a second."""
        is_new = public_key not in self._allowed and self._changed_ns() != self._scanned_ns
        if is_new or time.monotonic() > self._scanned_s + _RESCAN_S:
            self._scanned_ns = self._changed_ns()
            self._allowed, self._scanned_s = self._read("allowed"), time.monotonic()
        return self._allowed.get(public_key)

    def _changed_ns(self) -> int:
        with suppress(OSError):
            return (self.folder / "allowed").stat().st_mtime_ns
        return 0

    def revoked_client_of(self, public_key: bytes) -> int | None:
        paths = (self.folder / "revoked").glob(f"*-{fingerprint(public_key)}.pub")
        return next((int(number) for path in paths if (number := path.stem.partition("-")[0]).isdecimal()), None)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        with locked(folder):
            yield
    except OSError as error:
        raise InputError(f"cannot use {error.filename or folder}: {error.strerror}.") from error
