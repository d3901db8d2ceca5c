"""Changes training images at random, afresh for each batch: by built-in crops and flips, or by a user's function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fedplat.core import trees, usercode
from fedplat.core.errors import InputError, RunError, describe
from fedplat.core.trees import Tree
from fedplat.data.collation import main_input, with_main_input


@dataclass(frozen=True)
class Geometry:
    """A crop shifts an image by up to an eighth of its side, and fills in zeros. A flip mirrors half of them."""

    crops: bool = False
    flips: bool = False

    def __bool__(self) -> bool:
        return self.crops or self.flips

    def __call__(self, inputs: Tree, labels: Tree, draws: NDArray[np.float64]) -> tuple[Tree, Tree]:
        """`draws` has a number from 0 to 1 for each sample. Any tensor of the images' height and width moves along."""
        main = main_input(inputs)
        assert main is not None

        def moved(tensor: Tensor) -> Tensor:
            return self._moved(tensor, draws) if tensor.ndim > 2 and tensor.shape[-2:] == main.shape[-2:] else tensor

        return trees.mapped(moved, inputs), trees.mapped(moved, labels)

    def _moved(self, images: Tensor, draws: NDArray[np.float64]) -> Tensor:
        height, width = images.shape[-2:]
        down, across = (max(1, side // 8) * self.crops for side in (height, width))
        choices = (draws * (2 * down + 1) * (2 * across + 1) * 2).astype(np.int64)
        (top, left), is_flipped = np.divmod(choices // 2, 2 * across + 1), (choices % 2 == 1) & self.flips
        padded = functional.pad(images, (across, across, down, down))
        if len(flipped := torch.from_numpy(np.flatnonzero(is_flipped)).to(images.device)):
            padded.index_copy_(0, flipped, padded.index_select(0, flipped).flip(-1))
        # Every window of the padded batch, as a row that starts at each of its values.
        padded, plane = padded.contiguous(), padded.shape[-2:].numel()
        planes, row = padded.numel() // len(padded) // plane, padded.shape[-1]
        starts = np.arange(len(padded)) * planes * plane + top * row + left
        windows = padded.as_strided((int(starts[-1]) + 1, planes, height, width), (1, plane, row, 1))
        return windows.index_select(0, torch.from_numpy(starts).to(images.device)).view(images.shape)


@dataclass(frozen=True)
class UsersAugment:
    """It takes one client's batch: the inputs, or if it has two parameters the inputs and the labels."""

    name: str
    function: Callable[..., Any]
    takes_labels: bool

    @classmethod
    def of(cls, reference: str) -> UsersAugment:
        try:
            found: Any = usercode.load(reference)
            function = found() if isinstance(found, type) else found
            parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        except (InputError, TypeError, ValueError) as error:
            raise InputError(f"data.augment: {error}") from error
        required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
        return cls(reference.rpartition(":")[2], function, len(required) > 1)

    def __call__(self, inputs: Tree, labels: Tree) -> tuple[Tree, Tree]:
        main = main_input(inputs)
        try:
            found = self.function(inputs, labels) if self.takes_labels else self.function(main)
        except Exception as error:
            given = trees.described((inputs, labels) if self.takes_labels else main)
            raise RunError(f"data.augment: on a batch of {given}, {self.name} raised {describe(error)}") from error
        if self.takes_labels and isinstance(found, tuple | list) and len(found) == 2:
            return found[0], found[1]
        if not self.takes_labels and isinstance(found, Tensor) and main is not None and len(found) == len(main):
            return with_main_input(inputs, found), labels
        wanted = "the inputs and the labels" if self.takes_labels else "a batch of as many inputs"
        raise RunError(f"data.augment: {self.name} returned {trees.described(found)}, but it should return {wanted}.")


@dataclass(frozen=True)
class Augmentation:
    geometry: Geometry = Geometry()
    functions: tuple[UsersAugment, ...] = ()

    @classmethod
    def of(cls, names: Sequence[str], example: Tree, labels: Tree) -> Augmentation:
        """`example` is a batch of inputs, with its `labels`."""
        geometry, main = Geometry("crop" in names, "flip" in names), main_input(example)
        if geometry and (main is None or main.ndim < 3 or min(main.shape[-2:]) < 5):
            raise InputError(
                "data.augment: crop and flip take images, with their height and width last and of at least 5 pixels, "
                f"and a batch is {trees.described(example)}. Name a function of your own as 'file.py:name'."
            )
        for other in trees.tensors((example, labels)) if geometry else ():
            if (
                other.ndim > 2
                and min(other.shape[-2:]) >= 5
                and main is not None
                and other.shape[-2:] != main.shape[-2:]
            ):
                raise InputError(
                    f"data.augment: a batch has images of {trees.described(main)} and others of "
                    f"{trees.described(other)}, which crop and flip could not move alike. Name a function that takes "
                    "the inputs and the labels."
                )
        return cls(geometry, tuple(UsersAugment.of(name) for name in names if usercode.is_reference(name)))

    def __bool__(self) -> bool:
        return bool(self.geometry or self.functions)
