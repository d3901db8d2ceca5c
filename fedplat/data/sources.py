"""The public and generated data sets. Loading imports torch; naming does not."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, SerializeAsAny

from fedplat.core.errors import InputError
from fedplat.core.settings import PASSED, Part
from fedplat.data import downloads
from fedplat.data.partitions import PARTITIONS, Iid, Partition, divide
from fedplat.data.preprocessing import LoadOptions, Preprocessing
from fedplat.data.readers import cifar, idx

if TYPE_CHECKING:
    from fedplat.data.federated import FederatedData, PartitionedData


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

    partition: Annotated[SerializeAsAny[Partition], BeforeValidator(PARTITIONS.parse)] = Field(
        Iid(), description="how the samples are divided among clients"
    )

    def divided(self, data: PartitionedData, seed: int) -> PartitionedData:
        pool = data.pool

        def features(column: str | None) -> NDArray[Any]:
            if column is not None:
                raise InputError("data.partition.column: only a table has columns.")
            return pool.inputs.numpy()

        owners = divide(self.partition, pool.labels.numpy(), features, self.clients, seed, self.kind)
        return data.from_owners(pool, owners, self.clients, (), data.test, known=data.preprocessing)


class PooledImages(Divided):
    """A public set of images."""

    class_names: ClassVar[Sequence[str]] = tuple("0123456789")
    white: ClassVar[int] = 255

    @abstractmethod
    def read(self) -> tuple[idx.Labelled, idx.Labelled, Sequence[str]]:
        """The training and test sets, with pixels as (N, H, W) or (N, C, H, W), and the classes' names."""

    def load(self, seed: int, options: LoadOptions = LoadOptions()) -> FederatedData:
        train, held_out, class_names = self.read()

        from fedplat.data.federated import PartitionedData, Samples

        pool, test = (
            Samples.of(np.array(x if x.ndim == 4 else x[:, None]), y, self.white) for x, y in (train, held_out)
        )
        return self.divided(PartitionedData.from_owners(pool, np.zeros(len(pool), int), 1, class_names, test), seed)


class Digits(PooledImages):
    """scikit-learn's 1,797 digits of 8x8 pixels; every fifth of each class is held out. Needs no download."""

    kind: str = "digits"
    white: ClassVar[int] = 16

    def read(self) -> tuple[idx.Labelled, idx.Labelled, Sequence[str]]:
        from sklearn.datasets import load_digits

        digits = load_digits()
        pixels, labels = digits.images.astype(np.uint8), digits.target.astype(np.int64)
        held_out = np.zeros(len(labels), bool)
        held_out[np.argsort(labels, kind="stable")[::5]] = True
        return (pixels[~held_out], labels[~held_out]), (pixels[held_out], labels[held_out]), self.class_names


class Mnist(PooledImages):
    """60,000 handwritten digits of 28x28 pixels, and 10,000 for testing."""

    kind: str = "mnist"
    path: str | None = Field(None, description="folder with the four IDX files; else they are found or downloaded")
    origin: ClassVar[downloads.Origin] = downloads.MNIST

    def read(self) -> tuple[idx.Labelled, idx.Labelled, Sequence[str]]:
        return *idx.read_folder(downloads.locate(self.origin, self.path), len(self.class_names)), self.class_names

    def located(self) -> Source:
        return self.model_copy(update={"path": str(downloads.locate(self.origin, self.path))})


class FashionMnist(Mnist):
    """60,000 photographs of clothes of 28x28 pixels, and 10,000 for testing."""

    kind: str = "fashion-mnist"
    origin: ClassVar[downloads.Origin] = downloads.FASHION_MNIST
    class_names: ClassVar[Sequence[str]] = (
        *("T-shirt", "trouser", "pullover", "dress", "coat"),
        *("sandal", "shirt", "sneaker", "bag", "ankle boot"),
    )


class Cifar10(Mnist):
    """50,000 colour photographs of 32x32 pixels in 10 classes, and 10,000 for testing."""

    kind: str = "cifar-10"
    path: str | None = Field(None, description="the binary version's archive or folder; else it is downloaded")
    origin: ClassVar[downloads.Origin] = downloads.CIFAR_10
    contents: ClassVar[cifar.Contents] = cifar.TEN

    def read(self) -> tuple[idx.Labelled, idx.Labelled, Sequence[str]]:
        return cifar.read(downloads.locate(self.origin, self.path), self.contents, self.origin.files[0])


class Cifar100(Cifar10):
    """The same in 100 classes."""

    kind: str = "cifar-100"
    origin: ClassVar[downloads.Origin] = downloads.CIFAR_100
    contents: ClassVar[cifar.Contents] = cifar.HUNDRED


class Synthetic(Source):
    """FedProx's Synthetic(alpha, beta): 60 features and 10 classes, generated for each client. Takes no partition."""

    kind: str = "synthetic"
    alpha: float = Field(1.0, ge=0, le=100, description="spread of the mean of clients' labelling weights")
    beta: float = Field(1.0, ge=0, le=100, description="spread of clients' feature means")
    iid: bool = Field(False, description="all clients share one labelling and one feature distribution")
    max_samples: int = Field(1000, ge=1, le=10**6, description="most samples that a client holds")

    def load(self, seed: int, options: LoadOptions = LoadOptions()) -> FederatedData:
        from fedplat.data.synthetic import SyntheticData

        return SyntheticData(seed, self.clients, self.alpha, self.beta, self.iid, self.max_samples)


class Own(Source):
    """For a deployment in which each client brings its own data, and the server has none."""

    kind: str = "own"
    shape: list[Annotated[int, Field(ge=1, le=10**6)]] = Field([1], max_length=4, description="the shape of one input")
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
