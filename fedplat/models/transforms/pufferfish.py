"""Pufferfish (Wang, Agarwal and Papailiopoulos, MLSys 2021).

Ours: the server takes the one SVD, since clients' own factors would differ by a rotation.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import Field

from fedplat.core.errors import InputError
from fedplat.core.settings import SentToClients
from fedplat.models.transforms.base import Reshaped, Transform

if TYPE_CHECKING:
    from torch import nn

    from fedplat.data.federated import Samples
    from fedplat.models.evaluation import Evaluator


class Pufferfish(Transform):
    """After Pufferfish: following a warm-up, linear and convolutional layers become two thin factors each."""

    kind: str = "pufferfish"
    warmup: int | None = Field(None, ge=0, description="rounds at full rank; none: a quarter of `rounds`")
    rank_ratio: SentToClients[float] = Field(
        0.25, gt=0, le=1, description="a layer's rank, over the smaller side of its weight matrix"
    )
    keep_first: SentToClients[int] = Field(
        0, ge=0, description="early layers that stay at full rank, as the classifier always does"
    )

    needs_one_model: ClassVar[bool] = True

    def for_run(self, rounds: int) -> Self:
        return self.model_copy(update={"warmup": rounds // 4}) if self.warmup is None else self

    def reshaped(self, module: nn.Module, examples: Samples, evaluator: Evaluator) -> Reshaped:
        from fedplat.models.checks import check_fit, trial_batch
        from fedplat.models.clone import copy_of
        from fedplat.models.transforms import low_rank

        if evaluator.original is not None:
            raise InputError(
                "strategy.transform: pufferfish replaces layers that task.loss or task.metrics reads. Write the "
                "penalty as a fedplat.parts.Objective, which is given the parameters by name."
            )
        inputs, labels = trial_batch(examples)
        run = partial(evaluator.criterion.call, inputs=inputs, labels=labels)
        ranks = low_rank.choose_ranks(copy_of(module), run, self.rank_ratio, self.keep_first)
        if any(".lora_" in name for name in ranks):
            raise InputError("strategy.transform: pufferfish would factorise a LoRA adapter, which is factors already.")
        if not ranks:
            raise InputError(
                "strategy.transform: pufferfish finds no layer that it can shrink. It takes trainable linear and "
                "convolutional layers other than the classifier. Lower rank_ratio or keep_first, or use a deeper model."
            )
        low_rank.factorise(factorised := copy_of(module), ranks)
        try:
            check_fit(factorised, examples, evaluator.criterion)
        except InputError as error:
            raise InputError(f"strategy.transform: with {', '.join(ranks)} factorised, this fails: {error}") from error
        from_whole = partial(low_rank.split_weights, ranks=ranks)
        return Reshaped("factorised", self.warmup or 0, factorised, from_whole, low_rank.whole_state, {"ranks": ranks})
