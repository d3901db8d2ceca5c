"""What a codec is: a client's side that turns an update into bytes, and a server's side that turns them back."""

from __future__ import annotations

from abc import abstractmethod
from collections import UserDict
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedplat.compression import bits, wire
from fedplat.compression.loops import PORTABLE, Loops
from fedplat.compression.norms import is_tame
from fedplat.compression.quantisers import Floats, Place
from fedplat.compression.wire import Indexing, Packet
from fedplat.core import seeding
from fedplat.core.errors import NOT_FINITE, MessageError, RunError, describe
from fedplat.core.traits import StrategyPart
from fedplat.core.weights import Layout

Message = bytes | memoryview


class _OnTheClient(UserDict[str, NDArray[Any]]):
    """Stands in for the memory where there is none, since an empty one would let `decode` go wrong in silence."""

    def __init__(self) -> None:
        pass

    @property
    def data(self) -> NoReturn:  # type: ignore[override]
        raise LookupError("context.memory is on the client, and decode runs on the server")


@dataclass(frozen=True)
class CodecContext:
    """What a codec is told about one message."""

    place: Place
    #: The size of each of the model's tensors, in their order in the flat vector.
    sizes: Sequence[int]
    #: What the codec's `Decoder` sent with the task.
    brief: bytes = b""
    #: When encoding, the longest message that the planner wants. Only a codec that `is_adjustable` is given one.
    budget_bytes: int | None = None
    #: When encoding, the arrays that the codec keeps for this client from task to task. It may change them.
    memory: MutableMapping[str, NDArray[Any]] = field(default_factory=_OnTheClient, repr=False)
    #: The inner loops of the built-in codecs.
    loops: Loops = field(default=PORTABLE, repr=False)

    @property
    def size(self) -> int:
        """The length of the flat vector."""
        return sum(self.sizes)

    def rng(self, purpose: str) -> np.random.Generator:
        """A generator that gives the same numbers to `encode` and `decode`, and others for every other message."""
        seed, round, client, direction = self.place
        return seeding.generator(seed, f"{purpose}-{direction}", round, client)


@dataclass(frozen=True)
class Encoded:
    message: bytes
    #: What the server will have once it decodes the message; None if this message does not change that.
    packet: Packet | None
    select_s: float | None = None


class Codec(StrategyPart):
    """Turns an update into bytes, and back. Define `encode` and `decode`. Error feedback is added for you."""

    feedback: bool = Field(True, description="keep what was not sent, and add it to the next update")
    decay: float = Field(0.0, ge=0, le=1, description="share of the residual that is forgotten before each use")

    #: Whether it can meet `context.budget_bytes`.
    is_adjustable: ClassVar[bool] = False
    #: Whether it may keep anything in `context.memory`.
    has_memory: ClassVar[bool] = True
    #: Whether its `Decoder` may ask for further messages about the same update.
    asks_again: ClassVar[bool] = False
    #: Whether it sends every value as it is, so that nothing need be encoded to know the length.
    is_plain: ClassVar[bool] = False
    #: As the downlink: whether it compresses the model's steps, for clients that keep an earlier version.
    sends_steps: ClassVar[bool] = True
    #: Whether several threads may encode with it at once.
    is_thread_safe: ClassVar[bool] = False

    @abstractmethod
    def encode(self, update: Floats, context: CodecContext) -> bytes:
        """The message for `update`, a flat NumPy array of finite float32 values."""

    @abstractmethod
    def decode(self, message: bytes, context: CodecContext) -> Floats:
        """An array of `context.size` values. If it raises, the server refuses the message and goes on."""

    @property
    def keeps_state(self) -> bool:  # type: ignore[override]
        return self.feedback or self.has_memory

    @property
    def needs_cohort(self) -> bool:  # type: ignore[override]
        return self.asks_again

    @property
    def needs_training(self) -> bool:  # type: ignore[override]
        return self.asks_again

    @property
    def dp_safe(self) -> bool:  # type: ignore[override]
        return not (self.keeps_state or self.asks_again)

    def compress(self, update: Floats, context: CodecContext) -> Encoded:
        """`encode`, in the wire format and with what it will decode to. Built-in codecs have a quicker way."""
        body = self.encode(update.copy(), context)
        if not isinstance(body, bytes):
            raise RunError(f"the codec {self.kind} returned a {type(body).__name__} from encode, and not bytes.")
        for name, kept in context.memory.items():
            if not (self.has_memory and isinstance(name, str) and isinstance(kept, np.ndarray)):
                rule = "It takes NumPy arrays, by name" if self.has_memory else "Its has_memory is false"
                raise RunError(f"the codec {self.kind} put a {type(kept).__name__} in context.memory. {rule}.")
        message = wire.start(Indexing.OWN) + body
        try:
            return Encoded(message, self.read(message, CodecContext(context.place, context.sizes)))
        except MessageError as error:
            raise RunError(f"the codec {self.kind} made a message that a server would refuse: {error}.") from error

    def compress_again(self, update: Floats, context: CodecContext) -> Encoded:
        """Answer the decoder's request, which is `context.brief`."""
        raise MessageError("it asks for a further message, which this codec does not have")

    def read(self, message: Message, context: CodecContext) -> Packet:
        """`decode`, for a message that may hold anything. Raises MessageError if it cannot be used."""
        kind, _ = wire.read_start(reader := bits.Reader(message))
        if kind is not Indexing.OWN:
            raise MessageError(NOT_FINITE if kind is Indexing.VOID else "it is not a message of this codec")
        body = bytes(reader.take(len(message) - len(wire.start(kind))))
        try:
            with np.errstate(all="ignore"):
                values = np.asarray(self.decode(body, context)).astype(np.float32)
        except Exception as error:
            raise MessageError(f"decode raised {describe(error)}") from error
        if values.shape != (context.size,):
            raise MessageError(f"it decodes to the shape {values.shape}, and the model has {context.size:,} values")
        if not is_tame(values):
            raise MessageError("it decodes to values that are not finite, or are too large to add up")
        return Packet(None, values)

    def decoder(self, cohort: Cohort) -> Decoder:
        return Decoder(self, cohort)

    def for_dry_run(self) -> Codec:
        """Without whatever follows from the model's steps, of which a dry run has none."""
        return self

    def k(self, size: int) -> int | None:
        """How many entries it aims to send; None if it sends all."""
        return None

    def expected_bytes(self, size: int) -> int:
        """About how long a task's first message is, for a vector of `size`. By default it encodes a random one."""
        update = seeding.generator(0, "codec").standard_normal(size, np.float32) * np.float32(0.01)
        return len(self.compress(update, CodecContext(Place(0, 0, 0), [size], memory={})).message)

    def upload_bytes(self, layout: Layout) -> int:
        """About how long a task's first upload is, with the buffers that travel beside it."""
        return self.expected_bytes(layout.size) + layout.buffer_bytes

    def most_bytes(self, size: int) -> int:
        """A real server refuses a longer message. An entry has at most an index, a value, a scale and a checksum."""
        return 64 + 16 * size


class Cohort(NamedTuple):
    """The clients whose messages one decoder takes."""

    seed: int
    round: int
    sizes: Sequence[int]
    clients: Sequence[int]
    #: The codec's memory on the server, which lasts across rounds.
    state: dict[str, Any]
    loops: Loops = PORTABLE


class Decoder:
    """A codec's side on the server, for one round. This one takes a single message from each client."""

    def __init__(self, codec: Codec, cohort: Cohort) -> None:
        self.codec = codec
        self.seed, self.round, self.sizes, self.cohort, self.state, self.loops = cohort
        self.size = sum(self.sizes)
        #: Why a client's message cannot be used.
        self.refused: dict[int, str] = {}
        #: What stands for the round in each client's random numbers. It differs in an inner round, or for a stale task.
        self.sent_in: dict[int, int] = {}

    def place(self, client: int) -> Place:
        return Place(self.seed, self.sent_in.get(client, self.round), client)

    def briefs(self) -> list[bytes]:
        """What each client of the cohort is told with its task."""
        return [b""] * len(self.cohort)

    def requests(self, exchange: int, messages: Mapping[int, Message]) -> dict[int, bytes]:
        """Given the messages of exchange 0, 1, 2... in the cohort's order, what to ask of whom in the next."""
        return {}

    def packet(self, client: int, messages: Sequence[Message]) -> Packet:
        """A client's update, from all of its messages. Raises MessageError if it cannot be used."""
        return self.codec.read(messages[0], CodecContext(self.place(client), self.sizes, loops=self.loops))

    def observe(self, delta: Floats) -> None:
        """Learn from the round's combined update."""
