"""The settings of a fleet: which classes of device it has, in what shares, and how they change."""

from __future__ import annotations

from pydantic import Field, model_validator

from fedplat.clients.devices import Device
from fedplat.core.errors import suggest
from fedplat.core.settings import FILE_FORMAT, Format, Settings, bad_key

#: Keys of a device that, set directly in [fleet], apply to every class of device in it.
FLEET_WIDE = tuple(key for key in Device.model_fields if key not in ("format", "description", "source"))


class DeviceClass(Device):
    """A device profile, and its place in a fleet."""

    name: str = Field("device", min_length=1, description="its name in records and reports; by default the profile's")
    share: float = Field(1.0, gt=0, le=1e12, description="its weight among the fleet's clients")


class Slowdown(Settings):
    """From some round on, some clients' steps take longer."""

    round: int = Field(1, ge=1, description="the first round affected")
    until: int | None = Field(None, ge=1, description="the last round affected; none: it lasts")
    factor: float = Field(2.0, ge=1e-6, le=1e6, description="step times are multiplied by this")
    share: float = Field(1.0, ge=0, le=1, description="chance that a client is affected")
    device: str | None = Field(None, description="only clients of this class of device")
    clients: list[int] | None = Field(None, description="only these clients")


class Fleet(Settings):
    """The devices that clients run on. Any key of a device profile, set here, applies to all of them."""

    preset: str | None = Field("uniform", description="a fleet in clients/fleets/, or the path of your own")
    format: Format = FILE_FORMAT
    description: str = Field("", description="what the fleet is")
    detect_s: float = Field(0.0, ge=0, le=1e9, description="how long the server takes to notice a dropout")
    overhead_ms: float = Field(0.0, ge=0, le=1e9, description="what the protocol adds to each simulated task")
    root_mbps: float | None = Field(None, ge=1e-6, description="the server's own link, each way; none: no limit")
    edge_mbps: float = Field(1000.0, ge=1e-6, description="the link between a cluster's edge and the root, each way")
    edge_latency_ms: float = Field(0.0, ge=0, le=1e9, description="delay of a message on that link")
    devices: list[DeviceClass] = Field([DeviceClass()], min_length=1, description="the classes of device")
    slowdowns: list[Slowdown] = Field([], description="changes of speed during the run")

    @classmethod
    def _unknown_key(cls, key: str) -> str:
        return f"unknown key. {suggest(key, [*cls.model_fields, *FLEET_WIDE])}"

    @model_validator(mode="after")
    def _check_names(self) -> Fleet:
        names = [device.name for device in self.devices]
        for place, name in enumerate(names):
            if name in names[:place]:
                raise bad_key(f"devices[{place}].name", f"{name!r} is used twice. Give each class its own name.")
        for place, slowdown in enumerate(self.slowdowns):
            if slowdown.device is not None and slowdown.device not in names:
                raise bad_key(
                    f"slowdowns[{place}].device", f"found {slowdown.device!r}. {suggest(slowdown.device, names)}"
                )
            if slowdown.until is not None and slowdown.until < slowdown.round:
                raise bad_key(
                    f"slowdowns[{place}].until", f"found {slowdown.until}, but it begins in round {slowdown.round}."
                )
        return self
