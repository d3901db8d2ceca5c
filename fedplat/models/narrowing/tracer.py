"""Follows the channels through a module's forward pass, with a rule for each torch call."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils import parametrize

from fedplat.models.narrowing import layer_rules, reshape_rules, tensor_rules
from fedplat.models.narrowing.axes import Axis, whole
from fedplat.models.narrowing.refusal import CannotNarrow, named
from fedplat.models.narrowing.trace import Obstacle, Trace
from fedplat.models.narrowing.watching import Operation, Run

_RULES = layer_rules.RULES | reshape_rules.RULES | tensor_rules.RULES
#: They take a tensor's values out of torch, where a later layer may get them unseen.
_ESCAPES = ("numpy", "array", "tolist")


@dataclass(frozen=True)
class Step:
    """A call that returned a tensor with these axes."""

    name: str
    axes: list[Axis]


class Tracer(Trace):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.steps: list[Step] = []
        #: The obstacles on the way to each tensor, by its id.
        self._behind: dict[int, set[Obstacle]] = {}
        #: The ids of the parameters, and of what is made from them alone.
        self._raw = {id(own) for own in module.parameters()}

    def see(self, operation: Operation) -> None:
        if not (operation.outputs or operation.name in ("setitem", *_ESCAPES)):
            return
        self.passed = {obstacle for own in operation.inputs for obstacle in self._behind.get(id(own), ())}
        found = self._by_rule(operation) if operation.outputs else None
        found = self._unknown(operation) if found is None else found
        is_raw = not operation.name.startswith("new") and {id(own) in self._raw for own in operation.inputs} == {True}
        for own, axes in zip(operation.outputs, found, strict=True):
            self.assign(own, axes)
            if is_raw:
                self._raw.add(id(own))
        for own in operation.outputs or operation.inputs[:1]:
            self._behind[id(own)] = self.passed
        if found:
            self.steps.append(Step(operation.name, found[0]))

    def _by_rule(self, operation: Operation) -> list[list[Axis]] | None:
        rule = _RULES.get(operation.name)
        if rule is None and tensor_rules.is_pointwise(operation.name):
            rule = tensor_rules.pointwise
        # A call that changed a tensor's shape in place has left its axes out of date.
        if rule is None or any([axis.size for axis in self.axes(own)] != list(own.shape) for own in operation.inputs):
            return None
        return rule(self, operation)

    def _unknown(self, operation: Operation) -> list[list[Axis]]:
        if any(id(own) in self._raw and own.numel() > 1 for own in operation.inputs):
            raise CannotNarrow(f"{self.place} uses a parameter in {operation.name}, whose channels cannot be followed")
        why = f"passes its channels to {operation.name}, where they cannot be followed"
        why = "assigns to a slice of a tensor" if operation.name == "setitem" else why
        self.block([axis for own in operation.inputs for axis in self.axes(own)], why)
        if operation.name in _ESCAPES:
            self.mark_hidden()
        return [whole(own.shape) for own in operation.outputs]


def _check_layers(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        hooks = [type(hook).__module__ for hook in layer._forward_pre_hooks.values()]
        if isinstance(layer, nn.MultiheadAttention):
            raise CannotNarrow(f"{named(name, layer)} is attention, whose heads cannot be narrowed")
        if isinstance(layer, torch.jit.ScriptModule):
            raise CannotNarrow(f"{named(name, layer)} is TorchScript, whose channels cannot be followed")
        if parametrize.is_parametrized(layer) or any(hook.startswith("torch.nn.utils.") for hook in hooks):
            raise CannotNarrow(f"{named(name, layer)} has a parametrisation, such as weight_norm or pruning")


def traced(module: nn.Module, run: Run) -> Tracer:
    """Runs `module` in both modes, since some layers may serve only one of them."""
    _check_layers(module)
    tracer = Tracer(module)
    for training in (False, True):
        outputs = tracer.outputs(run, training=training, when="while its channels are followed")
        tracer.returned += [axis for own in outputs for axis in tracer.axes(own)]
    for axis in tracer.returned:
        axis.keep_whole()
    return tracer
