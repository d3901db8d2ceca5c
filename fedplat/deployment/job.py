"""A job is one run, as a site sees it: an id and some settings, and never code. It comes with every request."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(ge=0, le=10**12)]
Positive = Annotated[int, Field(ge=1, le=10**12)]


class Header(BaseModel):
    """Values that come from another machine, and so are checked strictly."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)


class PrivacyOffer(Header):
    """The differential privacy that a whole run gives."""

    noise: float
    delta: float
    epsilon: float
    rounds: Positive
    clients: Positive
    clients_per_round: Positive
    keeps_records: bool


class JobSpec(Header):
    #: Names the run, so that a client does not apply what it kept from another. It is empty until the run has a model.
    id: Annotated[str, Field(max_length=64)] = ""
    #: The settings that a client acts on, by dotted key.
    settings: dict[str, Any] = {}
    #: The settings that decide what a label means, as text.
    labels: dict[str, str] = {}
    privacy: PrivacyOffer | None = None
    #: The model's outputs; None while the server is still asking for statistics of the sites' tables.
    classes: Annotated[int, Field(ge=1, le=10**6)] | None = None
    #: A hash of the preprocessing, for clients that read files of their own; empty if there is none.
    preprocessing: Annotated[str, Field(pattern="^[0-9a-f]{0,64}$")] = ""


class ModelSignature(Header):
    """What a site says of the model that it has built for a job. It must be the server's."""

    structure: str
    parameters: Count
    #: Empty where samples differ in size.
    input_shape: list[int]
    task: str = "classification"
    #: The sum of the magnitudes in each tensor that never travels.
    frozen: list[float]
    #: A hash of the names of a frame's columns, in the order that the model gets them; empty if they have none.
    columns: str
