"""The settings that only real processes have."""

from __future__ import annotations

from pydantic import Field

from fedplat.core.settings import InputPath, Settings
from fedplat.deployment.routes import MOST_EDGES, Route


class Deploy(Settings):
    """How a real server and its clients wait for each other. None of it changes a simulation."""

    min_clients: int | None = Field(
        None, ge=1, description="clients that every round waits for; none: all at the start, then any one"
    )
    edges: bool = Field(False, description="clients connect to `fedplat edge` processes, and those to the server")
    routes: list[Route] = Field([], max_length=MOST_EDGES, description="on a client: the edges that it may use")
    move_s: float = Field(
        5.0, ge=0.1, le=1e6, description="longest try of a client at one edge, and wait for a client that moves"
    )
    wait_s: float = Field(600.0, gt=0, le=1e9, description="longest wait of a server for clients, or a client for it")
    silence_s: float = Field(15.0, ge=1, le=1e6, description="a client that is silent this long counts as gone")
    task_s: float = Field(3600.0, gt=0, le=1e9, description="a task that is unanswered this long counts as dropped")
    score_s: float = Field(120.0, gt=0, le=1e9, description="longest wait for a client to score its held-out samples")
    max_samples: int | None = Field(None, ge=1, description="most samples that a client's own data counts for")
    min_rows: int = Field(10, ge=1, description="on a site: the rows that must stand behind anything that it sends")
    identity: InputPath[str | None] = Field(
        None, description="on a site, for secure aggregation: its key from `fedplat identity`"
    )
    roster: InputPath[str | None] = Field(None, description="the same: the file that lists all the sites' keys")
    data: str | None = Field(
        None, max_length=100, description="on a hub: the sites' name for the data; none: data.path's name, or the kind"
    )
    sites: list[str] | None = Field(
        None, min_length=1, description="on a hub: the sites, in the order of their numbers; none: all, by name"
    )
