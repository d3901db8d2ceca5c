"""Runs a forward pass for many clients by taking over each torch function that it calls.

The module's own Python runs as written, once a step. A function with a rule in `rules` is lowered by it. Any
other goes through `torch.vmap`, one call at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from fedplat.clients.engines.batched import aliasing
from fedplat.clients.engines.batched.call_trace import CallCheck
from fedplat.clients.engines.batched.client_tensor import DESCRIPTIONS, ChunkStep, NotBatchable, PerClient, names
from fedplat.clients.engines.batched.rules import RULES
from fedplat.core import seeding

# Even with no client's tensor among their arguments, each client needs its own result of these.
_RANDOM = names("rand randn randint randperm rand_like randn_like randint_like normal bernoulli multinomial dropout")
_RANDOM_FILLS = names("normal_ uniform_ bernoulli_ exponential_ random_ log_normal_")
_SEQUENCES = (tuple, list)
_WRITABLE = frozenset([torch.empty, torch.zeros, torch.ones, torch.full])


@contextmanager
def suited_to_vmap() -> Iterator[None]:
    """Attention takes its plain form, which vmap can batch. Where vmap has to loop, users are not told to report it."""
    warn = torch._C._functorch._set_vmap_fallback_warning_enabled  # type: ignore[attr-defined]
    with seeding.TURN, sdpa_kernel(SDPBackend.MATH):
        warn(False)
        try:
            yield
        finally:
            warn(True)


class BatchedMode(TorchFunctionMode):
    def __init__(self, step: ChunkStep, check: CallCheck | None = None) -> None:
        super().__init__()
        self._step, self.check = step, check
        self._step_id = object()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in DESCRIPTIONS:
            return func(*args, **kwargs)
        if not torch._C._is_fwd_grad_enabled():
            # Only the forward of an autograd.Function runs so. It would see stand-ins, and lose the gradient.
            raise NotBatchable("it uses a custom autograd.Function")
        if self.check is not None and func is not torch._C._set_grad_enabled:
            self.check.see(func, args, kwargs)
        given = []
        for value in (*args, *kwargs.values()):
            for tensor in value if isinstance(value, _SEQUENCES) else (value,):
                if isinstance(tensor, PerClient):
                    given.append(tensor)
                    if tensor.step_id not in (None, self._step_id):
                        raise NotBatchable("it keeps a tensor from one step to the next, outside its buffers")
        watched = aliasing.watched(func, given)
        result = self._lowered(func, args, kwargs)
        aliasing.note_changes(watched)
        if args and isinstance(args[0], PerClient):
            args[0].step_id = self._step_id
        for tensor in result if isinstance(result, _SEQUENCES) else (result,):
            if isinstance(tensor, PerClient):
                tensor.step_id = self._step_id
                aliasing.mark(self._step, func, args, kwargs, given, tensor)
        return result

    def _lowered(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if args and (rule := RULES.get(func)):
            result = rule(self._step, func, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if func in _WRITABLE:
            return PerClient(self._step.stacked(func(*args, **kwargs)).clone())
        return self._mapped(func, args, kwargs)

    def _mapped(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        stacks = {place: stack for place, leaf in enumerate(leaves) if (stack := self._step.stack_of(leaf)) is not None}
        if func.__name__ in _RANDOM_FILLS and 0 not in stacks:
            raise NotBatchable(f"it calls {func.__name__} on a tensor that clients would share")
        if not stacks and func.__name__ not in _RANDOM:
            return func(*args, **kwargs)
        if func.__name__ in ("__set__", "register_hook"):
            raise NotBatchable("it sets an attribute or a hook on a tensor")
        # vmap passes only tensors, so the shape of the result and its other values go around it.
        outputs: list[Any] = []
        output_structure: Any = None

        def for_one(slot: Tensor, *own: Tensor) -> tuple[Tensor, ...]:
            nonlocal outputs, output_structure
            mine = dict(zip(stacks, own, strict=True))
            my_args, my_kwargs = pytree.tree_unflatten([mine.get(i, leaf) for i, leaf in enumerate(leaves)], structure)
            outputs, output_structure = pytree.tree_flatten(func(*my_args, **my_kwargs))
            return slot, *(output for output in outputs if isinstance(output, Tensor))

        # It also needs a tensor in and a tensor out, which a random factory or an assignment would not give it.
        slots = torch.empty(self._step.active)
        results = map(PerClient, torch.vmap(for_one, randomness="different")(slots, *stacks.values())[1:])
        return pytree.tree_unflatten([next(results) if isinstance(o, Tensor) else o for o in outputs], output_structure)
