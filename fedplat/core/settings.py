"""Validated settings, and the slots that parts fill."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto
from typing import Annotated, Any, Generic, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    PlainSerializer,
    PlainValidator,
    SerializeAsAny,
    model_validator,
)
from pydantic_core import CoreSchema, PydanticCustomError

from fedplat.core import usercode
from fedplat.core.errors import InputError, suggest
from fedplat.core.subclasses import mistakes_in

#: TOML has no null, so this word turns an optional setting off.
NONE = "none"
#: The kind that stands, in a stored experiment, for data or a module that was passed from Python.
PASSED = "python"
#: The version of the files that users write: experiments, recipes, fleets, devices and suites.
FILE_FORMAT = 1


class Tag(Enum):
    """What else is true of a setting, given by the types below. A table's tag holds for all of its settings."""

    #: Clients act on it, so theirs must be the server's. The rest reach them in tasks, or concern the server alone.
    SENT_TO_CLIENTS = auto()
    #: The same, of a part's kind alone.
    KIND_SENT_TO_CLIENTS = auto()
    #: Edges act on it too, beside all that clients do.
    SENT_TO_EDGES = auto()
    #: A resumed run may have another value.
    FREE_ON_RESUME = auto()
    #: It changes no run's numbers.
    NO_EFFECT = auto()
    #: It names a file or a folder that the run reads.
    INPUT_PATH = auto()
    #: It describes a site's own files or machine, so it is no part of a hub's job.
    SITES_OWN = auto()
    #: It may name a user's code.
    CODE = auto()
    #: Its keys are the user's own words, which may hold dots. Another layer replaces it whole.
    USERS_KEYS = auto()


T = TypeVar("T")
SentToClients = Annotated[T, Tag.SENT_TO_CLIENTS]
KindSentToClients = Annotated[T, Tag.KIND_SENT_TO_CLIENTS]
SentToEdges = Annotated[T, Tag.SENT_TO_EDGES]
FreeOnResume = Annotated[T, Tag.FREE_ON_RESUME]
NoEffect = Annotated[T, Tag.NO_EFFECT]
InputPath = Annotated[T, Tag.INPUT_PATH]
SitesOwn = Annotated[T, Tag.SITES_OWN]
CodeRef = Annotated[T, Tag.CODE]
UsersKeys = Annotated[T, Tag.USERS_KEYS]


def bad_key(key: str, message: str) -> PydanticCustomError:
    """An error for a validator to raise about `key`, a dotted path below the table being validated."""
    return PydanticCustomError("bad_key", "{message}", {"key": key, "message": message})


def _named(value: object) -> str:
    if callable(value):
        return usercode.PassedFunction.of(value)
    if not isinstance(value, str):
        raise bad_key("", f"found {value!r}, but it should be a name, or from Python a function.")
    return value


#: A name, or from Python the function itself.
Code = Annotated[str, PlainValidator(_named), PlainSerializer(str, return_type=str)]


def _known_format(value: object) -> object:
    if isinstance(value, int) and value != FILE_FORMAT:
        raise bad_key("", f"found {value!r}, and this release reads format {FILE_FORMAT}. Upgrade fedplat.")
    return value


Format = Annotated[int, BeforeValidator(_known_format), Field(exclude=True), Tag.FREE_ON_RESUME]


class Settings(BaseModel):
    """An immutable table of settings. Unknown keys, wrong types and non-finite numbers are refused."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, table: object) -> object:
        if not isinstance(table, Mapping):
            return table
        checked = dict(table)
        for key, value in table.items():
            field = cls.model_fields.get(key)
            if field is None:
                if cls.model_config["extra"] == "forbid":
                    raise bad_key(str(key), cls._unknown_key(str(key)))
            elif isinstance(value, str) and value == NONE and type(None) in get_args(field.annotation):
                checked[key] = None
        return checked

    @classmethod
    def _unknown_key(cls, key: str) -> str:
        for name, field in cls.model_fields.items() if f"{key}s" not in cls.model_fields else ():
            if key in getattr(field.annotation, "model_fields", ()) and key != "kind":
                return f"unknown key. Did you mean '{name}.{key}'?"
        return f"unknown key. {suggest(key, cls.model_fields)}"


class Part(Settings):
    """Settings with behaviour. The first paragraph of a part's docstring is what `fedplat list` shows."""

    kind: str = ""

    @classmethod
    def _unknown_key(cls, key: str) -> str:
        name = cls.model_fields["kind"].default or cls.__name__
        if len(cls.model_fields) == 1:
            return f"unknown key: the kind here is {name!r}, which has no settings."
        return f"unknown key for the kind {name!r}. {suggest(key, cls.model_fields)}"


P = TypeVar("P", bound=Part)


class Slot(Generic[P]):
    """A place in an experiment that one part fills: a built-in kind, or a user's subclass of `base`."""

    def __init__(self, key: str, *kinds: type[P], base: type[P] | None = None) -> None:
        self.key = key
        self.base = base
        self.kinds: dict[str, type[P]] = {kind.model_fields["kind"].default: kind for kind in kinds}
        self.default = next(iter(self.kinds))

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        """So that a field of the type `Annotated[Base, slot]` is filled by this slot."""
        as_any: Any = SerializeAsAny
        return handler.generate_schema(Annotated[as_any[source], BeforeValidator(self.parse)])

    @property
    def offered(self) -> dict[str, type[P]]:
        """The built-in kinds that a file can name."""
        return {kind: part for kind, part in self.kinds.items() if kind != PASSED}

    @property
    def own_kind(self) -> str | None:
        """How users name a part of their own here, if they can."""
        if self.base is None:
            return None
        return f"file.py:Class or module:Class: Your own subclass of fedplat.parts.{self.base.__name__}."

    def parse(self, table: object) -> object:
        """Build the part that a table describes. From Python, a part may also be given ready-made."""
        if isinstance(table, type):
            raise bad_key("", f"found the class {table.__name__}. Pass an instance: {table.__name__}().")
        if isinstance(table, Part) and type(table) not in self.kinds.values():
            if self.base is None or not isinstance(table, self.base):
                raise bad_key("", f"found a {type(table).__name__}, which is not a part for this place.")
            for mistake in mistakes_in(type(table), self.base):
                raise bad_key("", f"{type(table).__name__} {mistake}.")
            return table.model_copy(update={"kind": f"{type(table).__module__}:{type(table).__name__}"})
        if not isinstance(table, Mapping):
            return table
        kind = table.get("kind", self.default)
        return self.part_class(kind).model_validate({**table, "kind": kind})

    def part_class(self, kind: object) -> type[P]:
        if not isinstance(kind, str):
            raise bad_key("kind", f"found {kind!r}, but it should be a name. {suggest('', self.offered)}")
        if kind in self.kinds:
            return self.kinds[kind]
        if not usercode.is_reference(kind):
            raise bad_key("kind", f"unknown kind {kind!r}. {suggest(kind, self.offered)}")
        return self.users_class(kind)

    def users_class(self, reference: str) -> type[P]:
        if self.base is None:
            raise bad_key("kind", f"{self.key} takes only built-in kinds. {suggest('', self.kinds)}")
        try:
            found: Any = usercode.load(reference)
        except InputError as error:
            raise bad_key("kind", str(error)) from error
        if not (isinstance(found, type) and issubclass(found, self.base)):
            raise bad_key("kind", f"{reference} should be a subclass of fedplat.parts.{self.base.__name__}.")
        if found.__abstractmethods__:
            raise bad_key("kind", f"{reference} should define {', '.join(sorted(found.__abstractmethods__))}.")
        for mistake in mistakes_in(found, self.base):
            raise bad_key("kind", f"{reference} {mistake}.")
        return found
