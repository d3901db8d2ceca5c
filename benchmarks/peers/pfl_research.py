"""pfl-research, in one process: tensors in memory, no validation cohort, and no metrics after the first round."""

from __future__ import annotations

import copy
import itertools
import os

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.pytorch import PyTorchTensorDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn
from torch.nn import functional

from peers.job import Job, Stopwatch, Timed, averaged


class _WithLoss(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.network(inputs), labels.long())

    @torch.no_grad()
    def metrics(self, inputs: Tensor, labels: Tensor) -> dict[str, Weighted]:
        loss = self.eval().loss(inputs, labels).item()
        self.train()
        return {"loss": Weighted(loss, 1)}


class _Laps(TrainingProcessCallback):
    def __init__(self) -> None:
        self.watch = Stopwatch()

    def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
        self.watch.lap()
        return False, Metrics()


def run(job: Job) -> Timed:
    os.environ["PFL_PYTORCH_DEVICE"] = str(job.shards[0][1].device)
    torch.manual_seed(job.seed)
    module, laps = _WithLoss(copy.deepcopy(job.model)).train(), _Laps()
    model = PyTorchModel(module, job.optimizer, torch.optim.SGD(averaged(module), lr=1.0))
    # pfl averages only parameters, and would pass BatchNorm's statistics from one client to the next.
    model.variable_map.update({name: own for name, own in module.named_buffers() if own.is_floating_point()})
    users = [PyTorchTensorDataset(shard, user_id=str(user)) for user, shard in enumerate(job.shards)]
    # pfl's own random sampler may put a client in a cohort twice.
    chosen = itertools.cycle(itertools.chain.from_iterable(job.cohorts()))
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=job.rounds,
            evaluation_frequency=job.rounds + 1,
            train_cohort_size=job.cohort,
            val_cohort_size=None,
        ),
        SimulatedBackend(FederatedDataset(users.__getitem__, chosen.__next__), None, [WeightByDatapoints()]),
        model,
        NNTrainHyperParams(
            local_num_epochs=1,
            local_learning_rate=job.optimizer_options["lr"],
            local_batch_size=job.batch,
            local_max_grad_norm=job.clip_norm,
        ),
        NNEvalHyperParams(local_batch_size=None),
        [laps],
        send_metrics_to_platform=False,
    )
    return Timed(laps.watch.round_s, module.network.state_dict())
