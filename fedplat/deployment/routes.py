"""The edges that a client may use, as its own operator lists them. A server can name one only by its number."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from os import fspath
from pathlib import Path

from pydantic import Field, model_validator

from fedplat.core.errors import InputError
from fedplat.core.files import PathLike, user_path
from fedplat.core.settings import InputPath, Settings, bad_key

#: The most edges that a client lists.
MOST_EDGES = 256


class Route(Settings):
    """One edge that a client may use."""

    edge: int = Field(0, ge=0, lt=10**6, description="the edge's number")
    server: str | None = Field(None, description="its address; none: the bundle's")
    bundle: InputPath[str | None] = Field(None, description="this client's bundle from that edge's keys")

    @model_validator(mode="after")
    def _leads_somewhere(self) -> Route:
        if "edge" not in self.model_fields_set:
            raise bad_key("edge", "it is missing. Give the edge's number.")
        if self.server is None and self.bundle is None:
            raise bad_key("server", "it is missing. Give the edge's address, or a bundle from its keys.")
        return self


def routes_of(edges: Mapping[int, PathLike] | Iterable[str]) -> list[Route]:
    """From `--edge` options, or from Python a dict. Each edge has an address, or the path of a bundle."""
    if isinstance(edges, str) or not isinstance(edges, Iterable):
        raise InputError(f"edges: found {edges!r:.60}, but it should be a dict, as in {{0: 'edge.example.org:9460'}}.")
    routes = []
    for entry in edges.items() if isinstance(edges, Mapping) else edges:
        text = f"{entry[0]}={entry[1]}" if isinstance(entry, tuple) else str(entry)
        number, _, place = (part.strip() for part in text.partition("="))
        if not (number.isascii() and number.isdecimal() and len(number) <= 6 and place):
            raise InputError(
                f"--edge: found {text!r}. Write N=HOST:PORT or N=BUNDLE.toml, where N is the edge's number."
            )
        if place.lower().endswith(".toml") or Path(place).name != place:
            routes.append(Route(edge=int(number), bundle=fspath(user_path(place))))
        else:
            routes.append(Route(edge=int(number), server=place))
    return routes
