"""The torch functions that a forward pass calls, and the check that another pass makes the same calls."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedplat.clients.engines.batched.client_tensor import DESCRIPTIONS, Function, NotBatchable, names

#: Functions whose whole numbers are sizes, which may therefore follow the batch's.
_SIZED = names(
    "view reshape unflatten expand broadcast_to repeat zeros ones empty rand randn new_zeros new_ones new_empty"
)


class Call(NamedTuple):
    function: Function
    #: Its arguments, flattened, with the type `Tensor` for each tensor, device or data type.
    arguments: tuple[object, ...]

    @classmethod
    def of(cls, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        # BatchNorm's cumulative average has another momentum in each step.
        options = [] if function is functional.batch_norm else sorted(kwargs.items())
        training = [kwargs.get("training")] if function is functional.batch_norm else []
        return cls(function, tuple(_leaves((*args, *options, *training))))


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, tuple | list):
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, Tensor | torch.device | torch.dtype):
        # The calls were recorded on the CPU, in float32.
        yield Tensor
    else:
        yield value.tolist() if isinstance(value, np.ndarray) else value


@dataclass
class CallCheck:
    """Holds one forward pass on `size` samples to the `calls` of one on `recorded_size`."""

    calls: Sequence[Call]
    recorded_size: int
    size: int
    #: Whether samples differ in length, which whole numbers among the arguments may then follow.
    is_ragged: bool = False
    _made: int = 0

    def see(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        found = Call.of(function, args, kwargs)
        if self._made >= len(self.calls) or not self._matches(found, self.calls[self._made]):
            raise NotBatchable(f"its call of {function.__name__} depends on the batch's size, or changes with time")
        self._made += 1

    def finish(self) -> None:
        if self._made != len(self.calls):
            raise NotBatchable("the calls that it makes depend on the batch's size, or change with time")

    def _matches(self, found: Call, recorded: Call) -> bool:
        if found == recorded:
            return True
        if found.function != recorded.function or len(found.arguments) != len(recorded.arguments):
            return False
        if self.is_ragged:
            return all(
                one == other or type(one) is type(other) is int
                for one, other in zip(found[1], recorded[1], strict=True)
            )
        return found.function.__name__ in _SIZED and all(map(self._scales, found.arguments, recorded.arguments))

    def _scales(self, found: Any, recorded: Any) -> bool:
        are_sizes = isinstance(found, numbers.Integral) and isinstance(recorded, numbers.Integral)
        return bool(found == recorded or (are_sizes and found * self.recorded_size == recorded * self.size))


class CallObserver(TorchFunctionMode):
    """Passes each torch call to `on_call`, before it is made."""

    def __init__(self, on_call: Callable[[Function, Sequence[Any], dict[str, Any]], None]) -> None:
        super().__init__()
        self._on_call = on_call

    def __torch_function__(
        self, func: Function, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in DESCRIPTIONS and func is not torch._C._set_grad_enabled:
            self._on_call(func, args, kwargs or {})
        return func(*args, **kwargs or {})
