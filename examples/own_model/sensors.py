"""Data, a model, a loss and a metric, all the user's own."""

import torch
from torch import nn


def readings(count):
    inputs = torch.rand(count, 3) * 2 - 1
    noise = 0.05 + 0.3 * inputs[:, 2].abs()
    return inputs, inputs[:, 0] * inputs[:, 1] + inputs[:, 0] + noise * torch.randn(count)


def load(clients):
    return {"clients": (readings(100) for _ in range(clients)), "test": readings(1000)}


class Net(nn.Module):
    """Gives a mean, and the logarithm of a deviation."""

    def __init__(self, input_shape, width=32):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(input_shape[0], width), nn.Tanh(), nn.Linear(width, 2))

    def forward(self, inputs):
        return self.body(inputs)


def gaussian_loss(outputs, labels):
    mean, log_deviation = outputs.unbind(1)
    return log_deviation + ((labels[:, 0] - mean) / log_deviation.exp()).square() / 2


def coverage(outputs, labels):
    """The share of labels within two deviations, which should be near 0.95."""
    return ((labels[:, 0] - outputs[:, 0]).abs() < 2 * outputs[:, 1].exp()).float().mean()
