"""The settings of a fleet: which classes of device it has, in what shares, and how they change."""

from __future__ import annotations

import math

from pydantic import Field, model_validator

from fedplat.clients.devices import Device
from fedplat.core.errors import suggest
from fedplat.core.settings import FILE_FORMAT, Format, InputPath, NoEffect, Settings, bad_key
from fedplat.simulation.edge_settings import Edge, EdgeLinks
from fedplat.simulation.tie import Tie

#: Keys of a device that, set directly in [fleet], apply to every class of device in it.
FLEET_WIDE = tuple(key for key in Device.model_fields if key not in ("format", "description", "source"))


class DeviceClass(Device):
    """A device profile, and its place in a fleet."""

    name: str = Field("device", min_length=1, description="its name in records and reports; by default the profile's")
    share: float = Field(1.0, gt=0, le=1e12, description="its weight among the fleet's clients")
    clients: list[int] | None = Field(None, description="clients that have this device, whatever the shares")


class Change(Settings):
    """Something that befalls some clients in a round."""

    round: int = Field(1, ge=1, description="the first round affected")
    share: float = Field(1.0, ge=0, le=1, description="chance that a client is affected")
    device: str | None = Field(None, description="only clients of this class of device")
    clients: list[int] | None = Field(None, description="only these clients")


class Slowdown(Change):
    """From some round on, some clients' steps take longer."""

    until: int | None = Field(None, ge=1, description="the last round affected; none: it lasts")
    factor: float = Field(2.0, ge=1e-6, le=1e6, description="step times are multiplied by this")


class Availability(Settings):
    """When clients are online: for some hours of each day, or as a trace says. A task that outlasts that is lost."""

    hours: float = Field(24.0, ge=1e-3, le=24, description="how long each client is online in a day")
    peak_hour: float = Field(2.0, ge=0, le=24, description="the mean middle of those hours")
    spread_hours: float = Field(3.0, ge=0, le=1000, description="the deviation of that middle among clients")
    start_hour: float = Field(0.0, ge=0, le=24, description="the time of day at which the run begins")
    day_s: float = Field(86_400.0, ge=1, le=1e9, description="the length of a day on the clock")
    never: float = Field(0.0, ge=0, lt=1, description="share of the clients that are never online")
    trace: InputPath[str | None] = Field(None, description="a table with the columns client, start_s and end_s")
    period_s: float | None = Field(
        None, gt=0, le=1e9, description="the trace repeats after this; none: at its last end"
    )

    @property
    def varies(self) -> bool:
        return self.trace is not None or self.hours < 24 or self.never > 0

    @model_validator(mode="after")
    def _one_source(self) -> Availability:
        if self.trace is not None and (self.hours < 24 or self.never):
            raise bad_key(
                "never" if self.never else "hours", "the trace says when clients are online. Give one or the other."
            )
        return self


class Fleet(Settings):
    """The devices that clients run on. Any key of a device profile, set here, applies to all of them."""

    preset: NoEffect[str | None] = Field("uniform", description="a fleet in clients/fleets/, or the path of your own")
    format: Format = FILE_FORMAT
    description: NoEffect[str] = Field("", description="what the fleet is")
    detect_s: float = Field(0.0, ge=0, le=1e9, description="how long the server takes to notice a dropout")
    overhead_ms: float = Field(0.0, ge=0, le=1e9, description="what the protocol adds to each simulated task")
    root_mbps: float | None = Field(None, ge=1e-6, description="the server's own link, each way; none: no limit")
    edge_mbps: float = Field(1000.0, ge=1e-6, description="the link between a cluster's edge and the root, each way")
    edge_latency_ms: float = Field(0.0, ge=0, le=1e9, description="delay of a message on that link")
    edges: list[Edge] = Field([], max_length=256, description="the edges of a clustering that has them; []: all alike")
    edge_links: EdgeLinks = EdgeLinks()
    devices: list[DeviceClass] = Field([DeviceClass()], min_length=1, description="the classes of device")
    slowdowns: list[Slowdown] = Field([], description="changes of speed during the run")
    joins: list[Change] = Field([], description="clients that are away until a round")
    leaves: list[Change] = Field([], description="clients that are gone from a round on")
    availability: Availability = Availability()
    tie: Tie = Tie()

    @property
    def changes(self) -> dict[str, Change]:
        """Each under its key."""
        lists = (("slowdowns", self.slowdowns), ("joins", self.joins), ("leaves", self.leaves))
        return {f"{key}[{place}]": change for key, own in lists for place, change in enumerate(own)}

    @property
    def is_steady(self) -> bool:
        """Whether every client is there all the time."""
        return not (self.joins or self.leaves or self.availability.varies)

    def relay_s(self, size: int, edges: int) -> float:
        """A message's time between the root and one of so many edges."""
        return self.edge_latency_ms / 1e3 + size * 8e-6 / min(self.edge_mbps, (self.root_mbps or math.inf) / edges)

    @classmethod
    def _unknown_key(cls, key: str) -> str:
        return f"unknown key. {suggest(key, [*cls.model_fields, *FLEET_WIDE])}"

    @model_validator(mode="after")
    def _check_ties(self) -> Fleet:
        """A tie with nothing to act on would seem to make a fleet harder, and leave it as it is."""
        if self.tie.speed and len(self.devices) == 1 and not self.devices[0].speed_spread:
            raise bad_key("tie.speed", "all devices are equally fast. Set fleet.speed_spread, or list several.")
        if self.tie.link and not any(device.link_spread for device in self.devices):
            raise bad_key("tie.link", "it acts on the spread of links within a class. Set fleet.link_spread.")
        if self.tie.availability and (self.availability.trace or not self.availability.varies):
            raise bad_key("tie.availability", "it acts on fleet.availability's hours and never. Set one of those.")
        return self

    @model_validator(mode="after")
    def _check_names(self) -> Fleet:
        names, pinned = dict[str, None](), set[int]()
        for place, device in enumerate(self.devices):
            if device.name in names:
                raise bad_key(f"devices[{place}].name", f"{device.name!r} is used twice. Give each class its own name.")
            for client in device.clients or ():
                if client in pinned or not 0 <= client < 10**7:
                    raise bad_key(f"devices[{place}].clients", f"found {client}. Give each client one device, from 0.")
                pinned.add(client)
            names[device.name] = None
        for key, change in self.changes.items():
            if change.device is not None and change.device not in names:
                raise bad_key(f"{key}.device", f"found {change.device!r}. {suggest(change.device, list(names)[:30])}")
        for place, slowdown in enumerate(self.slowdowns):
            if slowdown.until is not None and slowdown.until < slowdown.round:
                raise bad_key(
                    f"slowdowns[{place}].until", f"found {slowdown.until}, but it begins in round {slowdown.round}."
                )
        return self
