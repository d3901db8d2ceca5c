"""The base of every kind of data, and the kinds whose samples come from a user's code. None imports torch."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from numpy.typing import NDArray
from pydantic import ConfigDict, Field

from fedplat.core import seeding, usercode
from fedplat.core.errors import InputError, describe
from fedplat.core.settings import PASSED, Part
from fedplat.data.federated import FederatedData, PartitionedData, Samples
from fedplat.data.partitions import PARTITIONS, Iid, Partition, divide
from fedplat.data.preprocessing import LoadOptions, Preprocessing

Sizes = list[Annotated[int, Field(ge=1, le=10**6)]]
MemoryMb = Annotated[
    float | None, Field(ge=0, le=1e12, description="larger data is mapped from a file; none: 15% of the memory")
]


class Source(Part):
    clients: int = Field(50, ge=1, le=10**7, description="number of clients")
    #: Whether the number of clients is known only once the data is read.
    counts_itself: ClassVar[bool] = False

    @abstractmethod
    def load(self, seed: int, options: LoadOptions = LoadOptions()) -> FederatedData: ...

    @property
    def has_test(self) -> bool:
        """If not, clients hold some samples out by default."""
        return True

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

        owners = divide(self.partition, pool.labels.numpy(), features, self.clients, seed, self.kind)
        return PartitionedData.from_owners(pool, owners, self.clients, known, test)


class Own(Source):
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
        classes = [] if task == "regression" else [str(label) for label in range(self.classes)]
        kind: Literal["int64", "float32"] = "int64" if self.integers else "float32"
        values = self.values if task == "regression" else 1
        return Preprocessing(task=task, input_shape=self.shape, input_type=kind, classes=classes, values=values)


class PassedData(Source):
    """Stands in the stored experiment for data that was passed from Python."""

    kind: str = PASSED

    def load(self, seed: int, options: LoadOptions = LoadOptions()) -> FederatedData:
        raise InputError(
            "data.kind: 'python' means that the data is passed from Python, or with --data and --test-data."
        )


class UsersData(Source):
    """A function of the user's. The table's other keys are its keyword arguments."""

    model_config = ConfigDict(extra="allow")
    memory_mb: MemoryMb = None
    counts_itself: ClassVar[bool] = True

    def load(self, seed: int, options: LoadOptions = LoadOptions()) -> PartitionedData:
        from fedplat.data.from_python import gather

        try:
            loader: Any = usercode.load(self.kind)
            with seeding.seeded_torch(seed, "loader"):
                found = usercode.call(loader, {"seed": seed, "clients": self.clients}, self.model_extra or {})
            parts = found if isinstance(found, Mapping) and "clients" in found else {"clients": found}
            if unknown := parts.keys() - {"clients", "test", "classes"}:
                raise InputError(
                    f"it returned the key {unknown.pop()!r}. Beside clients there may be test and classes."
                )
            names = None if parts.get("classes") is None else [str(name) for name in parts["classes"]]
            return gather(parts["clients"], parts.get("test"), seed, options, names, self.memory_mb)
        except InputError as error:
            raise InputError(f"data.kind: {error}") from error
        except (Exception, SystemExit) as error:
            raise InputError(f"data.kind: {usercode.without_folder(self.kind)} raised {describe(error)}") from error
