"""The base of every kind of data, and the kinds whose samples come from a user's code. None imports torch."""

from __future__ import annotations

import inspect
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, cast

from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, ValidationError

from fedplat.core import seeding, usercode
from fedplat.core.errors import InputError, describe, suggest
from fedplat.core.settings import NONE, PASSED, Code, CodeRef, FreeOnResume, Part, bad_key
from fedplat.data.federated import FederatedData, PartitionedData, Samples
from fedplat.data.partitions import PARTITIONS, Iid, Partition, divide
from fedplat.data.preprocessing import Form, LoadOptions, Preprocessing

_AUGMENTATIONS = ("crop", "flip")
Sizes = list[Annotated[int, Field(ge=1, le=10**6)]]
MemoryMb = Annotated[
    float | None, Field(ge=0, le=1e12, description="larger data is mapped from a file; none: 15% of the memory")
]


def _listed(given: object) -> object:
    return given if isinstance(given, list) else [] if given in (None, NONE) else [given]


def _with_names(given: object) -> object:
    if isinstance(given, list):
        return list(map(_with_names, given))
    return usercode.PassedFunction.of(given) if callable(given) else given


def _known(names: list[str]) -> list[str]:
    for name in (name for name in names if name not in _AUGMENTATIONS and not usercode.is_reference(name)):
        raise bad_key("", f"found {name!r}. {suggest(name, _AUGMENTATIONS)} Or name your own as file.py:name.")
    return names


class Source(Part):
    clients: int = Field(50, ge=1, le=10**7, description="number of clients")
    augment: CodeRef[Annotated[list[Code], BeforeValidator(_listed), AfterValidator(_known)]] = Field(
        [], description="changes to each training batch: crop, flip, or file.py:name of your own"
    )
    #: Whether the number of clients is known only once the data is read.
    counts_itself: ClassVar[bool] = False

    @abstractmethod
    def load(self, seed: int, options: LoadOptions = LoadOptions()) -> FederatedData: ...

    @property
    def has_test(self) -> bool:
        """If not, clients hold some samples out by default."""
        return True

    @property
    def augment_names(self) -> list[str]:
        """What a server and its sites must agree on."""
        return self.augment

    def augmentations(self) -> list[str]:
        """Those that fedplat is to apply."""
        return self.augment

    def located(self) -> Source:
        """With the path of any files that it would look for or download, so that they can be sent elsewhere."""
        return self


class Divided(Source):
    """Data that may come as one pool, for a partition to divide."""

    partition: Annotated[Partition, PARTITIONS] = Field(Iid(), description="how the samples are divided among clients")

    def divided(self, pool: Samples, known: Preprocessing, test: Samples | None, seed: int) -> PartitionedData:
        def features(column: str | None) -> NDArray[Any]:
            if column is not None:
                raise InputError("data.partition.column: only a table has columns.")
            return pool.inputs.numpy()

        labels = pool.labels.numpy()
        if known.is_spread:
            labels = labels.reshape(len(labels), known.outputs, -1).sum(2).argmax(1)
        elif known.task == "segmentation":
            # A mask counts as its highest class, since nearly all have the background.
            labels = labels.reshape(len(labels), -1).astype(int)
            labels = labels.max(1, initial=0, where=labels < known.outputs)
        owners = divide(self.partition, labels, features, self.clients, seed, self.kind)
        return PartitionedData.from_owners(pool, owners, self.clients, known, test)


class FromPython(Source):
    """Data that may be PyTorch's data sets."""

    lazy: bool | Literal["auto"] = Field(
        "auto", description="read a Dataset's items each time that they are used; auto: unless a copy would do"
    )
    memory_mb: FreeOnResume[float | None] = Field(
        None, ge=0, le=1e12, description="a larger Dataset is never copied, and larger arrays are mapped from a file"
    )


class Own(FromPython):
    """For a deployment in which each client brings its own data, and the server has none."""

    kind: str = "own"
    shape: Sizes = Field([1], max_length=4, description="the shape of one input")
    classes: int = Field(2, ge=2, le=10**6, description="labels run from 0 to one less than this")
    values: int = Field(1, ge=1, le=10**6, description="under regression, the numbers in a label")
    integers: bool = Field(False, description="inputs are whole numbers, such as tokens")

    def load(self, seed: int, options: LoadOptions = LoadOptions()) -> FederatedData:
        raise InputError("data.kind: 'own' has no samples. It is for `fedplat server`, with clients that have --data.")

    def stated(self, options: LoadOptions) -> Preprocessing:
        task = "classification" if options.task == "auto" else options.task
        has_values = task in ("regression", "other")
        kind: Literal["int64", "float32"] = "int64" if self.integers else "float32"
        label = {
            "multi-label": Form(shape=[self.classes], type="float32"),
            "segmentation": Form(shape=self.shape[1:] or self.shape, type="int64"),
            "other": Form(shape=self.shape, type=kind),
        }.get(task)
        return Preprocessing(
            task=task,
            input_shape=self.shape,
            input_type=kind,
            classes=[] if has_values else [str(number) for number in range(self.classes)],
            values=self.values if has_values else 1,
            label=label,
            is_spread=task == "multi-label",
        )


class PassedData(FromPython):
    """Stands in the stored experiment for data that was passed from Python."""

    kind: str = PASSED

    def load(self, seed: int, options: LoadOptions = LoadOptions()) -> FederatedData:
        raise InputError(
            "data.kind: 'python' means that the data is passed from Python, or with --data and --test-data."
        )


class UsersData(FromPython):
    """A function of the user's. The table's other keys are its keyword arguments."""

    model_config = ConfigDict(extra="allow")
    augment: CodeRef[Annotated[Any, BeforeValidator(_with_names)]] = Field(
        [], description="passed to a function that has this parameter; otherwise as for any data"
    )
    counts_itself: ClassVar[bool] = True

    @property
    def augment_names(self) -> list[str]:
        return cast(list[str], _listed(self.augment)) if isinstance(self.augment, list | str) else []

    def augmentations(self) -> list[str]:
        if self.augment == [] or "augment" in inspect.signature(cast(Any, usercode.load(self.kind))).parameters:
            return []
        try:
            return PassedData(augment=self.augment).augment
        except ValidationError as error:
            raise InputError(f"data.augment: {error.errors()[0]['msg']}") from None

    def load(self, seed: int, options: LoadOptions = LoadOptions()) -> PartitionedData:
        from fedplat.data.from_python import gather

        shared = {key: own for key in ("augment", "lazy") if (own := getattr(self, key)) not in ([], "auto")}
        try:
            loader: Any = usercode.load(self.kind)
            with seeding.seeded_torch(seed, "loader"):
                found = usercode.call(loader, {"seed": seed, "clients": self.clients} | shared, self.model_extra or {})
            parts = found if isinstance(found, Mapping) and "clients" in found else {"clients": found}
            if unknown := parts.keys() - {"clients", "test", "classes", "collate"}:
                raise InputError(
                    f"it returned the key {unknown.pop()!r}. Beside clients there may be test, classes and collate."
                )
            names = None if parts.get("classes") is None else [str(name) for name in parts["classes"]]
            return gather(parts["clients"], parts.get("test"), seed, options, names, parts.get("collate"))
        except InputError as error:
            raise InputError(f"data.kind: {error}") from error
        except (Exception, SystemExit) as error:
            raise InputError(f"data.kind: {usercode.without_folder(self.kind)} raised {describe(error)}") from error
