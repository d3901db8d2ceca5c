"""How a module is given a batch, and where its scores and its loss are in what it returns."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedplat.core import seeding, trees
from fedplat.core.trees import Tree
from fedplat.data.collation import LABELS, main_key
from fedplat.models.clone import copy_of
from fedplat.models.single_sample import SingleSampleMode


class WithLoss(NamedTuple):
    """The outputs of a module that works out its own loss."""

    logits: Tensor
    loss: Tensor


def _field(outputs: Any, name: str) -> Tensor | None:
    found = outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)
    return found if isinstance(found, Tensor) else None


def candidates_in(outputs: Any) -> list[Tensor]:
    """The tensors that may be its scores."""
    if isinstance(outputs, Tensor):
        return [outputs]
    if (logits := _field(outputs, "logits")) is not None:
        return [logits]
    found = trees.tensors(outputs if isinstance(outputs, Mapping | tuple | list) else getattr(outputs, "__dict__", ()))
    return [own for own in found if own.ndim and own is not _field(outputs, "loss")] or found


def scores_in(outputs: Any, place: int = 0) -> Any:
    """Its `logits`, or else the candidate at that place. `outputs` itself if it holds no tensor."""
    found = candidates_in(outputs)
    return found[min(place, len(found) - 1)] if found else outputs


def _loss_in(outputs: Any) -> Tensor | None:
    """Its `loss`, or the sum of its entries that are named as losses, or its first single number."""
    if not isinstance(outputs, Tensor) and (named := _field(outputs, "loss")) is not None:
        return named
    entries = outputs.items() if isinstance(outputs, Mapping) else enumerate(trees.tensors(outputs))
    single = {key: own for key, own in entries if isinstance(own, Tensor) and not own.ndim and own.is_floating_point()}
    losses = [own for key, own in single.items() if "loss" in str(key).lower()] or list(single.values())[:1]
    return sum(losses[1:], losses[0]) if losses else None


def total_of(outputs: Any) -> Tensor:
    """A number whose backward pass reaches all that a loss's would."""
    found = [own for own in trees.tensors(outputs) or [scores_in(outputs)] if own.requires_grad]
    total: Tensor = sum((own.sum() for own in found[1:]), (found or [scores_in(outputs)])[0].sum())
    return total


def module_loss(outputs: WithLoss, labels: Tree) -> Tensor:
    return outputs.loss


@dataclass(frozen=True)
class Call:
    """By default a dict is passed as keywords, a tuple as arguments, and anything else as it is."""

    #: The entries of a dict that are passed; None for all.
    keys: tuple[str, ...] | None = None
    #: The one entry that is passed, as the only argument.
    only: str | None = None
    #: Whether a dict or a tuple is one argument.
    is_whole: bool = False
    #: The parameter that takes the labels.
    labels_as: str | None = None
    #: Whether the module is given them only in training, since they change its scores.
    hides_labels: bool = False
    #: The key of a dict's only entry, which the data has as a bare tensor. None if it is passed as that.
    lone_key: str | None = None
    #: Which of the module's outputs are its scores.
    scores_at: int = 0
    #: Whether the module's own loss is the one to train by. It then gives `WithLoss`.
    gives_loss: bool = False
    #: Whether it gives all that the module returned, for a user's loss. Otherwise it gives the scores.
    gives_all: bool = False

    def __call__(self, module: nn.Module, inputs: Tree, labels: Tree = None) -> Any:
        keywords = {self.labels_as: labels} if self.labels_as and (module.training or not self.hides_labels) else {}
        inputs = inputs if self.lone_key is None else {self.lone_key: inputs}
        if isinstance(inputs, Tensor) or self.is_whole:
            outputs = module(inputs, **keywords)
        elif isinstance(inputs, Mapping) and self.only is not None:
            outputs = module(inputs[self.only], **keywords)
        elif isinstance(inputs, Mapping):
            outputs = module(**{key: inputs[key] for key in self.keys or inputs}, **keywords)
        else:
            outputs = module(*inputs, **keywords) if type(inputs) is tuple else module(inputs, **keywords)
        if self.gives_loss and (loss := _loss_in(outputs)) is not None:
            return WithLoss(self.scores(outputs), loss)
        return outputs if self.gives_all else self.scores(outputs)

    def scores(self, outputs: Any) -> Any:
        return scores_in(outputs, self.scores_at)

    def takes(self, key: str) -> bool:
        """Whether this entry of a dict reaches the module."""
        return key == self.only if self.only else self.keys is None or key in self.keys

    def single(self, module: nn.Module, inputs: Tree, labels: Tree, copies: int) -> Any:
        """On a batch of one sample. A module that cannot take such a batch is given two `copies` of it."""
        copies = copies if trees.has_rows(inputs, 1) else 1
        if copies > 1:
            inputs, labels = trees.mapped(lambda tensor: tensor.repeat_interleave(copies, 0), (inputs, labels))
        with SingleSampleMode(copies):
            outputs = self(module, inputs, labels)

        def one(tensor: Tensor) -> Tensor:
            if tensor.shape[:1] == (copies,):
                return tensor[:1]
            # The batch may be along dimension 1, as in a sequence. Otherwise a squeeze() has taken it.
            return tensor[:, :1] if tensor.ndim > 2 and tensor.shape[1] == copies else tensor[None]

        return trees.mapped(one, outputs)


def parameters_of(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(module.forward).parameters
    except (TypeError, ValueError):
        return {}


def _ways_in(parameters: Mapping[str, inspect.Parameter], inputs: Tree) -> Iterator[Call]:
    """The likeliest first."""
    if isinstance(inputs, Mapping):
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        required = [name for name, p in parameters.items() if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
        named = tuple(key for key in inputs if key in parameters)
        # One value for each sample, which no parameter names, may be such as its number in the data set.
        keys = tuple(k for k, v in inputs.items() if k in named or (takes_any and getattr(v, "ndim", 0) > 1))
        if keys and all(name in keys or name in LABELS for name in required):
            yield from map(Call, dict.fromkeys([tuple(inputs) if takes_any else keys, keys]))
        if (main := main_key(inputs)) is not None and not (keys and main not in keys):
            yield Call(only=main)
        yield Call(is_whole=True)
    yield Call()
    if type(inputs) is tuple:
        yield Call(is_whole=True)


def returned(call: Call, module: nn.Module, inputs: Tree, labels: Tree) -> Any:
    """All that a copy of the module returns; None if it raises."""
    try:
        with (
            seeding.seeded_module(0, "call", 0, 0, torch.device("cpu")),
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
        ):
            return replace(call, gives_loss=False, gives_all=True)(copy_of(module), *trees.cloned((inputs, labels)))
    except Exception:
        return None


def _ways(module: nn.Module, inputs: Tree, key: str | None) -> list[Call]:
    parameters = parameters_of(module)
    if key is None or not isinstance(inputs, Tensor):
        return list(_ways_in(parameters, inputs))
    by_name = [Call(lone_key=key)] * (key in list(parameters)[1:])
    return [*by_name, Call(), Call(lone_key=key), Call(lone_key=key, is_whole=True)]


def find_call(
    module: nn.Module, inputs: Tree, labels: Tree, has_loss: bool, key: str | None = None, are_inputs: bool = False
) -> tuple[Call, Any]:
    """By trial on a batch, with what the module then returned. If no way works, it is the likeliest, with None.

    With `has_loss`, the module's own loss is not wanted. `key` is that of a dict's only entry. With `are_inputs`, the
    labels may be the module's next argument.
    """
    parameters, taken = parameters_of(module), len(inputs) if type(inputs) is tuple else 1
    name = next((name for name in list(parameters)[taken:] if name in LABELS or are_inputs), None)
    needs_labels = name is not None and parameters[name].default is inspect.Parameter.empty
    ways = _ways(module, inputs, key)
    # Some take their labels as an option, and cannot do without them.
    ways = [*ways * (not needs_labels), *(replace(way, labels_as=name) for way in ways if name)]
    tried = ((way, returned(way, module, inputs, labels)) for way in ways)
    call, outputs = next((found for found in tried if found[1] is not None), (ways[0], None))
    if outputs is None:
        return call, outputs
    if name and not (call.labels_as or are_inputs) and _field(outputs, "loss") is None:
        return _offered_labels(replace(call, labels_as=name), module, inputs, labels, outputs, has_loss)
    is_lone = bool(call.labels_as) or isinstance(outputs, Tensor)
    has_own = _field(outputs, "loss") is not None or (is_lone and _loss_in(outputs) is not None)
    return replace(call, gives_loss=has_own and not has_loss), outputs


def _offered_labels(
    call: Call, module: nn.Module, inputs: Tree, labels: Tree, without: Any, has_loss: bool
) -> tuple[Call, Any]:
    """A module that can do `without` labels gets them if it makes a loss of them, or other scores, as with a margin."""
    fed, plain = returned(call, module, inputs, labels), scores_in(without)
    # If one like those of transformers raises, the check of its fit says why.
    if not has_loss and (_loss_in(fed) is not None or (fed is None and not isinstance(without, Tensor))):
        return replace(call, gives_loss=True), fed
    scores = scores_in(fed)
    are_alike = isinstance(scores, Tensor) and isinstance(plain, Tensor) and scores.shape == plain.shape
    # A parameter named y may be a second input.
    if are_alike and call.labels_as != "y" and not torch.equal(scores, plain):
        return replace(call, hides_labels=True), fed
    return replace(call, labels_as=None), without
