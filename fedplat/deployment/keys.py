"""A deployment's folder of keys: making them, revoking them, and reading them back.

keys.toml               the format, and the address that clients dial
ca.pem                  the deployment's own authority; its key signs one certificate and is not kept
server.pem, server.key  the server's certificate, for that address
allowed/N.pub           the public key of client N; the server follows this folder while it runs
allowed/N-next.pub      a key that client N has announced, and has yet to use
revoked/                keys that were allowed once
names.json              the number of each site that was invited by name
invitations/N.json      a hash of the token with which client N may enrol a key of its own
bundles/client-N.toml   all that client N needs: the address, the authority, and its private key
"""

from __future__ import annotations

import re
import tomllib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import tomli_w
from cryptography import x509
from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from fedplat.core.errors import InputError, suggest, unreadable
from fedplat.core.files import is_vacant, locked, write_atomically, write_json
from fedplat.core.run_format import check_format
from fedplat.deployment.address import Address
from fedplat.deployment.certificates import (
    PrivateKey,
    certificate,
    fingerprint,
    new_key,
    new_tls_key,
    private_pem,
    public_pem,
)

#: The version of a keys folder, and of a bundle.
KEYS_FORMAT = 1
CERTIFICATE, PRIVATE_KEY = "server.pem", "server.key"
ALLOWED, REVOKED = "allowed", "revoked"
_MANIFEST, _NAMES = "keys.toml", "names.json"
_BUNDLE_NOTE = "# A fedplat client's bundle. It holds a private key.\n"
_NUMBERS = TypeAdapter(dict[str, NonNegativeInt])
#: What a client that was never invited by name is called.
_UNNAMED = re.compile(r"client-(0|[1-9][0-9]{0,6})")
_LOCK_S = 10.0


@dataclass(frozen=True)
class Credentials:
    """Whom a client dials, and who it is."""

    server: Address
    client: int
    key: PrivateKey
    #: The certificate that the server's must be signed by. None: no TLS, and the node registers its own key.
    authority: str | None = None
    #: The name that it was invited by.
    name: str = ""
    #: Reads them from their file again, where a renewal may have replaced the key.
    reread: Callable[[], Credentials] | None = None

    @property
    def title(self) -> str:
        return f"site {self.name}" if self.name else f"client {self.client}"

    def write_bundle(self, path: Path) -> None:
        bundle = {"format": KEYS_FORMAT, "server": str(self.server), "client": self.client}
        bundle |= {"name": self.name} if self.name else {}
        bundle |= {"authority": self.authority, "key": private_pem(self.key).decode()}
        write_atomically(path, _BUNDLE_NOTE + tomli_w.dumps(bundle, multiline_strings=True), secret=True)


class Keys:
    """A keys folder. A key that is replaced or revoked is moved, and never deleted."""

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
        self._names: tuple[object, dict[int, str]] = (None, {})

    @classmethod
    def create(cls, folder: Path, server: Address, option: str = "--server") -> Keys:
        if not server.port or (server.ip and server.ip.is_unspecified):
            raise InputError(f"{option}: found {server}, but it should be the name and port that clients will dial.")
        if not is_vacant(folder):
            raise InputError(f"{folder} is not empty, and holds no keys of fedplat's. Choose another folder.")
        authority, key = new_tls_key(), new_tls_key()
        host = x509.IPAddress(server.ip) if server.ip else x509.DNSName(server.host)
        with _writing(folder):
            folder.chmod(0o700)
            write_atomically(folder / "ca.pem", certificate(authority, authority, None))
            write_atomically(folder / CERTIFICATE, certificate(key, authority, host))
            write_atomically(folder / PRIVATE_KEY, private_pem(key), secret=True)
            write_atomically(folder / _MANIFEST, tomli_w.dumps({"format": KEYS_FORMAT, "server": str(server)}))
        return cls(folder)

    @classmethod
    def exist_in(cls, folder: Path) -> bool:
        return (folder / _MANIFEST).exists()

    @contextmanager
    def writing(self) -> Iterator[None]:
        with _writing(self.folder):
            for name in (ALLOWED, REVOKED):
                (self.folder / name).mkdir(exist_ok=True)
            yield

    def authority(self) -> str:
        return (self.folder / "ca.pem").read_text(encoding="ascii")

    def bundle_path(self, client: int) -> Path:
        return self.folder / "bundles" / f"client-{client}.toml"

    def key_path(self, client: int, is_next: bool = False) -> Path:
        return self.folder / ALLOWED / f"{client}{'-next' * is_next}.pub"

    def invitation_path(self, client: int) -> Path:
        return self.folder / "invitations" / f"{client}.json"

    def clients(self, *folders: str) -> set[int]:
        """Those that have a file in any of these folders."""
        paths = (path for name in folders for path in (self.folder / name).glob("[0-9]*.*"))
        return {int(number) for path in paths if (number := path.stem.partition("-")[0]).isdecimal()}

    def members(self) -> dict[int, str]:
        """The names of the clients that have a key, or an invitation to bring one."""
        names = self.names()
        return {client: names.get(client, f"client-{client}") for client in self.clients(ALLOWED, "invitations")}

    def names(self) -> dict[int, str]:
        path = self.folder / _NAMES
        try:
            if (version := ((found := path.stat()).st_mtime_ns, found.st_size)) != self._names[0]:
                self._names = version, {n: name for name, n in _NUMBERS.validate_json(path.read_bytes()).items()}
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise unreadable(path, error) from error
        except ValidationError:
            raise InputError(f"{path} is damaged. It should give each site's number. Restore it.") from None
        return self._names[1]

    def name_of(self, client: int) -> str:
        return self.names().get(client, f"client-{client}")

    def title_of(self, client: int) -> str:
        with suppress(InputError, KeyError):
            return f"site {self.names()[client]}"
        return f"client {client}"

    def number_of(self, site: int | str) -> int:
        """Of a client that is given by its number or its name."""
        numbers = {name: number for number, name in self.names().items()}
        if isinstance(site, int) or site in numbers:
            return numbers[site] if isinstance(site, str) else site
        if match := _UNNAMED.fullmatch(f"client-{site}") or _UNNAMED.fullmatch(site):
            return int(match[1])
        raise InputError(f"there is no site {site!r} in {self.folder}. {suggest(site, sorted(numbers)[:30])}")

    def numbered(self, names: Sequence[str]) -> list[int]:
        """The number of each name. A new name gets one that no client has had. Call it while `writing`."""
        numbers = {name: number for number, name in self.names().items()}
        unused = max([*numbers.values(), *self.clients(ALLOWED, REVOKED, "invitations")], default=-1) + 1
        fresh = [name for name in dict.fromkeys(names) if name not in numbers and not _UNNAMED.fullmatch(name)]
        numbers |= {name: unused + place for place, name in enumerate(fresh)}
        write_json(self.folder / _NAMES, numbers)
        return [numbers[name] if name in numbers else int(name.removeprefix("client-")) for name in names]

    def issue(self, clients: int, renew: Sequence[int] = ()) -> list[int]:
        """Give a key to each of the first `clients` that never had one, and a new key to those in `renew`."""
        with self.writing():
            fresh = sorted({*(set(range(clients)) - self.clients(ALLOWED, REVOKED, "invitations")), *renew})
            (self.folder / "bundles").mkdir(exist_ok=True)
            for client in fresh:
                self.retire(client)
                Credentials(self.server, client, key := new_key(), self.authority()).write_bundle(
                    self.bundle_path(client)
                )
                write_atomically(self.key_path(client), public_pem(key))
        return fresh

    def revoke(self, client: int) -> None:
        with self.writing():
            if client not in (members := self.members()):
                names = ", ".join(name.removeprefix("client-") for _, name in sorted(members.items())[:50]) or "none"
                raise InputError(
                    f"{self.title_of(client)} has no key to revoke in {self.folder}. Those with one: {names}."
                )
            self.invitation_path(client).unlink(missing_ok=True)
            self.retire(client)

    def retire(self, client: int, keeps_next: bool = False) -> None:
        """Call it while `writing`."""
        for path in (self.key_path(client), *[self.key_path(client, is_next=True)] * (not keeps_next)):
            with suppress(FileNotFoundError):
                path.replace(self.folder / REVOKED / f"{client}-{fingerprint(path.read_bytes())}.pub")
        self.bundle_path(client).unlink(missing_ok=True)

    def revoked_client_of(self, public_key: bytes) -> int | None:
        paths = (self.folder / REVOKED).glob(f"*-{fingerprint(public_key)}.pub")
        return next((int(number) for path in paths if (number := path.stem.partition("-")[0]).isdecimal()), None)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        with locked(folder, wait_s=_LOCK_S):
            yield
    except OSError as error:
        raise InputError(f"cannot use {error.filename or folder}: {error.strerror}.") from error
