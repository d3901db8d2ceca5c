"""Keeps a hub up: its keys, its ports, its status and its main loop."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from fedplat.core.errors import FedplatError, InputError, describe
from fedplat.core.files import locked
from fedplat.core.status import HubStatus
from fedplat.core.status_file import posted
from fedplat.core.version import __version__
from fedplat.deployment import invitations
from fedplat.deployment.address import DEFAULT_ADDRESS, Address
from fedplat.deployment.invitations import Token
from fedplat.deployment.keys import REVOKED, Keys
from fedplat.deployment.listener import Listening, bind
from fedplat.deployment.settings import Deploy
from fedplat.flower.server.endpoint import endpoint
from fedplat.services import metrics
from fedplat.services.hub.folder import HubFolder
from fedplat.services.hub.scheduler import Scheduler
from fedplat.services.processes import start_forking

events = logging.getLogger("fedplat.events")
_RETRY_S = 2.0
#: How long the hub of this folder that was just stopped may take to let go of it.
_LOCK_S = 2.0


@dataclass(frozen=True)
class Ports:
    """As they were given."""

    address: str | None = None
    listen: str | None = None
    health: str | None = None
    metrics: str | None = None


def run_hub(
    path: Path,
    ports: Ports,
    invited: Sequence[str],
    on_tokens: Callable[[Mapping[str, Token]], object],
    stop: threading.Event,
) -> None:
    invitations.check_names(invited)
    for option, given in vars(ports).items():
        given is None or Address.parse(given, f"--{option}")
    folder = HubFolder.create(path)
    with locked(path, wait_s=_LOCK_S):
        keys = _keys(folder, ports.address)
        listening = Listening.of(ports.listen or _listening_for(keys.server), ports.health, folder.keys, False)
        port = listening.address.port
        metered = Address.parse(ports.metrics or str((port + 2) % 2**16 if port else 0), "--metrics")

        def on_key(event: str, client: int, key: str) -> None:
            folder.audit.note(event, site=keys.name_of(client), key=key)

        def status() -> HubStatus:
            where = {"address": str(keys.server), "health": str(opened.health.address), "metrics": served}
            return HubStatus(pid=os.getpid(), written_at=time.time(), sites=own.sites(), jobs=own.statuses(), **where)

        with (
            bind(listening.address, "--listen") as bound,
            endpoint(listening, bound, Deploy().silence_s, path, on_key) as opened,
            closing(own := Scheduler(folder, keys, opened.link)),
            metrics.serving_metrics(
                metered, "--metrics", lambda: metrics.of_hub(status(), own.post.traffic, own.ended)
            ) as served,
        ):
            start_forking()
            folder.audit.note("started", version=__version__)
            on_tokens(_invite_new(folder, keys, invited))
            places = opened.address, opened.health.address, served
            events.info("Listening on %s, with health checks on %s and metrics on %s.", *places)
            with posted(path, status):
                _loop(own, opened.health.set_training, stop)


def _loop(scheduler: Scheduler, set_training: Callable[[bool], None], stop: threading.Event) -> None:
    said, was_training = "", False
    while not stop.is_set():
        try:
            scheduler.step()
            said = ""
        except (FedplatError, OSError) as error:
            cause = str(error) if isinstance(error, FedplatError) else f"{describe(error)}."
            if cause != said:
                events.error("Error: %s The hub keeps trying.", said := cause)
            # Some message may not have gone on, so each job starts again from its last round.
            scheduler.restart()
            stop.wait(_RETRY_S)
        if scheduler.is_training != was_training:
            set_training(was_training := scheduler.is_training)


def _invite_new(folder: HubFolder, keys: Keys, names: Sequence[str]) -> dict[str, Token]:
    """The same command may start the hub again, which must not let in a site that was shut out."""
    known = {*keys.members().values(), *keys.names().values(), *map(keys.name_of, keys.clients(REVOKED))}
    return folder.invite(fresh) if (fresh := [name for name in names if name not in known]) else {}


def _keys(folder: HubFolder, given: str | None) -> Keys:
    address = None if given is None else Address.parse(given, "--address")
    if not Keys.exist_in(folder.keys):
        return Keys.create(folder.keys, address or Address.parse(DEFAULT_ADDRESS, ""), "--address")
    keys = Keys(folder.keys)
    if address not in (None, keys.server):
        raise InputError(
            f"--address: the hub in {folder.path} is at {keys.server}. Another address needs a new folder."
        )
    return keys


def _listening_for(address: Address) -> str:
    return str(address) if address.is_loopback else f"{'[::]' if ':' in address.host else '0.0.0.0'}:{address.port}"
