"""A client's task in plain PyTorch, for the peers that leave local training to their user."""

from __future__ import annotations

import copy
import statistics
import time
from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional

from peers.job import Job

#: PyTorch's three implementations of an optimiser. They give the same step, within rounding.
OPTIMIZER_FORMS = {"single": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
_TRIALS = 7


class Client:
    """One model and one optimiser, which serve task after task."""

    def __init__(self, job: Job) -> None:
        self.model, self._job = copy.deepcopy(job.model).train(), job
        self._optimizer = job.optimizer(self.model.parameters())

    def train(self, client: int) -> int:
        """Trains `model` in place with a fresh optimiser, and returns the number of samples."""
        inputs, labels = self._job.shards[client]
        order, batch = torch.randperm(len(labels)), self._job.batch
        self._optimizer.state.clear()
        for x, y in zip(inputs[order].split(batch), labels[order].split(batch), strict=True):
            self._optimizer.zero_grad()
            functional.cross_entropy(self.model(x), y).backward()
            if self._job.clip_norm:
                nn.utils.clip_grad_norm_(self._optimizer.param_groups[0]["params"], self._job.clip_norm)
            self._optimizer.step()
        return len(labels)


def with_optimizer_form(job: Job, form: str) -> Job:
    return replace(job, optimizer_options=job.optimizer_options | OPTIMIZER_FORMS[form])


def quickest_optimizer_form(job: Job) -> str:
    """Each form takes a task's steps on this model's parameters, in turns."""
    parameters = [p.detach().clone().requires_grad_() for p in job.model.parameters() if p.requires_grad]
    for parameter in parameters:
        parameter.grad = torch.full_like(parameter, 1e-3)
    steps = -(-len(job.shards[0][1]) // job.batch)

    def task_s(form: str) -> float:
        optimizer, began = job.optimizer(parameters, **OPTIMIZER_FORMS[form]), time.perf_counter()
        for _ in range(steps):
            optimizer.step()
        # Reading a value waits for a GPU.
        parameters[-1].flatten()[0].item()
        return time.perf_counter() - began

    trials = [{form: task_s(form) for form in OPTIMIZER_FORMS} for _ in range(_TRIALS)]
    return min(OPTIMIZER_FORMS, key=lambda form: statistics.median(trial[form] for trial in trials))
