"""The public and generated data sets."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from pydantic import Field

from fedplat.data import downloads
from fedplat.data.federated import FederatedData, Samples, preprocessing_of
from fedplat.data.preprocessing import LoadOptions
from fedplat.data.readers import cifar, idx
from fedplat.data.sources import Divided, Source
from fedplat.data.synthetic import SyntheticData


class PooledImages(Divided):
    """A public set of images."""

    class_names: ClassVar[Sequence[str]] = tuple("0123456789")
    white: ClassVar[int] = 255

    @abstractmethod
    def read(self) -> tuple[idx.Labelled, idx.Labelled, Sequence[str]]:
        """The training and test sets, with pixels as (N, H, W) or (N, C, H, W), and the classes' names."""

    def load(self, seed: int, options: LoadOptions = LoadOptions()) -> FederatedData:
        train, held_out, class_names = self.read()
        pool, test = (
            Samples.of(np.array(x if x.ndim == 4 else x[:, None]), y, self.white) for x, y in (train, held_out)
        )
        return self.divided(pool, preprocessing_of(pool, class_names), test, seed)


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
        return SyntheticData(seed, self.clients, self.alpha, self.beta, self.iid, self.max_samples)
