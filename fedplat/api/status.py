"""`fedplat.status`: what a running server, hub or site is doing, read from its folder."""

from __future__ import annotations

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedplat.core import run_format, units
from fedplat.core.errors import InputError, RunError
from fedplat.core.files import PathLike, user_path
from fedplat.core.status import HubJobStatus, HubStatus, ServerStatus, SiteStatus
from fedplat.core.status_file import is_alive, read_posted
from fedplat.reports.run import load_run
from fedplat.services.hub import listing
from fedplat.services.hub.folder import HubFolder

Status = ServerStatus | HubStatus | HubJobStatus | SiteStatus


class NotRunning(RunError):
    """It may be started, or started again."""


def status(folder: PathLike | None = None, *, job: int | None = None) -> dict[str, Any]:
    """The round and the clients of a running server, the sites and the jobs of a hub, or the jobs of a site.

    Args:
        folder: A server's run folder, a hub's folder or a site's file. By default the only server under `runs/`.
        job: For a hub, the number of one job. Its `server` is as a server's status, while it runs.

    Raises:
        InputError: If there is no such folder, or several servers to choose from.
        RunError: If nothing is running there.
    """
    return read_status(folder, job).model_dump()


def read_status(folder: PathLike | None, job: int | None = None) -> Status:
    path = None if folder is None else user_path(folder)
    if job is not None:
        return _of_job(HubFolder(path or Path()), job)
    if path is None:
        return _only_server()
    if HubFolder.is_at(path):
        if (hub := listing.live_status(HubFolder(path))) is None:
            raise NotRunning(
                f"no hub is running in {path}. Start it with `fedplat hub`. `fedplat jobs` lists its jobs."
            )
        return hub
    if path.name.isascii() and path.name.isdecimal() and HubFolder.is_at(above := path.absolute().parent.parent):
        return _of_job(HubFolder(above), int(path.name))
    return _of_site(path) if path.is_file() else _of_server(path)


def _only_server() -> ServerStatus:
    found = {}
    for path in sorted(Path("runs").glob(f"*/{run_format.STATUS}")):
        with suppress(InputError, RunError):
            found[str(path.parent)] = _of_server(path.parent)
    if len(found) > 1:
        raise InputError(f"several servers are running. Name one's folder: {', '.join(found)}.")
    if not found:
        raise NotRunning("no server is writing to a folder under runs/. Name the folder that its --out named.")
    return found.popitem()[1]


def _of_server(folder: Path) -> ServerStatus:
    if (found := read_posted(folder, ServerStatus)) is None:
        if not folder.is_dir():
            raise InputError(f"there is no folder {folder}. Name a server's run folder, a hub's or a site's file.")
        summary = load_run(folder).summary
        raise RunError(
            f"no server is running in {folder}. Its status is {summary['status']}, after round {summary['rounds']}."
        )
    if not is_alive(found):
        raise NotRunning(
            f"the server in {folder} was last heard of {units.duration(time.time() - found.written_at)} ago, after "
            f"round {found.round}. It has died or is frozen. Start it again with --resume."
        )
    return found


def _of_job(hub: HubFolder, number: int) -> HubJobStatus:
    listing.check_known(hub, number)
    job = listing.job_status(hub, number, listing.live_status(hub))
    server = read_posted(hub.run_folder(number), ServerStatus) if job.state == "running" else None
    return HubJobStatus(**job.model_dump(), server=server if server and is_alive(server) else None)


def _of_site(path: Path) -> SiteStatus:
    from fedplat.services.site.settings import SiteFile

    if (found := read_posted(SiteFile.read(path).folder, SiteStatus)) is None or not is_alive(found):
        raise NotRunning(f"the site of {path} is not running. Start it with `fedplat site`.")
    return found
