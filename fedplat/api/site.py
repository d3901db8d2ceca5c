"""The functions that work on a site's file: `enrol`, `site`, `approve`, `decline`, `allow`, `preview` and `renew`."""

from __future__ import annotations

import getpass
import os
import threading
import tomllib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w

from fedplat.api.overrides import as_layer
from fedplat.config.load import Layer, Source, resolve
from fedplat.config.toml_files import Document
from fedplat.core import hub_names
from fedplat.core.errors import InputError
from fedplat.core.files import PathLike, user_path
from fedplat.core.status import JobStatus, SiteStatus
from fedplat.core.status_file import is_alive, read_posted
from fedplat.deployment.audit import AuditLog
from fedplat.deployment.invitations import Token
from fedplat.deployment.offers import JobKind
from fedplat.services.installed import hash_of
from fedplat.services.site.jobs import Answer, SiteJob, SiteJobs
from fedplat.services.site.settings import SiteFile, relocated

SITE_FILE = "site.toml"


def enrol(
    token: str,
    file: PathLike = SITE_FILE,
    *,
    data: Mapping[str, PathLike | None] | None = None,
    columns: Sequence[str] | str | None = None,
    auto_approve: bool = False,
) -> str:
    """Make a key, have a hub allow its public half, and write a site's file. Returns the site's name.

    Args:
        token: The one-time token from the hub's `invite`.
        file: The site's file. If it exists, it stays as it is, and only its key is replaced.
        data: The data sets, by name: each one's path, or None if the name is a public data set's, such as "digits".
        columns: For tables, the columns that jobs may use, or "all".
        auto_approve: Take any job that the policy allows, without a person's approval.
    """
    from fedplat.services.site.enrolling import enrol_site, first_file

    parsed, path = Token.parse(token), user_path(file)
    if path.exists() and (data or columns or auto_approve):
        raise InputError(f"{path} exists, and is never replaced. Edit its data and policy there, or name another file.")
    places = {name: None if place is None else user_path(place) for name, place in (data or {}).items()}
    credentials = enrol_site(
        parsed, path, None if path.exists() else first_file(path, places, columns, not auto_approve)
    )
    return credentials.name


def site(
    file: PathLike = SITE_FILE,
    *,
    on_waiting: Callable[[dict[str, Any]], object] = lambda job: None,
    stop: threading.Event | None = None,
) -> None:
    """Be a site: a client that stays up, and runs those of its hub's jobs that its file allows.

    Each job runs in a process of its own, so a script must call this under `if __name__ == "__main__":`.

    Args:
        file: The site's file.
        on_waiting: It is given a job that waits for approval, as `jobs` gives one, and may be given it again.
        stop: The site stops once this is set.
    """
    from fedplat.services.site.run import run_site

    run_site(user_path(file), stop or threading.Event(), lambda job: on_waiting(job.model_dump()))


def approve(file: PathLike, job: int) -> None:
    """Let a site take a job that waits for a person's approval. The rest of its policy still holds."""
    _answer(user_path(file), job, "approved")


def decline(file: PathLike, job: int) -> None:
    """Have a site refuse a job, or leave one that it is at work on."""
    _answer(user_path(file), job, "declined")


def _answer(path: Path, number: int, answer: Answer) -> None:
    own = SiteFile.read(path)
    job, user = _job(path, own, number), None
    if job.has_ended:
        raise InputError(f"job {number} has ended.")
    with suppress(OSError, KeyError):
        user = getpass.getuser()
    AuditLog(own.folder).note(answer, job=number, id=job.offer.id, by=user)
    try:
        SiteJobs(own.folder).answer(job.offer.id, answer)
    except OSError as error:
        raise InputError(f"cannot write to {own.folder}: {error.strerror}.") from error


def _job(path: Path, own: SiteFile, number: int) -> SiteJob:
    jobs = SiteJobs(own.folder).all()
    for job in (job for job in reversed(jobs) if job.offer.number == number):
        return job
    known = ", ".join(str(job.offer.number) for job in jobs if not job.has_ended) or "none"
    raise InputError(f"the site of {path} has not been offered a job {number!r}. Those that have yet to end: {known}.")


def site_jobs(path: Path) -> list[JobStatus]:
    folder = SiteFile.read(path).folder
    status = read_posted(folder, SiteStatus)
    running = {job.job for job in status.jobs if job.state == "running"} if status and is_alive(status) else set()
    jobs = SiteJobs(folder).all()
    return [job.status("running" if job.offer.number in running and not job.has_ended else None) for job in jobs]


def allow(file: PathLike, name: str) -> str:
    """List code or a pretrained model in a site's file, so that jobs may name it. Returns its hash.

    Args:
        file: The site's file.
        name: `file.py:name`, `module:name`, `hf:` and a model's folder or its name on the Hugging Face Hub, or a file
            of weights. A model from the Hub is fetched now, since a job never fetches anything.
    """
    document = Document.read(path := user_path(file))
    listed, name, folder = SiteFile.of(document).installed, relocated(name, Path()), path.resolve().parent
    if hub_names.is_pretrained(name) and not hub_names.folder_of(name):
        from fedplat.data.hub import ModelFiles

        name = ModelFiles.at(ModelFiles(name).folder()).kind
    digest = hash_of(name)
    if any((entry.name, entry.sha256) == (name, digest) for entry in listed):
        return digest
    relative = name.replace(f"{folder}{os.sep}", "./" if hub_names.is_pretrained(name) else "", 1)
    block = "\n[[installed]]\n" + tomli_w.dumps({"name": relative, "sha256": digest})
    try:
        tomllib.loads(document.text + block)
        with path.open("a", encoding="utf-8") as text:
            text.write(block)
    except (ValueError, OSError):
        raise InputError(f"cannot add to {path}. Add this entry to its `installed` yourself:{block}") from None
    return digest


def preview(
    file: PathLike,
    job: int | Source,
    *,
    data: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    statistics: bool = False,
) -> dict[str, Any]:
    """A site's decision on a job, and each message that it would send in a round. Nothing leaves, and nothing is spent.

    Args:
        file: The site's file.
        job: The number of a job that the site has been offered, or an experiment that may yet be submitted.
        data: For an experiment, as for `submit`. So are `overrides` and `statistics`.
    """
    from fedplat.services.hub.submission import for_sites, offer_of
    from fedplat.services.site.preview import preview_of

    own = SiteFile.read(path := user_path(file))
    if isinstance(job, int):
        if data or overrides or statistics:
            raise InputError("a job that has been offered cannot be changed. Those options are for an experiment file.")
        found = _job(path, own, job)
        return preview_of(found.offer, found.client, own)
    experiment = resolve(
        [Layer.of(job), as_layer(overrides), Layer.of({"deploy.data": data} if data else {}, "--data")]
    )
    name = Path(job).stem if isinstance(job, str | os.PathLike) else "experiment"
    kind: JobKind = "statistics" if statistics else "training"
    served = for_sites(experiment, len(experiment.deploy.sites or ()) or experiment.data.clients, kind, None)
    return preview_of(offer_of(served, name, kind), 0, own)


def renew(file: PathLike = SITE_FILE) -> None:
    """Replace a site's key with a new one of its own making. A running site goes on with its job."""
    from fedplat.services.site.enrolling import renew_key

    renew_key(SiteFile.read(user_path(file)))
