"""Asks real clients about their tables, before there is a model: its input depends on their categories."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from functools import partial

from flwr.app import Error

from fedplat.core import units
from fedplat.core.errors import MessageError, RunError
from fedplat.data.tables.summaries import CombinedSummary, Summary
from fedplat.deployment.job import JobSpec
from fedplat.flower.internals import ErrorCode
from fedplat.flower.protocol import messages
from fedplat.flower.protocol.content import (
    Body,
    pack,
)
from fedplat.flower.protocol.messages import Farewell
from fedplat.flower.protocol.summaries import read_summary
from fedplat.flower.server.link import Link
from fedplat.flower.server.messenger import Envelope, Messenger
from fedplat.flower.server.side_sums import SideSums
from fedplat.flower.server.status import StatusFile
from fedplat.flower.server.watch import listed
from fedplat.secure.code import VoidSum
from fedplat.secure.side_sums import Rules

events = logging.getLogger("fedplat.events")
_MOST_BYTES = 2**24


def survey(
    link: Link,
    job: JobSpec,
    clients: int,
    wanted: int,
    wait_s: float,
    status_file: StatusFile,
    rules: Rules | None = None,
) -> dict[int, Summary]:
    """Wait until `wanted` of the clients have answered. One that comes later takes the others' statistics.

    With `rules`, there is one summary, of all their rows, which a secure sum gives.
    """
    messenger, summaries = Messenger(link, _MOST_BYTES), dict[int, Summary]()
    holders: dict[int, int] = {}
    asked, refusals, until_s = set[int](), list[str](), time.monotonic() + wait_s

    def hear(node: int, answer: Body) -> None:
        if isinstance(answer, Error) and answer.code == ErrorCode.NODE_UNAVAILABLE:
            asked.discard(node)
            return
        owner = messenger.owner_of(node)
        name = "a node" if owner is None else f"client {owner}"
        try:
            client, summary = read_summary(answer, owner, clients, job.settings.get("task.kind") == "regression")
            if holders.get(client, node) != node and holders[client] in messenger.link.nodes():
                raise MessageError(f"another node is connected as client {client}")
        except MessageError as error:
            if node in messenger.link.nodes():
                refusals.append(f"Refused {name}: {str(error).rstrip('.')}.")
                events.warning("%s", refusals[-1])
                farewell = pack(Farewell(refusal=str(error).rstrip(".")))
                messenger.send([Envelope(node, messages.FAREWELL, farewell)])
            return
        summaries[client], holders[client] = summary, node
        status_file.summed_up[client] = summary.rows
        events.info("Client %d summed up its %straining rows.", client, "" if rules else f"{summary.rows:,} ")

    status_file.clients = clients
    events.info(
        "Waiting up to %s for %d client%s to sum up their tables.", units.duration(wait_s), wanted, "s" * (wanted > 1)
    )
    while len(summaries) < link.awaited(wanted):
        if time.monotonic() > until_s:
            missing = listed(sorted(set(range(clients)) - summaries.keys()))
            problem = f"after {units.duration(wait_s)}, only {len(summaries)} of {wanted} clients are here."
            advice = "Start them, set data.clients, or raise --wait."
            raise RunError(" ".join([problem, f"Missing: {missing}.", *refusals[-3:], advice]))
        newcomers, asked = (online := set(link.nodes())) - asked, online
        messenger.send([Envelope(node, messages.SURVEY, pack(job), partial(hear, node)) for node in newcomers])
        messenger.link.wait(min(until_s - time.monotonic(), 0.2))
        messenger.deliver()
    summaries = dict(sorted(summaries.items()))
    return {min(summaries): _pooled(SideSums(messenger, rules, wait_s), holders, summaries)} if rules else summaries


def _pooled(sums: SideSums, nodes: Mapping[int, int], outlines: Mapping[int, Summary]) -> Summary:
    # This names a site whose columns do not go with the others'.
    combined(outlines)
    try:
        return sums.summary(nodes, outlines)
    except VoidSum as cause:
        raise RunError(f"the tables' statistics have no secure sum, since {cause}.") from None


def combined(summaries: Mapping[int, Summary]) -> CombinedSummary:
    tally = CombinedSummary()
    for client, summary in summaries.items():
        tally.add(f"client {client}", summary)
    return tally
