"""What a codec is: a client's side that encodes, and a server's side that receives a round's messages."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from numpy.typing import NDArray
from pydantic import Field

from fedplat.compression import wire
from fedplat.compression.bits import Ints
from fedplat.compression.quantisers import Floats, Form, Place, quantise, restore
from fedplat.compression.wire import Packet
from fedplat.core.errors import MessageError
from fedplat.core.settings import Part

if TYPE_CHECKING:
    from fedplat.core.weights import Layout

#: What one client keeps between tasks.
State = dict[str, NDArray[Any]]
_VALUE_BITS = {Form.FLOAT32: 32, Form.FP16: 16, Form.BF16: 16, Form.SIGN: 1}


@dataclass(frozen=True)
class Job:
    """One message to encode."""

    place: Place
    #: The size of each tensor in the flat vector.
    sizes: Sequence[int]
    #: What the server's side sent with the task.
    brief: bytes = b""
    most_bytes: int | None = None
    #: The codec's own values for this client. It may change them.
    memory: State = field(default_factory=dict)


@dataclass(frozen=True)
class Encoded:
    message: bytes
    #: What the server will have once it decodes the message; None if this message does not change that.
    packet: Packet | None
    select_s: float | None = None


class Codec(Part):
    #: Whether it can meet a byte budget.
    is_adjustable: ClassVar[bool] = False

    @property
    def keeps_state(self) -> bool:
        """Whether clients remember anything from one task to the next."""
        return False

    @abstractmethod
    def expected_bytes(self, size: int) -> int:
        """About how long a task's first message is, for a vector of `size`."""

    def upload_bytes(self, layout: Layout) -> int:
        """About how long a task's first upload is, with the buffers that travel beside it."""
        return self.expected_bytes(layout.size) + layout.buffer_bytes

    def most_bytes(self, size: int) -> int:
        """No message is longer. An entry has at most an index, a value, a scale and a checksum."""
        return 64 + 16 * size


class Dense(Codec):
    """Every value as float32."""

    kind: str = "dense"

    def expected_bytes(self, size: int) -> int:
        return len(wire.dense_header(size)) + 4 * size

    def most_bytes(self, size: int) -> int:
        return self.expected_bytes(size)


class Compressor(Codec):
    """A codec of three stages: it chooses entries, quantises their values, and codes the result."""

    feedback: bool = Field(True, description="keep what was not sent, and add it to the next update")
    decay: float = Field(0.0, ge=0, le=1, description="share of the residual that is forgotten before each use")
    #: Whether the server may ask for a second message about the same update.
    asks_again: ClassVar[bool] = False

    @property
    def keeps_state(self) -> bool:
        return self.feedback

    @property
    @abstractmethod
    def stages(self) -> Stages: ...

    def k(self, size: int) -> int | None:
        """How many entries it aims to send; None if it sends all."""
        return None

    def expected_bytes(self, size: int) -> int:
        return 8 + round(size * self.stages.value_bits / 8)

    def encode(self, update: Floats, job: Job) -> Encoded:
        return self.stages.pack(update, None, job.place)

    def encode_again(self, update: Floats, job: Job) -> Encoded:
        """Answer the server's request, which is `job.brief`."""
        raise MessageError("it asks for a second message, which this codec does not have")

    def receiver(
        self, seed: int, round: int, sizes: Sequence[int], cohort: Sequence[int], state: dict[str, Any]
    ) -> Receiver:
        return Receiver(seed, round, sizes, cohort, state)


class Whole(Compressor):
    """The bytes of `dense`, by way of a compressor's draft."""

    kind: str = "dense"
    feedback: bool = False

    @property
    def stages(self) -> Stages:
        return Stages(Form.FLOAT32)

    def expected_bytes(self, size: int) -> int:
        return Dense().expected_bytes(size)


@dataclass(frozen=True)
class Stages:
    """What follows the choice of entries."""

    form: Form
    levels: int = 1
    bucket: int = 1
    entropy: bool = True

    @property
    def value_bits(self) -> float:
        scale = 32 / self.bucket if self.form >= Form.SIGN else 0
        return scale + _VALUE_BITS.get(self.form, (2 * self.levels).bit_length())

    def pack(self, update: Floats, indices: Ints | None, place: Place, *, seeded: bool = False) -> Encoded:
        coded = quantise(update if indices is None else update[indices], self.form, self.levels, self.bucket, place)
        message = wire.write(len(update), indices, coded, entropy=self.entropy, seeded=seeded)
        return Encoded(message, Packet(indices, restore(coded, place)))


@dataclass
class Receiver:
    """The server's side of one round. This one takes a single message from each client."""

    seed: int
    round: int
    sizes: Sequence[int]
    cohort: Sequence[int]
    #: The codec's memory on the server, which lasts across rounds.
    state: dict[str, Any]
    #: Why a client's message cannot be used.
    refused: dict[int, str] = field(default_factory=dict)
    #: What stands for the round in each client's random numbers. It differs in an inner round, or for a stale task.
    sent_in: dict[int, int] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def place(self, client: int) -> Place:
        return Place(self.seed, self.sent_in.get(client, self.round), client)

    def briefs(self) -> list[bytes]:
        """What each client of the cohort is told with its task."""
        return [b""] * len(self.cohort)

    def requests(self, messages: Mapping[int, memoryview]) -> dict[int, bytes]:
        """Given the first messages in the cohort's order, what to ask of whom in a second exchange."""
        return {}

    def packet(self, client: int, first: memoryview, second: bytes | None) -> Packet:
        """A client's update. Raises MessageError if it cannot be used."""
        return wire.read(first, self.size, self.place(client))

    def observe(self, delta: Floats) -> None:
        """Learn from the round's combined update."""
