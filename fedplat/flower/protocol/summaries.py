"""How the statistics of a site's table travel, and the checks on them."""

from __future__ import annotations

from pydantic import TypeAdapter, ValidationError

from fedplat.core.errors import MessageError, printable
from fedplat.data.tables.summaries import Summary
from fedplat.flower.protocol.content import (
    Body,
    unpack,
)
from fedplat.flower.protocol.messages import Surveyed

SUMMARY = TypeAdapter(Summary)


def read_summary(answer: Body, owner: int | None, clients: int, is_regression: bool) -> tuple[int, Summary]:
    header, payload = unpack(answer, Surveyed)
    if owner not in (None, header.client):
        raise MessageError(f"it has the key of client {owner}, and claims to be client {header.client}")
    if header.client >= clients:
        raise MessageError(f"the experiment's clients run from 0 to {clients - 1}. Raise data.clients on the server")
    try:
        summary = SUMMARY.validate_json(bytes(payload))
    except ValidationError as error:
        raise MessageError(f"its summary is malformed ({printable(error.errors()[0]['msg'], 100)})") from None
    counts = (moments[0] for moments in (*summary.numbers.values(), *filter(None, [summary.label])))
    if max(counts, default=0) > summary.rows or (summary.label is not None) != is_regression:
        raise MessageError("its summary does not add up")
    return header.client, summary
