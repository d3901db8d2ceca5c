"""The noisy steps that clients have taken. Unlike the rest of their state, a charge is never pending or undone."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Protocol

from pydantic import ConfigDict, Field

from fedplat.core.files import LEDGER, StoredLedger, read_ledger, write_atomically, writing

LEDGER_FORMAT = 1


class NoisySteps(NamedTuple):
    #: Of each record, of being in a step's batch.
    chance: Annotated[float, Field(gt=0, le=1)]
    #: The deviation over the clipping norm.
    noise: Annotated[float, Field(gt=0)]
    steps: Annotated[int, Field(ge=0)]


def joined(spent: Sequence[NoisySteps], more: NoisySteps) -> list[NoisySteps]:
    before = sum(own.steps for own in spent if own[:2] == more[:2])
    return [*(own for own in spent if own[:2] != more[:2]), more._replace(steps=before + more.steps)]


class Ledger(Protocol):
    def spent(self, client: int) -> Sequence[NoisySteps]: ...

    def charge(self, client: int, steps: NoisySteps) -> None: ...

    def secret(self, client: int, steps: NoisySteps) -> bytes:
        """The 32 bytes that the client's next steps draw from."""


class _Stored(StoredLedger):
    model_config = ConfigDict(allow_inf_nan=False)
    format: int = LEDGER_FORMAT
    spent: list[NoisySteps]


class SiteLedger:
    """A file of its own, which holds whatever run, model or number a server gives the site."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / LEDGER

    def spent(self, client: int) -> Sequence[NoisySteps]:
        stored = read_ledger(self._path, _Stored, LEDGER_FORMAT, "the privacy that is spent is unknown")
        return stored.spent if stored else []

    def charge(self, client: int, steps: NoisySteps) -> None:
        text = _Stored(spent=joined(self.spent(client), steps)).model_dump_json() + "\n"
        with writing(self._path):
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            write_atomically(self._path, text, secret=True)

    def secret(self, client: int, steps: NoisySteps) -> bytes:
        """Never the same twice, since a server may send a round again with another model."""
        return secrets.token_bytes(32)


class SimulatedLedger:
    """It goes back with the checkpoint. A round that is run again draws the same noise, and so shows nothing new."""

    #: Its entries in a checkpoint.
    SPENT, KEY = "noisy_steps", "noise_key"

    def __init__(self, saved: Mapping[str, Any]) -> None:
        self._key: bytes = saved.get(self.KEY) or secrets.token_bytes(32)
        self._spent = {client: [NoisySteps(*own) for own in spent] for client, spent in saved.get(self.SPENT, [])}

    def spent(self, client: int) -> Sequence[NoisySteps]:
        return self._spent.get(client, [])

    def charge(self, client: int, steps: NoisySteps) -> None:
        self._spent[client] = joined(self.spent(client), steps)

    def secret(self, client: int, steps: NoisySteps) -> bytes:
        place = repr((client, sum(own.steps for own in self.spent(client)), tuple(steps)))
        return hashlib.blake2b(place.encode(), key=self._key, digest_size=32).digest()

    def saved(self) -> dict[str, Any]:
        spent = [[client, list(map(list, own))] for client, own in self._spent.items()]
        return {self.SPENT: spent, self.KEY: self._key} if spent else {}
