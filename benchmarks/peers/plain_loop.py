"""The baseline: FedAvg as one writes it by hand in PyTorch, with no framework, clock or records.

Everything that can be done once is: the data is tensors in memory, and one model is reused.
"""

from __future__ import annotations

import torch

from peers.client import Client
from peers.job import Job, Stopwatch, Timed, averaged


def run(job: Job) -> Timed:
    torch.manual_seed(job.seed)
    client, watch = Client(job), Stopwatch()
    own = [tensor.detach() for tensor in averaged(client.model)]
    shared = [tensor.clone() for tensor in own]
    for cohort in job.cohorts():
        sums, samples = [torch.zeros_like(tensor) for tensor in shared], 0
        for number in cohort:
            torch._foreach_copy_(own, shared)
            count = client.train(number)
            torch._foreach_add_(sums, own, alpha=count)
            samples += count
        torch._foreach_div_(sums, samples)
        shared = sums
        watch.lap()
    torch._foreach_copy_(own, shared)
    return Timed(watch.round_s, client.model.state_dict())
