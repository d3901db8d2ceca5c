"""SCAFFOLD (Karimireddy et al., 2020). The server's control variate c is the mean of the clients' c_i, by samples."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from fedplat.clients.algorithms.base import Algorithm, Finish, Start
from fedplat.core.work import Work, effective_steps

if TYPE_CHECKING:
    from torch import Tensor


class Scaffold(Algorithm):
    """SCAFFOLD: adds c - c_i to the gradient, where c_i is the client's last mean gradient and c everyone's mean."""

    kind: str = "scaffold"
    # The mean gradient is worked out from the length of SGD's steps.
    needs_sgd: ClassVar[bool] = True

    def extras(self, size: int) -> Mapping[str, Tensor]:
        import torch

        return {"control": torch.zeros(size, dtype=torch.float32)}

    def offset(self, start: Start) -> Tensor:
        return start.extras["control"] - start.kept.get("variate", 0.0)

    def finish(self, start: Start, delta: Tensor, work: Work) -> Finish:
        # The mean corrected gradient is -delta / (lr x steps). Less the offset, that is the new c_i.
        mean = -delta / (work.lr * effective_steps(work.steps, start.train.momentum) or 1.0)
        change = mean - start.extras["control"]
        return Finish(delta, keep={"variate": change + start.kept.get("variate", 0.0)}, extras={"control": change})

    def merge(self, extras: Mapping[str, Tensor], mean: Mapping[str, Tensor], share: float) -> Mapping[str, Tensor]:
        return {"control": extras["control"] + share * mean["control"]}
