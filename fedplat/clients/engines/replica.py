"""A working copy of a run's module, with the loss and the metrics that go with it."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor, nn

from fedplat.clients.engines.base import LocalTraining
from fedplat.core.weights import Weights, assign
from fedplat.models.clone import attributes, copy_of, is_stock
from fedplat.models.evaluation import Evaluator

#: Beside scoring with a larger module, copying it takes little time, and keeping the copy much memory.
_MOST_KEPT_VALUES = 2**23


class Replica:
    """For training. Each task finds the module's Python attributes as they were built, and not as another left them."""

    def __init__(self, local: LocalTraining) -> None:
        self._local, self._is_stock = local, is_stock(local.module)
        self._copy()

    def _copy(self) -> None:
        self.module = copy_of(self._local.module, self._local.device)
        self._built = None if self._is_stock else attributes(self.module)
        named, layout = dict(self.module.named_parameters()), self._local.layout
        self.parameters = {name: named[name] for name in (*layout.shapes, *layout.local) if name in named}
        self._frozen = frozenset[str]()
        self.criterion = self._local.evaluator.bound_to(self.module, self._local.device).criterion

    def renew(self, frozen: frozenset[str] = frozenset()) -> None:
        """Call it before each task. It may replace `module`, `parameters` and `criterion`."""
        # An algorithm's own steps may do anything to the module.
        if self._local.algorithm.defines("train") or (
            self._built is not None and attributes(self.module) != self._built
        ):
            self._copy()
        elif self.criterion.own_loss is not self._local.evaluator.criterion.own_loss:
            # A bound loss holds the values that the user's variables had, and a callback may have changed those.
            self.criterion = self._local.evaluator.bound_to(self.module, self._local.device).criterion
        for name in frozen ^ self._frozen:
            self.parameters[name].requires_grad_(name not in frozen)
        self._frozen = frozen

    @property
    def trains(self) -> bool:
        """Whether any parameter does. A phase may have only buffers to bring up to date."""
        return len(self._frozen) < len(self.parameters)


class Scorer:
    """For evaluation. It does what a user does with the saved model: load the weights, and then call eval()."""

    def __init__(self, local: LocalTraining) -> None:
        self._local = local
        # A user's eval() or forward may work something out from the weights and keep it, so that copy serves once.
        is_kept = is_stock(local.module) and local.layout.size <= _MOST_KEPT_VALUES
        self._stock = copy_of(local.module, local.device, training=False) if is_kept else None

    def loaded(self, weights: Weights) -> nn.Module:
        """The module with these weights, before any eval() of the user's."""
        module = self._stock if self._stock is not None else copy_of(self._local.module, self._local.device)
        self._local.layout.write(module, weights)
        return module

    def ready(self, weights: Weights, own: Mapping[str, Tensor] | None = None) -> tuple[nn.Module, Evaluator]:
        """`own` has the tensors in which a client's model differs."""
        assign(module := self.loaded(weights), own or {})
        module.train(False)
        return module, self._local.evaluator.bound_to(module, self._local.device)
