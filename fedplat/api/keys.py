"""`fedplat.make_keys`, `make_identity` and `revoke`, and how a client learns whom to dial and with what key."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from fedplat.config.bundles import MOST_CLIENTS, read_bundle
from fedplat.core.errors import InputError
from fedplat.core.files import PathLike, user_path
from fedplat.deployment.address import DEFAULT_ADDRESS, Address
from fedplat.deployment.certificates import new_key
from fedplat.deployment.keys import Credentials, Keys
from fedplat.deployment.routes import MOST_EDGES, Route
from fedplat.services.hub.folder import HubFolder


def make_identity(file: PathLike) -> str:
    """Make a site's key for secure aggregation in `file`, unless it is there. Returns its line for the roster."""
    from fedplat.secure.identities import roster_line

    return roster_line(user_path(file))


def _check_number(key: str, number: object) -> int:
    if not isinstance(number, int) or not 0 <= number < MOST_CLIENTS:
        raise InputError(f"{key}: found {number!r}, but it should be a whole number from 0 to {MOST_CLIENTS - 1:,}.")
    return number


def make_keys(
    folder: PathLike, *, server: str | None = None, clients: int = 0, renew: Sequence[int] = ()
) -> list[Path]:
    """Make a server's certificate and a bundle for each client, or add to those in `folder`. Returns the new bundles.

    Args:
        folder: Where the keys are kept.
        server: The address that clients will dial. It is needed the first time.
        clients: Give a bundle to each client below this number that has never had one.
        renew: Give these clients new bundles, and revoke any that they have.
    """
    path = user_path(folder)
    address = None if server is None else Address.parse(server, "--server")
    _check_number("--clients", clients)
    for client in renew:
        _check_number("--renew", client)
    if not (clients or renew):
        raise InputError("--clients: say how many clients need a bundle.")
    if Keys.exist_in(path):
        keys = Keys(path)
        if address not in (None, keys.server):
            raise InputError(f"--server: the keys in {path} are for {keys.server}. Another address needs a new folder.")
    elif address is None:
        raise InputError("--server: give the address that clients will dial, as in --server fl.example.org:9460.")
    else:
        keys = Keys.create(path, address)
    return [keys.bundle_path(client) for client in keys.issue(clients, renew)]


def revoke(folder: PathLike, client: int | str) -> str:
    """Shut a client out, by its number or its site's name. A server or a hub that is running drops it within seconds.

    Args:
        folder: The folder of the keys, or a hub's folder.

    Returns:
        Its name, by which `invite` lets it back in.
    """
    hub = HubFolder(path) if HubFolder.is_at(path := user_path(folder)) else None
    keys = Keys(hub.keys if hub else path)
    keys.revoke(number := _check_number("client", keys.number_of(client) if isinstance(client, str) else client))
    if hub:
        hub.audit.note("revoked", site=keys.name_of(number))
    return keys.name_of(number)


def credentials_for(server: str | None, bundle: Path | None, insecure: bool, number: int | None) -> Credentials:
    address = None if server is None else Address.parse(server, "--server")
    if bundle is not None:
        if insecure:
            raise InputError("--insecure and --bundle contradict each other. Give one of them.")
        return read_bundle(bundle, address, number)
    address = address or Address.parse(DEFAULT_ADDRESS, "--server")
    if not (address.is_loopback or insecure):
        raise InputError(
            f"--server: {address} is another machine, so this client needs its --bundle from `fedplat keys`. "
            "On a network that you trust, add --insecure to both sides instead."
        )
    if number is None:
        raise InputError("--number: say which client this is, from 0; or give its --bundle.")
    return Credentials(address, _check_number("--number", number), new_key())


def credentials_by_edge(routes: Sequence[Route], insecure: bool, number: int | None) -> dict[int, Credentials]:
    """For each edge that a client lists, in their order. `insecure` holds for those that have no bundle."""
    if len(routes) > MOST_EDGES:
        raise InputError(f"--edge: found {len(routes):,} edges, and a client lists at most {MOST_EDGES}.")
    found: dict[int, Credentials] = {}
    has_plain = any(route.bundle is None for route in routes)
    # Bundles come first, since they state the client's number.
    for route in sorted(routes, key=lambda route: route.bundle is None):
        if route.edge in found:
            raise InputError(f"edge {route.edge} is listed twice. Give each edge one address or bundle.")
        bundle = None if route.bundle is None else Path(route.bundle)
        try:
            own = credentials_for(
                route.server, bundle, insecure and not (bundle and has_plain), None if bundle else number
            )
        except InputError as error:
            raise InputError(f"edge {route.edge}: {str(error).removeprefix('--server: ')}") from None
        if number not in (None, own.client):
            raise InputError(
                f"edge {route.edge}: {bundle} is the bundle of client {own.client}, and this is client {number}."
            )
        for edge in (edge for edge, other in found.items() if other.server == own.server):
            raise InputError(f"edges {edge} and {route.edge} both have the address {own.server}. Give each its own.")
        found[route.edge], number = own, own.client
    return {route.edge: found[route.edge] for route in routes}
