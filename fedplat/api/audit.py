"""`fedplat.audit`: checks a hub's or a site's audit log, and sums it up."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

from fedplat.core.errors import InputError
from fedplat.core.files import PathLike, user_path
from fedplat.deployment.audit import AUDIT, RECOVERED, Damaged, Entry, read_audit

_MESSAGES = ("sent", "received")


def audit(place: PathLike, *, head: str | None = None, hub: PathLike | None = None) -> dict[str, Any]:
    """Check that an audit log is as it was written. Returns its last hash, and each job's decisions and messages.

    Args:
        place: A hub's folder, a site's file, or the log itself.
        head: A last hash that was noted earlier. The log must still hold it, which shows that it was not cut short.
        hub: For a site's log, the hub's. Every message that the hub has from the site, and every hash, must be in both.

    Raises:
        RunError: If the log has been changed, or lacks what it should hold.
    """
    path, events, jobs = log_of(place), Counter[str](), dict[object, dict[str, Any]]()
    first = last = None
    hashes, sent, names = set[str](), Counter[str](), set[str]()
    try:
        for last in read_audit(path):
            first = first or last
            events[last["event"]] += 1
            _add(jobs, last)
            if head or hub:
                hashes.add(last["hash"])
                sent[last.get("sha256", "")] += last["event"] == "sent"
                names.update([last["site"]] if last["event"] == "started" and "site" in last else [])
        if head is not None and head.strip().lower() not in hashes:
            raise Damaged(f"{path} has no entry with the hash {head.strip()[:70]}. It has been cut short or replaced.")
        shared = None if hub is None else _compare(path, log_of(hub), names, hashes, sent)
    except (KeyError, TypeError) as error:
        raise Damaged(f"{path}: entry {last and last['n']} is not one that fedplat writes.") from error
    return {
        "path": str(path),
        "entries": last["n"] if last else 0,
        "first_at": first and first["time"],
        "last_at": last and last["time"],
        "head": last and last["hash"],
        "starts": events["started"],
        "cut_lines": events[RECOVERED],
        "shared_with_hub": shared,
        "jobs": list(jobs.values()),
    }


def log_of(place: PathLike) -> Path:
    if (path := user_path(place)).suffix.lower() == ".toml" and path.is_file():
        from fedplat.services.site.settings import SiteFile

        path = SiteFile.read(path).folder / AUDIT
    path = path / AUDIT if path.is_dir() else path
    if not path.exists():
        raise InputError(f"there is no audit log {path}. Name a hub's folder or a site's file that has been started.")
    return path


def _add(jobs: dict[object, dict[str, Any]], entry: Entry) -> None:
    if "job" not in entry:
        return
    blank: dict[str, Any] = {"name": "", "decisions": {}, "state": "", "epsilon": None, "sent": {}, "received": {}}
    job, event = jobs.setdefault(entry["job"], {"job": entry["job"], **blank}), entry["event"]
    if event in _MESSAGES:
        own = job[event].setdefault(entry["kind"], {"messages": 0, "bytes": 0})
        own["messages"], own["bytes"] = own["messages"] + 1, own["bytes"] + entry["bytes"]
    elif event in ("submitted", "offered"):
        job["name"] = entry["offer"]["name"]
    elif event == "decided":
        job["decisions"][entry.get("site", "")] = ": ".join(filter(None, (entry[key] for key in ("verdict", "rule"))))
    elif event == "charged":
        job["epsilon"] = entry.get("epsilon")
    elif event == "ended":
        job["state"] = entry.get("state", "ended")


def _compare(path: Path, hub: Path, names: set[str], hashes: set[str], sent: Counter[str]) -> int:
    """Gives the number of messages and hashes that the hub has from the site."""
    if not names:
        raise InputError(f"--hub: {path} is not the log of a site that has been started.")
    shared = 0
    for entry in (entry for entry in read_audit(hub) if entry.get("site") in names):
        if entry["event"] == "received" and entry["kind"] != "error":
            sent[entry["sha256"]] -= 1
            is_there = sent[entry["sha256"]] >= 0
        elif entry["event"] == "anchored":
            is_there = entry["head"] in hashes
        else:
            continue
        if not is_there:
            raise Damaged(f"{path} lacks what entry {entry['n']:,} of {hub} has from this site, of {entry['time']}.")
        shared += 1
    return shared
