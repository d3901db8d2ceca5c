"""The kinds of data that an experiment can name. Loading imports torch; naming does not."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, SerializeAsAny

from fedplat.core import seeding
from fedplat.core.errors import InputError
from fedplat.core.settings import PASSED, Part, Slot
from fedplat.data import downloads, idx
from fedplat.data.partitions import PARTITIONS, Iid, Partition

if TYPE_CHECKING:
    from fedplat.data.federated import FederatedData


class Source(Part):
    clients: int = Field(50, ge=1, le=10**7, description="number of clients")

    @abstractmethod
    def load(self, seed: int) -> FederatedData: ...

    def located(self) -> Source:
        """With the path of any files that it would look for or download, so that they can be sent elsewhere."""
        return self


class PooledImages(Source):
    """A set of grey images that comes as one pool, for a partition to divide."""

    partition: Annotated[SerializeAsAny[Partition], BeforeValidator(PARTITIONS.parse)] = Field(
        Iid(), description="how the samples are divided among clients"
    )
    class_names: ClassVar[Sequence[str]] = tuple("0123456789")
    white: ClassVar[int] = 255

    @abstractmethod
    def read(self) -> tuple[idx.Labelled, idx.Labelled]:
        """The training and test sets, with pixels as (N, H, W)."""

    def load(self, seed: int) -> FederatedData:
        train, test = self.read()
        owners = self._owners(train[1], seed)

        import torch

        from fedplat.data.federated import PartitionedData, Samples

        pool, held_out = (Samples(torch.tensor(x[:, None]), torch.tensor(y), self.white) for x, y in (train, test))
        return PartitionedData.from_owners(pool, owners, self.clients, self.class_names, held_out)

    def _owners(self, labels: NDArray[np.int64], seed: int) -> NDArray[np.int64]:
        if self.clients > len(labels):
            raise InputError(
                f"data.clients: found {self.clients:,}, but {self.kind} has only {len(labels):,} training "
                f"samples. Use at most {len(labels):,} clients, or data.kind = 'synthetic'."
            )
        owners = np.asarray(self.partition.owners(labels, self.clients, seeding.generator(seed, "partition")))
        if owners.shape != labels.shape or not np.isin(owners, np.arange(self.clients)).all():
            raise InputError(
                f"data.partition: {self.partition.kind} should give each of the {len(labels):,} samples "
                f"an owner from 0 to {self.clients - 1}."
            )
        return owners.astype(np.int64)


class Digits(PooledImages):
    """scikit-learn's 1,797 digits of 8x8 pixels; every fifth of each class is held out. Needs no download."""

    kind: str = "digits"
    white: ClassVar[int] = 16

    def read(self) -> tuple[idx.Labelled, idx.Labelled]:
        from sklearn.datasets import load_digits

        digits = load_digits()
        pixels, labels = digits.images.astype(np.uint8), digits.target.astype(np.int64)
        held_out = np.zeros(len(labels), bool)
        held_out[np.argsort(labels, kind="stable")[::5]] = True
        return (pixels[~held_out], labels[~held_out]), (pixels[held_out], labels[held_out])


class Mnist(PooledImages):
    """60,000 handwritten digits of 28x28 pixels, and 10,000 for testing."""

    kind: str = "mnist"
    path: str | None = Field(None, description="folder with the four IDX files; else they are found or downloaded")
    origin: ClassVar[downloads.Origin] = downloads.MNIST

    def read(self) -> tuple[idx.Labelled, idx.Labelled]:
        return idx.read_folder(downloads.locate(self.origin, self.path), len(self.class_names))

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


class Synthetic(Source):
    """FedProx's Synthetic(alpha, beta): 60 features and 10 classes, generated for each client. Takes no partition."""

    kind: str = "synthetic"
    alpha: float = Field(1.0, ge=0, le=100, description="spread of the mean of clients' labelling weights")
    beta: float = Field(1.0, ge=0, le=100, description="spread of clients' feature means")
    iid: bool = Field(False, description="all clients share one labelling and one feature distribution")
    max_samples: int = Field(1000, ge=1, le=10**6, description="most samples that a client holds")

    def load(self, seed: int) -> FederatedData:
        from fedplat.data.synthetic import SyntheticData

        return SyntheticData(seed, self.clients, self.alpha, self.beta, self.iid, self.max_samples)


class Own(Source):
    """For a deployment in which each client brings its own data, and the server has none."""

    kind: str = "own"
    shape: list[Annotated[int, Field(ge=1, le=10**6)]] = Field([1], max_length=4, description="the shape of one input")
    classes: int = Field(2, ge=2, le=10**6, description="labels run from 0 to one less than this")
    integers: bool = Field(False, description="inputs are whole numbers, such as tokens")

    def load(self, seed: int) -> FederatedData:
        raise InputError("data.kind: 'own' has no samples. It is for `fedplat server`, with clients that have --data.")

    def stand_in(self, seed: int) -> FederatedData:
        """Zeros of the right shape, for the server to build the model on."""
        import torch

        from fedplat.data.federated import Samples, held_by

        if math.prod(self.shape) > 10**8:
            raise InputError(f"data.shape: found {self.shape}, which is more than 10^8 values in one input.")
        inputs = torch.zeros(4, *self.shape, dtype=torch.int64 if self.integers else torch.float32)
        return held_by(Samples(inputs, torch.zeros(4, dtype=torch.int64)), 0, self.classes)


class PassedData(Source):
    """Stands in the stored experiment for data that was passed from Python."""

    kind: str = PASSED

    def load(self, seed: int) -> FederatedData:
        raise InputError(
            "data.kind: 'python' means that the data is passed from Python, or with --data and --test-data."
        )


SOURCES: Slot[Source] = Slot("data", Digits, FashionMnist, Mnist, Synthetic, Own, PassedData)
