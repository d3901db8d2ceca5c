"""What a module's forward pass meets when it runs for many clients at once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedplat.clients.engines.batched.dropout import NO_MASK, Mask, Streams
from fedplat.clients.engines.batched.native import Kernels
from fedplat.clients.engines.batched.parameters import ChunkParameter
from fedplat.clients.engines.batched.products import frozen_linear, is_exact
from fedplat.clients.engines.batched.structures import are_float32

Function = Callable[..., Any]
RELUS = (functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)
# The stand-in and the module's own parameters already answer these as one client's tensor would.
DESCRIPTIONS = frozenset(
    [getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_nested")]
    + [Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, torch.is_floating_point]
)
#: Each keeps or drops single elements, or else whole channels.
DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)
#: What turns a tensor's values into Python's.
PYTHON_VALUES = (Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__, Tensor.item, Tensor.tolist)


def names(text: str) -> frozenset[str]:
    """The names of torch functions, written with spaces between them."""
    return frozenset(text.split())


class NotBatchable(Exception):
    """The module did something that cannot be done for many clients at once."""


class Side:
    """Tensors that share memory in a plain loop too. `aliasing.py` keeps track of them."""

    def __init__(self, others: list[Side] | None = None, is_modules: bool = False) -> None:
        #: This side, and those with which a plain loop may or may not share its memory.
        self.all = [] if others is None else others
        self.all.append(self)
        #: Whether it is a parameter's or a buffer's, and whether another side has been changed in place.
        self.is_modules, self.is_stale = is_modules, False

    def check(self) -> None:
        if self.is_stale:
            raise NotBatchable("it changes a tensor in place, and then reads one that may or may not be a view of it")


class PerClient(Tensor):
    """Looks like one client's tensor, and holds every client's in `stack`, along a new first dimension."""

    stack: Tensor
    #: The step that made it. It is of no use in another, where other clients may be training.
    step_id: object = None
    side: Side | None = None

    def __new__(cls, stack: Tensor) -> PerClient:
        wrapper: PerClient = Tensor._make_wrapper_subclass(cls, stack.shape[1:], dtype=stack.dtype, device=stack.device)
        wrapper.stack = stack
        return wrapper

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PerClient({tuple(self.stack.shape)})"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NotBatchable(f"it calls {func} from compiled code")


@dataclass(slots=True)
class ChunkStep:
    """One step of a chunk. The module keeps its own parameters and buffers; they are looked up by identity."""

    parameters: dict[int, ChunkParameter]
    buffers: dict[int, Tensor]
    #: How many clients are still training. They are the chunk's first.
    active: int
    #: Which rows of the batch are real, as (clients, batch); None if none is padding.
    real: Tensor | None
    kernels: Kernels | None = None
    channels_last: bool = True
    #: None where a model is only scored.
    streams: Streams | None = None

    def mask(self, share: float) -> Mask:
        """The next dropout mask of each client."""
        if self.streams is None and share:
            raise NotBatchable("it drops out when it is scored")
        return NO_MASK if self.streams is None else self.streams.mask(share)

    def is_frozen(self, *values: Tensor | None) -> bool:
        """Whether all clients share these, and none of them trains."""
        return not any(isinstance(v, PerClient) or id(v) in self.parameters or id(v) in self.buffers for v in values)

    def stack_of(self, value: object) -> Tensor | None:
        """Every client's version of `value`, or None if they all share it."""
        if isinstance(value, PerClient):
            if value.side is not None:
                value.side.check()
            return value.stack
        if parameter := self.parameters.get(id(value)):
            return parameter.tensor(self.active)
        buffer = self.buffers.get(id(value))
        return None if buffer is None else buffer[: self.active]

    def stacked(self, value: Tensor) -> Tensor:
        """Every client's version of `value`, whether or not they share it."""
        stack = self.stack_of(value)
        return value.expand(self.active, *value.shape) if stack is None else stack

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """A linear layer on every client's `inputs`, which are stacked."""
        if self.is_frozen(weight, bias):
            if self.kernels and are_float32(inputs, weight, bias) and is_exact():
                return frozen_linear(self.kernels, inputs, weight.detach(), bias)
            return functional.linear(inputs, weight, bias)
        rows, own_bias = inputs.reshape(self.active, -1, inputs.shape[-1]), self.parameters.get(id(bias))
        if parameter := self.parameters.get(id(weight)):
            outputs = parameter.linear(rows.float().contiguous(), own_bias)
        else:
            stack, own_bias = self.stack_of(weight), None
            outputs = rows @ (weight if stack is None else stack).mT
        if bias is not None and own_bias is None:
            outputs = outputs + self.stacked(bias)[:, None]
        return outputs if inputs.ndim == 3 else outputs.view(*inputs.shape[:-1], -1)
