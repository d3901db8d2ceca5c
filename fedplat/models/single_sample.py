"""Training on a batch of one sample, which the last batch of an epoch may be."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.nn import functional
from torch.overrides import TorchFunctionMode


class SingleSampleMode(TorchFunctionMode):
    """Where BatchNorm would see one value a channel, it uses its running statistics and leaves them alone."""

    def __init__(self, copies: int) -> None:
        super().__init__()
        self._copies = copies

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.batch_norm and args[0].numel() == self._copies * args[0].shape[1]:
            values, mean, variance = args
            if mean is None:
                # With no running statistics, a single value is its own mean.
                values, mean, variance = values * 0, values.new_zeros(values.shape[1]), values.new_ones(values.shape[1])
            return func(values, mean.clone(), variance.clone(), **kwargs | {"training": False})
        return func(*args, **kwargs)
