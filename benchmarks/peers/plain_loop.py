"""The baseline: FedAvg as one writes it by hand in PyTorch, with no framework, clock or records."""

from __future__ import annotations

import torch
from torch.nn import functional

from peers.workload import Stopwatch, Timed, Workload


class PlainLoop:
    """Everything that can be done once is: the data is float tensors in memory, and one model is reused."""

    def __init__(self, workload: Workload) -> None:
        self.model, self._local = workload.model(), workload.model()
        self._optimizer = torch.optim.SGD(self._local.parameters(), lr=workload.lr)
        self._shards, self._cohort, self._batch = workload.shards, workload.cohort, workload.batch
        self._generator = torch.Generator().manual_seed(workload.seed)

    def run_round(self) -> None:
        shared, own = list(self.model.parameters()), list(self._local.parameters())
        sums, samples = [torch.zeros_like(parameter) for parameter in shared], 0
        for client in torch.randperm(len(self._shards), generator=self._generator)[: self._cohort].tolist():
            with torch.no_grad():
                for parameter, value in zip(own, shared, strict=True):
                    parameter.copy_(value)
            inputs, labels = self._shards[client]
            order = torch.randperm(len(labels), generator=self._generator)
            for x, y in zip(inputs[order].split(self._batch), labels[order].split(self._batch), strict=True):
                self._optimizer.zero_grad()
                functional.cross_entropy(self._local(x), y).backward()
                self._optimizer.step()
            with torch.no_grad():
                for total, parameter in zip(sums, own, strict=True):
                    total.add_(parameter, alpha=len(labels))
            samples += len(labels)
        with torch.no_grad():
            for parameter, total in zip(shared, sums, strict=True):
                parameter.copy_(total / samples)


def run(workload: Workload) -> Timed:
    loop, watch = PlainLoop(workload), Stopwatch()
    for _ in range(workload.rounds):
        loop.run_round()
        watch.lap()
    return Timed(watch.round_s, workload.accuracy(loop.model))
