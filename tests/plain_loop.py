"""FedAvg in plain PyTorch, which defines the right result. Only the order of samples is fedplat's."""

import copy

import numpy as np
import torch

from fedplat.clients.engines.base import draw_batches
from fedplat.core.work import Work, steps_for


def fedavg(module, clients, loss_of, **loop):
    """Each client trains a copy of the global model. `loss_of(copy)` gives the loss for that copy."""

    def batch_loss(own, client, rows):
        inputs, labels = clients[client]
        return loss_of(own)(own(inputs[rows]), labels[rows])

    return over_batches(module, [len(labels) for _, labels in clients], batch_loss, **loop)


def over_batches(module, sizes, batch_loss, rounds=2, batch_size=4, epochs=1, lr=0.1):
    """`batch_loss(copy, client, rows)` does the forward pass."""
    module, total = copy.deepcopy(module), sum(sizes)
    for round in range(1, rounds + 1):
        mean = {}
        for client, count in enumerate(sizes):
            own = copy.deepcopy(module)
            optimizer = torch.optim.SGD([p for p in own.parameters() if p.requires_grad], lr)
            work = Work(round, client, count, min(batch_size, count), steps_for(epochs, count, batch_size), lr)
            batches = draw_batches(0, [work], [np.arange(count)])
            for rows, size in zip(batches.rows[:, 0], batches.counts[:, 0], strict=True):
                optimizer.zero_grad()
                batch_loss(own, client, rows[:size]).mean().backward()
                optimizer.step()
            for name, value in own.state_dict().items():
                mean[name] = mean.get(name, 0) + value.double() * count / total
        module.load_state_dict(
            {n: v if module.state_dict()[n].is_floating_point() else v.round() for n, v in mean.items()}
        )
    return module.state_dict()


def assert_as_plain_loop(simulate, module, clients, loss_of=None, overrides=None, **loop):
    """Returns the run, in which the loss reads the user's own `module`."""
    loop = {"rounds": 2, "batch_size": 4, "epochs": 1, "lr": 0.1} | loop
    expected = fedavg(module, clients, loss_of or (lambda own: torch.nn.functional.cross_entropy), **loop)
    settings = {"rounds": loop.pop("rounds"), "clients_per_round": len(clients), "train": loop}
    before = copy.deepcopy(module.state_dict())
    run = simulate(
        settings | {"task.loss": loss_of(module) if loss_of else "none"} | (overrides or {}), model=module, data=clients
    )
    torch.testing.assert_close(run.state_dict(), dict(expected), rtol=1e-3, atol=2e-5)
    assert any((expected[name] - before[name]).abs().max() > 1e-3 for name in before)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in module.parameters())
    return run
