"""Runs a private copy of a module, and sees each torch call that it makes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedplat.core import seeding, trees
from fedplat.core.errors import describe
from fedplat.models.narrowing.refusal import CannotNarrow, named

#: Passes a trial batch through a module, and gives its outputs.
Run = Callable[[nn.Module], object]


@dataclass(frozen=True)
class Operation:
    """A torch call that has been made."""

    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    #: The tensors among its arguments, and among its results.
    inputs: list[Tensor]
    outputs: list[Tensor]

    def argument(self, place: int, *names: str, default: Any = None) -> Any:
        if place < len(self.args):
            return self.args[place]
        return next((self.kwargs[name] for name in names if name in self.kwargs), default)


def _name_of(function: Any) -> str:
    """It is the same for a function, its method, its operator and its form in place."""
    name: str = getattr(function, "__name__", "")
    return (getattr(function.__self__, "__name__", name) if name == "__get__" else name).strip("_")


class Watcher(TorchFunctionMode):
    """Dropout and noise are turned off, since their draws would not follow the channels."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        #: The layers that are running, with their names. The innermost is last.
        self.layers = [("", module)]
        #: Whether an error came from within a torch call, and not from the module's own Python.
        self.is_in_call = False

    @property
    def place(self) -> str:
        return named(*self.layers[-1])

    def see(self, operation: Operation) -> None:
        """It is called after each torch call."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        if "dropout" in name and args:
            return args[0]
        self.is_in_call = True
        result = func(*args, **kwargs)
        self.is_in_call = False
        if name in ("randn_like", "rand_like"):
            result.detach().fill_(0.5)
        self.see(Operation(name, args, kwargs, trees.tensors((args, kwargs)), trees.tensors(result)))
        return result

    def _enter(self, name: str, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        self.layers.append((name, layer))
        # A module may change its inputs in place, and every trial needs the same ones.
        if layer is self.module and len(self.layers) == 2:
            return trees.cloned((args, kwargs))
        return None

    def _leave(self, *_: object) -> None:
        self.layers.pop()

    def outputs(self, run: Run, *, training: bool, when: str) -> list[Tensor]:
        """The tensors that the module returns. `when` says, for an error, what was being tried."""
        self.module.train(training)
        hooks = []
        for name, layer in self.module.named_modules():
            hooks.append(layer.register_forward_pre_hook(partial(self._enter, name), prepend=True, with_kwargs=True))
            hooks.append(layer.register_forward_hook(self._leave))
        try:
            with (
                seeding.seeded_module(0, "narrowing", 0, 0, torch.device("cpu")),
                torch.no_grad(),
                warnings.catch_warnings(action="ignore"),
                self,
            ):
                outputs = run(self.module)
        except CannotNarrow:
            raise
        except Exception as error:
            raise CannotNarrow(f"{self.place} fails {when}, with {describe(error).rstrip('.')}") from error
        finally:
            for hook in hooks:
                hook.remove()
        # An object such as a dataclass has its tensors as attributes.
        return trees.tensors(
            [own if trees.is_tensor(own) else getattr(own, "__dict__", ()) for own in trees.leaves(outputs)]
        )
