"""Keeps a site up: connected to its hub, with its status and its metrics, whatever goes wrong."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from fedplat.config.bundles import read_bundle
from fedplat.core.errors import FedplatError, InputError, describe
from fedplat.core.files import locked
from fedplat.core.status import JobStatus
from fedplat.core.status_file import posted
from fedplat.core.version import __version__
from fedplat.deployment.address import Address
from fedplat.deployment.keys import Credentials
from fedplat.flower.node.loop import run_node
from fedplat.services import metrics
from fedplat.services.processes import start_forking
from fedplat.services.site.settings import SiteFile
from fedplat.services.site.supervisor import Supervisor
from fedplat.services.site.watched_file import WatchedFile

events = logging.getLogger("fedplat.events")
_RETRY_S = 5.0


def credentials_of(site: SiteFile) -> Credentials:
    if not Path(str(site.key)).exists():
        raise InputError(f"key: there is no file {site.key}. Make it with `fedplat enrol` and a token from the hub.")
    return read_bundle(Path(str(site.key)), None if site.hub is None else Address.parse(site.hub, "hub"))


def make_folder(site: SiteFile) -> Path:
    try:
        site.folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"state: cannot make the folder {site.folder}: {error.strerror}.") from error
    return site.folder


def run_site(path: Path, stop: threading.Event, on_waiting: Callable[[JobStatus], object]) -> None:
    file = WatchedFile(path)
    site, credentials = file.site, credentials_of(file.site)
    address = None if site.metrics is None else Address.parse(str(site.metrics), "metrics")
    with (
        locked(make_folder(site)),
        closing(own := Supervisor(file, credentials, on_waiting, stop)),
        metrics.serving_metrics(address, "metrics", lambda: metrics.of_site(own.status(None), own.traffic)) as served,
        posted(site.folder, lambda: own.status(served)),
    ):
        start_forking()
        own.audit.note("started", version=__version__, site=own.status(None).site)
        names = ", ".join(site.data) or f"none yet. Add one to {path}"
        events.info("This is %s of the hub at %s. Its data sets: %s.", credentials.title, credentials.server, names)
        said = ""
        while not stop.is_set():
            try:
                run_node(own, credentials_of(site), math.inf)
            except Exception as error:
                cause = str(error) if isinstance(error, FedplatError) else f"the site raised {describe(error)}."
                if cause != said:
                    events.error("Error: %s It keeps trying.", said := cause)
                own.close()
                stop.wait(_RETRY_S)
