"""Prints what a server, a hub or a site is doing, and what its jobs have sent or would send."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedplat.cli.results import show_run
from fedplat.cli.terminal import counted, say, show_table
from fedplat.core import run_format, units
from fedplat.core.errors import printable
from fedplat.core.run_format import Mode
from fedplat.core.status import HubJobStatus, HubStatus, JobStatus, ServerStatus, SiteStatus
from fedplat.reports.run import Run, load_run
from fedplat.reports.tables import TextTable, metrics_text, shown

_MOST_ROWS = 40
_WAYS = ("sent", "received")


def _show(rows: Sequence[dict[str, str]], names: int, notes: Sequence[str] = ()) -> None:
    more = [f"... and {len(rows) - _MOST_ROWS:,} more. --json has them all."] * (len(rows) > _MOST_ROWS)
    if rows:
        show_table(TextTable.of(rows[:_MOST_ROWS], "\n".join(printable(note, 2000) for note in [*more, *notes]), names))


def show_status(status: ServerStatus | HubStatus | HubJobStatus | SiteStatus) -> None:
    if isinstance(status, ServerStatus):
        _show_server(status)
    elif isinstance(status, HubJobStatus):
        show_job(status)
        if status.server and status.server.clients:
            _show_clients(status.server)
    else:
        _show_hub(status) if isinstance(status, HubStatus) else _show_site(status)
        show_jobs(status.jobs) if status.jobs else say("It has no job now.")


def _show_server(server: ServerStatus) -> None:
    here = sum(client.state != "gone" for client in server.clients)
    doing = f"Training round {min(server.round + 1, server.rounds):,} of {server.rounds:,}"
    if server.state == "waiting":
        doing = f"Waiting for clients, after {server.round:,} of {server.rounds:,} rounds"
    accuracy = "" if server.accuracy is None else f" Accuracy {units.percent(server.accuracy)}."
    where = f" at {server.address}" if server.address else ""
    say(f"{doing}.{accuracy} {here:,} of {server.expected_clients:,} clients are connected{where}.")
    _show_clients(server)


def _show_clients(server: ServerStatus) -> None:
    rows = [
        {
            "client": str(client.client),
            "device": client.device,
            "state": client.state,
            "samples": f"{client.samples:,}",
            "samples/s": shown(client.samples_per_s, ",.0f" if (client.samples_per_s or 0) >= 100 else ".3g"),
            "transfers": shown(client.transfer_s, units.duration),
            "round": shown(client.round, ","),
            "batch": shown(client.batch_size, ","),
            "steps": shown(client.steps, ","),
            "lr": shown(client.lr, ".3g"),
            "budget": shown(client.budget_s, units.duration),
        }
        for client in server.clients
    ]
    troubles = (f"Client {client.client}'s last task: {client.trouble}." for client in server.clients if client.trouble)
    _show(rows, 1, list(troubles)[:_MOST_ROWS])


def _show_hub(hub: HubStatus) -> None:
    here = sum(site.state in ("idle", "working") for site in hub.sites)
    say(f"The hub is at {hub.address}. {here:,} of {counted(len(hub.sites), 'site')} are connected.")
    _show([{"site": site.site, "state": site.state, "job": shown(site.job, "d")} for site in hub.sites], 2)


def _show_site(site: SiteStatus) -> None:
    say(printable(f"Site {site.site} is {'' if site.is_connected else 'not '}connected to the hub at {site.address}."))
    if site.budget is not None:
        say(f"Its jobs have cost an epsilon of {site.epsilon:.3g}, of a budget of {site.budget:g}.")


def _progress(job: JobStatus) -> str:
    return f"{job.round or 0:,} of {job.rounds:,}" if job.rounds else ""


def job_line(job: JobStatus) -> str:
    done = f", after round {_progress(job)}" if job.round and job.rounds else ""
    accuracy = "" if job.accuracy is None else f", with an accuracy of {units.percent(job.accuracy)}"
    state = "has failed" if job.state == "failed" else f"is {job.state}"
    note = f": {job.note.rstrip('.')}" if job.note else ""
    return printable(f"Job {job.job} ({job.name}) {state}{done}{accuracy}{note}.", 2000)


def show_jobs(jobs: Sequence[JobStatus]) -> None:
    """The latest, if there are many."""
    latest = jobs[-_MOST_ROWS:]
    rows = [
        {"job": str(job.job), "name": job.name, "kind": job.kind, "state": job.state}
        | {"rounds": _progress(job), "accuracy": shown(job.accuracy, units.percent)}
        for job in latest
    ]
    notes = [f"Job {job.job}: {job.note.rstrip('.')}." for job in latest if job.note]
    for job in (job for job in latest if job.state != "failed"):
        if refused := [name for name, decision in job.sites.items() if decision.startswith("refused")]:
            notes.append(f"Job {job.job} was refused by {', '.join(refused[:5])}{' and more' * (len(refused) > 5)}.")
    earlier = [f"--json has the {len(jobs) - len(latest):,} jobs before these."] * (len(jobs) > len(latest))
    _show(rows, 4, [*notes, *earlier]) if rows else say("There are no jobs yet.")


def show_job(job: JobStatus) -> None:
    say(job_line(job))
    rows = [{"client": str(n), "site": name, "decision": own} for n, (name, own) in enumerate(job.sites.items())]
    _show(rows if len(rows) <= _MOST_ROWS else sorted(rows, key=lambda row: row["decision"] == "accepted"), 3)


def show_outcome(folder: Path) -> None:
    """Of a hub's job, if it has one."""
    if not (folder / run_format.SUMMARY).exists():
        return
    if (run := load_run(folder)).summary["mode"] == Mode.DEPLOYMENT:
        show_run(run)
        return
    _show_evaluation(run) if run.summary["mode"] == Mode.EVALUATION else _show_statistics(run)
    say(f"Run folder: {folder}")


def _show_evaluation(run: Run) -> None:
    summary, scores, names = run.summary, run.client_scores(), run.setup["client_names"]
    accuracy = "" if summary["accuracy"] is None else f"accuracy {units.percent(summary['accuracy'])}, "
    samples = f"{sum(score['samples'] for score in scores):,} samples at {counted(len(scores), 'site')}"
    say(f"{samples}: {accuracy}{metrics_text({'loss': summary['loss']} | summary['metrics'])}")
    rows = [
        {"site": names[score["client"]], "samples": f"{score['samples']:,}"}
        | {"accuracy": shown(score["accuracy"], units.percent), "loss": shown(score["loss"], ".4g")}
        for score in scores
    ]
    _show(rows, 1)


def _show_statistics(run: Run) -> None:
    found = json.loads((run.path / run_format.STATISTICS).read_bytes())
    tables = found["sites"] if len(found["sites"]) <= 4 else {}
    tables = ({"all sites": found["all"]} if found["all"] else {}) | tables
    columns = sorted({name for own in tables.values() for kind in ("numbers", "categories") for name in own[kind]})
    rows = [{"column": "(rows)"} | {site: f"{own['rows']:,}" for site, own in tables.items()}]
    rows += [{"column": name} | {site: _statistic(own, name) for site, own in tables.items()} for name in columns]
    rows += [{"column": "(classes)"} | {site: ", ".join(own["classes"][:8]) for site, own in tables.items()}]
    _show(rows, len(tables) + 1, ["A number's cell has its mean and its deviation."])


def _statistic(table: Mapping[str, Any], column: str) -> str:
    if (number := table["numbers"].get(column)) and number["count"]:
        return f"{number['mean']:.4g} +- {number['deviation']:.3g}"
    return ", ".join(table["categories"].get(column, [])[:8])


def show_audit(found: Mapping[str, Any]) -> None:
    span = f", from {found['first_at'][:19]} to {found['last_at'][:19]} UTC" if found["entries"] else ""
    say(printable(f"{found['path']} is intact. It has {found['entries']:,} entries{span}.", 1000))
    say(f"Its last hash is {found['head']}.")
    if found["cut_lines"]:
        say(f"A crash or a full disk cut {counted(found['cut_lines'], 'line')} short, before any message of it left.")
    if found["shared_with_hub"] is not None:
        say(f"It holds all {found['shared_with_hub']:,} messages and hashes that the hub's log has from this site.")
    jobs = [job for job in found["jobs"] if job["job"] is not None]
    earlier = [f"--json has the {len(jobs) - _MOST_ROWS:,} jobs before these."] * (len(jobs) > _MOST_ROWS)
    _show(list(map(_audited, jobs[-_MOST_ROWS:])), 3, earlier)
    kinds = [(way, kind, own) for way in _WAYS for job in found["jobs"] for kind, own in job[way].items()]
    rows = [
        {"in all": way, "kind": kind, "traffic": _traffic([own for *key, own in kinds if key == [way, kind]])}
        for way, kind in dict.fromkeys((way, kind) for way, kind, _ in kinds)
    ]
    _show(rows, 2)


def _audited(job: Mapping[str, Any]) -> dict[str, str]:
    counts = Counter(job["decisions"].values())
    decisions = ", ".join(f"{f'{count:,} ' * (counts.total() > 1)}{text}" for text, count in counts.items())
    row = {"job": str(job["job"]), "name": job["name"], "decision": decisions}
    return row | {way: _traffic(list(job[way].values())) for way in _WAYS} | {"epsilon": shown(job["epsilon"], ".3g")}


def _traffic(kinds: Sequence[Mapping[str, int]]) -> str:
    messages, size = (sum(own[key] for own in kinds) for key in ("messages", "bytes"))
    return f"{counted(messages, 'message')}, {units.size(size)}" if kinds else ""


def show_preview(found: Mapping[str, Any]) -> None:
    say(printable(f"{found['name']}: {found['description']}." if found["description"] else f"{found['name']}.", 1000))
    decision = ": ".join(filter(None, (found[key] for key in ("verdict", "rule", "reason"))))
    say(printable(f"The site's decision is {decision}.", 2000))
    if found["epsilon"] is not None:
        say(f"It would cost an epsilon of {found['epsilon']:.3g}.")
    for message in found["messages"]:
        say(f"\n{message['kind'].capitalize()}, {units.size(message['bytes'])}:")
        fields = {**message.get("header", {}), **message.get("statistics", {})}
        fields |= {key: message[key] for key in ("reason", "tensors", "buffers") if key in message}
        for key, value in fields.items():
            if value not in (None, [], {}):
                say(f"  {key}: {printable(json.dumps(value, ensure_ascii=False), 10**6)}")
        if message.get("payload_bytes") and "statistics" not in message:
            say(f"  payload: {units.size(message['payload_bytes'])}")
    if found["note"]:
        say(f"\n{printable(found['note'], 2000)}")
    say("\nNothing has been sent.")
