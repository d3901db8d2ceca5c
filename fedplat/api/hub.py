"""The functions that work on a hub's folder: `hub`, `invite`, `submit`, `jobs` and `cancel`."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedplat.api.overrides import as_layer
from fedplat.config.load import Layer, Source, resolve
from fedplat.core.errors import InputError, RunError
from fedplat.core.files import PathLike, user_path
from fedplat.core.status import JobStatus
from fedplat.deployment import invitations
from fedplat.deployment.keys import Keys
from fedplat.deployment.offers import JobKind
from fedplat.services.hub import listing
from fedplat.services.hub.folder import HubFolder

_POLL_S, _POLL_SHARE = 0.1, 0.02


def hub(
    folder: PathLike,
    *,
    address: str | None = None,
    listen: str | None = None,
    health: str | None = None,
    metrics: str | None = None,
    invite: Sequence[str] = (),
    on_tokens: Callable[[dict[str, str]], object] = print,
    stop: threading.Event | None = None,
) -> None:
    """Be a hub: a server that stays up, and runs the jobs in its folder's queue on its sites.

    Each job runs in a process of its own, so a script must call this under `if __name__ == "__main__":`.

    Args:
        folder: Where the hub keeps its keys, queue, runs and audit log. The first call makes it.
        address: The address that sites dial, which the certificate is made for. By default it is on loopback.
        listen: The address to listen on. By default that port, on every interface unless `address` is loopback.
        health: The address for gRPC health checks. By default the next port, on loopback.
        metrics: The address for Prometheus. By default the port after that, on loopback.
        invite: Sites to invite, of which it passes over any that it has invited before.
        on_tokens: It is given the token of each site that was invited now, if there is any.
        stop: The hub stops once this is set. Its jobs go on when it is started again.
    """
    from fedplat.services.hub.run import Ports, run_hub

    def tell(tokens: Mapping[str, invitations.Token]) -> None:
        if tokens:
            on_tokens({name: str(token) for name, token in tokens.items()})

    run_hub(user_path(folder), Ports(address, listen, health, metrics), _names(invite), tell, stop or threading.Event())


def invite(folder: PathLike, sites: Sequence[str] | str, *, days: float = invitations.DAYS) -> dict[str, str]:
    """Make a one-time token for each of these sites, with which it enrols a key of its own.

    Args:
        folder: A hub's folder, or a server's folder of keys.
        sites: Their names. A site that has a key already keeps it until it uses the token.
        days: How long the tokens last.
    """
    path, names = user_path(folder), _names(sites)
    tokens = invitations.invite(Keys(path), names, days) if Keys.exist_in(path) else HubFolder(path).invite(names, days)
    return {name: str(token) for name, token in tokens.items()}


def _names(given: Sequence[str] | str) -> list[str]:
    """Each entry may be several names, with commas between."""
    entries = [given] if isinstance(given, str) else given
    return [name.strip() for entry in entries for name in str(entry).split(",") if name.strip()]


def submit(
    experiment: Source | None = None,
    *,
    hub: PathLike,
    sites: Sequence[str] | str | None = None,
    data: str | None = None,
    test_data: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    evaluate: PathLike | None = None,
    statistics: bool = False,
    wait: bool = False,
) -> int:
    """Add a job to a hub's queue. Returns its number. It writes its run folder to `runs/NUMBER` in the hub's.

    Args:
        experiment: As for `simulate`. The files and code that it names are copied, and its `data.path` is not read.
        hub: The hub's folder. The hub need not be running.
        sites: The sites to run on. By default the experiment's `deploy.sites`, or else all.
        data: The sites' name for the data set. By default the experiment's `deploy.data`.
        test_data: The path of a test set for the hub, as for `serve`.
        overrides: Settings to lay over the experiment.
        evaluate: In place of an experiment, a finished run's folder. The sites score its model, and train nothing.
        statistics: Gather the statistics of the sites' tables, and train nothing.
        wait: Return only once the job has ended.

    Raises:
        InputError: If the input cannot be used. Nothing is then submitted.
        RunError: With `wait`, if the job fails or is cancelled.
    """
    from fedplat.services.hub.evaluation import evaluation_of
    from fedplat.services.hub.submission import submit_job

    folder, test = HubFolder(user_path(hub)), None if test_data is None else user_path(test_data).absolute()
    layers = [as_layer(overrides), Layer.of({} if data is None else {"deploy.data": data}, "--data")]
    layers += [] if sites is None else [Layer.of({"deploy.sites": _names(sites)}, "--sites")]
    kind: JobKind = "evaluation" if evaluate is not None else "statistics" if statistics else "training"
    if kind != "training" and test is not None:
        raise InputError("--test-data: a job that trains nothing has no use for a test set.")
    if evaluate is None:
        name = Path(experiment).stem if isinstance(experiment, str | os.PathLike) else "experiment"
        layers = [*([] if experiment is None else [Layer.of(experiment)]), *layers]
        resolved = resolve(layers)
        if test is not None and "test_path" in type(resolved.data).model_fields:
            resolved = resolve([*layers, Layer.of({"data.test_path": test})])
    elif experiment is not None or statistics:
        raise InputError("--evaluate takes the place of an experiment file and of --statistics. Give one of them.")
    else:
        name, resolved = f"run {user_path(evaluate).resolve().name}", evaluation_of(user_path(evaluate), layers)
    number = submit_job(folder, resolved, name, kind, test)
    if wait:
        wait_for(folder, number)
    return number


def wait_for(folder: HubFolder, number: int, on_change: Callable[[JobStatus], object] = lambda job: None) -> None:
    last, began_s = None, time.thread_time()
    while (job := listing.job_status(folder, number, listing.live_status(folder))).state in ("queued", "running"):
        if (now := (job.state, job.note, job.round or 0)) != last:
            on_change(job)
            last = now
        # A look at a job with a thousand sites is dear, and takes its time from the hub on the same machine.
        time.sleep(max(_POLL_S, (time.thread_time() - began_s) / _POLL_SHARE))
        began_s = time.thread_time()
    if job.state != "finished":
        raise RunError(
            f"job {number} was cancelled." if job.state == "cancelled" else f"job {number} failed: {job.note}"
        )


def jobs(place: PathLike) -> list[dict[str, Any]]:
    """Every job of a hub's folder or of a site's file, with its state. A hub's have each site's decision."""
    return [job.model_dump() for job in job_statuses(place)]


def job_statuses(place: PathLike, number: int | None = None) -> list[JobStatus]:
    if not (path := user_path(place)).is_file():
        live = listing.live_status(folder := HubFolder(path))
        if number is not None:
            listing.check_known(folder, number)
        return [
            listing.job_status(folder, own, live) for own in (sorted(folder.numbers()) if number is None else [number])
        ]
    from fedplat.api.site import site_jobs

    found = [job for job in site_jobs(path) if number in (None, job.job)]
    if number is not None and not found:
        raise InputError(f"the site of {path} has not been offered a job {number}.")
    return found


def cancel(folder: PathLike, job: int) -> None:
    """Take a job out of a hub's queue, or stop it. One that is running keeps the model of its last round."""
    listing.check_known(own := HubFolder(user_path(folder)), job)
    if (state := own.state(job)).has_ended:
        raise InputError(f"job {job} has already ended, as {state.state}.")
    try:
        own.audit.note("cancelled", job=job)
        own.cancel(job)
    except OSError as error:
        raise InputError(f"cannot write to {own.job_folder(job)}: {error.strerror}.") from error


def load_test(tokens: Sequence[str] | Mapping[str, str], *, stop: threading.Event | None = None) -> int:
    """Play one site for each token, in this process, until `stop` is set. Returns the tasks that they finished.

    Each makes a key of its own, and takes any job that trains a built-in model on `synthetic` or `digits`.
    """
    parsed = [invitations.Token.parse(token) for token in (tokens.values() if isinstance(tokens, Mapping) else tokens)]
    if not parsed:
        raise InputError("there are no tokens. Make some with `fedplat invite`.")
    from fedplat.services.load import play_sites

    return play_sites(parsed, stop or threading.Event())
