"""What a transform is. It makes a variant of the model, which takes the place of the whole one in a later round."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from fedplat.core.traits import StrategyPart

if TYPE_CHECKING:
    from torch import Tensor, nn

    from fedplat.data.federated import Samples
    from fedplat.models.evaluation import Evaluator


@dataclass(frozen=True)
class Reshaped:
    #: It names the variant in messages and in setup.json.
    name: str
    #: The last round of the whole model.
    after_round: int
    #: Its weights mean nothing until then.
    module: nn.Module
    #: Gives its tensors from the whole model's, by name.
    from_whole: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]
    #: Given a copy of `module`, a state dict that the user's own module loads.
    to_whole: Callable[[nn.Module], Mapping[str, Any]]
    #: What setup.json says of it.
    facts: dict[str, Any]


class Narrowing(NamedTuple):
    """Narrow models that clients train beside the whole one."""

    #: From the widest down.
    widths: Sequence[float]
    is_rolling: bool
    #: A layer with a share r of its inputs has its weights scaled by r ^ -this.
    scaling: float
    #: Whether a run that cannot have them is refused.
    required: bool


class Transform(StrategyPart):
    dp_safe: ClassVar[bool] = True

    @property
    def narrowing(self) -> Narrowing | None:
        return None

    def reshaped(self, module: nn.Module, examples: Samples, evaluator: Evaluator) -> Reshaped | None:
        """The variant of `module`, which is left as it is. Raises InputError if it cannot have one."""
        return None


class NoTransform(Transform):
    """The model keeps its shape."""

    kind: str = "none"
