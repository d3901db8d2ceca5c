"""A base for code that watches or alters each of PyTorch's low-level operations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Watcher(TorchDispatchMode):
    """Calls `after` with every operation that runs inside the `with` block."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def after(self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        raise NotImplementedError

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The default imports the compiler, which adds over a second to every run.
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.after(func.overloadpacket, args, kwargs or {}, result)
        return result


class ConstantDraws(Watcher):
    """Makes every random draw a constant, so that two passes can be compared."""

    def after(self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        name = operation.__name__.rstrip("_").removesuffix("_like")
        if name in ("bernoulli", "normal", "randn", "rand", "uniform", "exponential"):
            result.fill_(1 if name == "bernoulli" else 0.5)


class MasksByIndex(ConstantDraws):
    """As `ConstantDraws`, but each element of a dropout mask is a factor that follows from its indices."""

    def after(self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        super().after(operation, args, kwargs, result)
        if operation.__name__ == "bernoulli_" and result.is_floating_point():
            for dim, size in enumerate(result.shape):
                result.movedim(dim, -1).mul_(1 + torch.arange(size).add(dim).sin() / 4)
