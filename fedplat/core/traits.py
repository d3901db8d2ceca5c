"""What a part of a strategy says about itself, so that `config.compatibility` can refuse what does not go together."""

from __future__ import annotations

from collections.abc import Iterable
from typing import ClassVar, Self

from fedplat.core.settings import Part


class StrategyPart(Part):
    """The base of every part of a strategy. A subclass overrides the traits that are true of it."""

    #: Clients remember something of it from one task to the next.
    keeps_state: ClassVar[bool] = False
    #: It works on a cohort that is sent its tasks together, which an asynchronous schedule does not have.
    needs_cohort: ClassVar[bool] = False
    #: It does not work if each cluster has a model of its own.
    needs_one_model: ClassVar[bool] = False
    #: It does not work if edges stand between the server and the clients.
    needs_one_server: ClassVar[bool] = False
    #: It does not work if some clients train a narrow model.
    needs_whole_model: ClassVar[bool] = False
    #: It weighs clients in its own way, whatever weights a selector gives them.
    weighs_clients: ClassVar[bool] = False
    #: It looks at single clients' updates, losses or labels, which secure aggregation hides.
    needs_single_updates: ClassVar[bool] = False
    #: It gives clients different rates, or weighs them by anything but their samples.
    sets_shares: ClassVar[bool] = False
    #: Its effect on the clock depends on what training gives, so a dry run cannot have it.
    needs_training: ClassVar[bool] = False
    #: Clients must train by SGD.
    needs_sgd: ClassVar[bool] = False
    #: It has nothing to do unless some layers are local.
    needs_local_layers: ClassVar[bool] = False
    #: It sends nothing but the update, and lets no client change another's. Differential privacy relies on that.
    dp_safe: ClassVar[bool] = False

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            raise AttributeError(
                f"a part is immutable, so self.{name} cannot be set. A server part keeps its state in context.state, "
                "a codec in context.memory, and a client algorithm in Finish.keep"
            )
        super().__setattr__(name, value)

    def for_run(self, rounds: int) -> Self:
        """With the settings filled in that follow from a run's length, so that extending the run keeps them."""
        return self

    def beside(self, parts: Iterable[StrategyPart]) -> Self:
        """With the settings filled in that follow from the traits of the strategy's other parts."""
        return self
