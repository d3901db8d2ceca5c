"""pfl-research, in one process: tensors in memory, no validation cohort, and no metrics after the first round."""

from __future__ import annotations

import os

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.pytorch import PyTorchTensorDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn
from torch.nn import functional

from peers.workload import Stopwatch, Timed, Workload


class _WithLoss(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.network(inputs), labels.long())

    @torch.no_grad()
    def metrics(self, inputs: Tensor, labels: Tensor) -> dict[str, Weighted]:
        return {"loss": Weighted(self.loss(inputs, labels).item(), 1)}


class _Laps(TrainingProcessCallback):
    def __init__(self) -> None:
        self.watch = Stopwatch()

    def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
        self.watch.lap()
        return False, Metrics()


def run(workload: Workload) -> Timed:
    os.environ["PFL_PYTORCH_DEVICE"] = str(workload.device)
    # pfl draws its cohorts from NumPy's global generator.
    np.random.seed(workload.seed)  # noqa: NPY002
    module, laps = _WithLoss(workload.model()), _Laps()
    users = [PyTorchTensorDataset(shard, user_id=str(user)) for user, shard in enumerate(workload.shards)]
    data = FederatedDataset(users.__getitem__, get_user_sampler("random", list(range(len(users)))))
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=workload.rounds,
            evaluation_frequency=workload.rounds + 1,
            train_cohort_size=workload.cohort,
            val_cohort_size=None,
        ),
        SimulatedBackend(data, None, [WeightByDatapoints()]),
        PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), lr=1.0)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=workload.lr, local_batch_size=workload.batch),
        NNEvalHyperParams(local_batch_size=None),
        [laps],
        send_metrics_to_platform=False,
    )
    return Timed(laps.watch.round_s, workload.accuracy(module.network))
