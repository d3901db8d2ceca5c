"""A hub's jobs as its folder has them, whether or not the hub is running."""

from __future__ import annotations

from contextlib import suppress

from fedplat.core import run_format
from fedplat.core.errors import FedplatError, InputError, printable
from fedplat.core.status import HubStatus, JobStatus
from fedplat.core.status_file import is_alive, read_posted
from fedplat.reports.run import load_run
from fedplat.services.hub.folder import HubFolder


def live_status(hub: HubFolder) -> HubStatus | None:
    found = read_posted(hub.path, HubStatus)
    return found if found and is_alive(found) else None


def check_known(hub: HubFolder, number: int) -> None:
    if number not in (numbers := hub.numbers()):
        known = f"Its last is {max(numbers)}." if numbers else "It has none yet."
        raise InputError(f"{hub.path} has no job {number!r}. {known}")


def job_status(hub: HubFolder, number: int, live: HubStatus | None) -> JobStatus:
    state = hub.state(number)
    try:
        job = hub.job(number)
    except InputError as error:
        return JobStatus(job=number, name="", kind="", state="failed", note=str(error))
    found = JobStatus(
        job=number,
        name=printable(job.offer.name),
        kind=job.offer.kind,
        state=state.state if state.has_ended else "queued",
        note=state.cause if state.has_ended or live else "the hub is not running",
        rounds=job.rounds if job.offer.kind == "training" else None,
        sites={name: str(state.decisions.get(name, "not asked")) for name in job.sites},
    )
    if not state.has_ended:
        found = next((own for own in (live.jobs if live else ()) if own.job == number), found)
        if hub.is_cancelled(number) and found.state == "queued":
            found = found.model_copy(update={"state": "cancelled", "note": ""})
    if found.round is None and (hub.run_folder(number) / run_format.ROUNDS).exists():
        with suppress(FedplatError):
            summary = load_run(hub.run_folder(number)).summary
            found = found.model_copy(
                update={"round": found.rounds and summary["rounds"], "accuracy": summary["accuracy"]}
            )
    return found
