"""The personal recipes in plain PyTorch, which defines the right result. Only the order of samples is fedplat's."""

import copy

import numpy as np
import torch
from torch import nn

from fedplat.clients.engines.base import draw_batches
from fedplat.core.work import Work, steps_for

LR, BATCH, MU = 0.1, 4, 0.5
#: The random stream of a phase that is not sent.
UNSENT = 2**20


def normed():
    """Its head is defined first, and used last."""

    class Normed(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.body, self.norm = nn.Linear(6, 3), nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6)

        def forward(self, inputs):
            return self.head(self.norm(self.body(inputs)).tanh())

    return Normed()


def mlp():
    return nn.Sequential(nn.Linear(4, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 3))


def trained(module, state, samples, round, client, only=None, inner=0, penalty=None, optimizer=None, clip=None):
    """The state dict after an epoch from `state`, in which the parameters named in `only` train."""
    (own := copy.deepcopy(module)).load_state_dict(state)
    inputs, labels = samples
    chosen = {name: value for name, value in own.named_parameters() if only is None or name in only}
    stepper = (optimizer or torch.optim.SGD)(chosen.values(), LR)
    work = Work(round, client, len(labels), min(BATCH, len(labels)), steps_for(1, len(labels), BATCH), LR, inner)
    batches = draw_batches(0, [work], [np.arange(len(labels))])
    for rows, size in zip(batches.rows[:, 0], batches.counts[:, 0], strict=True):
        own.zero_grad()
        loss = nn.functional.cross_entropy(own(inputs[rows[:size]]), labels[rows[:size]])
        (loss + penalty(chosen) if penalty else loss).backward()
        if clip:
            nn.utils.clip_grad_norm_(chosen.values(), clip)
        stepper.step()
    return own.state_dict()


def distance(weights, anchor):
    return sum((weights[name] - anchor[name]).square().sum() for name in weights if name in anchor)


def plain_loop(recipe, module, clients, cohorts, local=(), **options):
    """The global model and each client's own, after a round for each of `cohorts`. `local` names layers."""
    first, sizes = copy.deepcopy(module.state_dict()), [len(labels) for _, labels in clients]
    names = {name for name in first if name.rpartition(".")[0] in local}
    shared, kept, personal = {name: first[name] for name in first.keys() - names}, {}, {}
    parameters = [name for name, _ in module.named_parameters() if name in shared]
    h, mean_h = [dict.fromkeys(parameters, 0.0) for _ in clients], dict.fromkeys(parameters, 0.0)

    def train(client, round, state, **more):
        return trained(module, first | state, clients[client], round, client, **options | more)

    def local_of(state):
        return {name: state[name] for name in names}

    for round, cohort in enumerate(cohorts, 1):
        ends = {}
        for c in cohort:
            start, more = shared | kept.get(c, {}), {}

            def pull(weights, anchor=shared):
                return MU / 2 * distance(weights, anchor)

            if recipe == "fedrep":
                start, more = shared | local_of(train(c, round, start, only=names, inner=UNSENT)), {"only": shared}
            elif recipe == "ditto":
                personal[c] = train(c, round, personal.get(c, start), inner=UNSENT, penalty=pull)
            elif recipe == "fedprox":
                more = {"penalty": pull}
            elif recipe == "feddyn":
                more = {"penalty": lambda w, own=h[c], pull=pull: pull(w) - sum((own[n] * w[n]).sum() for n in own)}
            ends[c] = train(c, round, start, **more)
            kept[c] = local_of(ends[c])
        total = sum(sizes[c] for c in cohort)
        mean = {name: sum(ends[c][name].double() * sizes[c] / total for c in cohort) for name in shared}
        for name in parameters if recipe == "feddyn" else ():
            for c in cohort:
                h[c][name] = h[c][name] - MU * (ends[c][name] - shared[name])
                mean_h[name] = mean_h[name] - MU * (ends[c][name] - shared[name]) * sizes[c] / sum(sizes)
            mean[name] = mean[name] - mean_h[name] / MU
        shared = {n: (v if first[n].is_floating_point() else v.round()).to(first[n]) for n, v in mean.items()}

    models = []
    for c in range(len(clients)):
        if names and c not in kept:
            kept[c] = local_of(train(c, len(cohorts), shared, only=names, inner=UNSENT))
        own = personal.get(c, first | shared | kept.get(c, {}))
        models.append(train(c, len(cohorts), own, inner=UNSENT) if recipe == "finetune" else own)
    return first | shared, models


def assert_as_plain_loop(run, recipe, module, clients, local=(), models=None, **options):
    used = [task for task in run.tasks() if task["outcome"] == "aggregated"]
    cohorts = [[task["client"] for task in used if task["round"] == line["round"]] for line in run.rounds]
    shared, own = plain_loop(recipe, module, clients, cohorts, local, **options)
    found = models or [run.state_dict(client=client) for client in range(len(clients))]
    torch.testing.assert_close([run.state_dict(), *found], list(map(dict, [shared, *own])), rtol=1e-3, atol=3e-5)
    return cohorts
