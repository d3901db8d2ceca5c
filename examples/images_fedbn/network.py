"""A small convolutional network. Under FedBN, each camera keeps its own BatchNorm layers."""

from torch import nn


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def build(classes: int) -> nn.Module:
    layers = block(3, 8), nn.MaxPool2d(2), block(8, 16), nn.MaxPool2d(4), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16 * 2 * 2, classes))
