"""Made-up scans with a disc and a square in each, and a small U-Net that marks their pixels."""

import torch
from torch import nn
from torch.nn import functional

SIDE = 24


def scans(count, noise):
    rows, columns = torch.meshgrid(torch.arange(SIDE), torch.arange(SIDE), indexing="ij")
    y, x = torch.randint(4, SIDE - 4, (2, 2, count, 1, 1))
    masks = ((rows - y[0]) ** 2 + (columns - x[0]) ** 2 <= 16).long()
    masks[((rows - y[1]).abs() <= 3) & ((columns - x[1]).abs() <= 3)] = 2
    images = torch.tensor([0.0, 1.0, -1.0])[masks] + noise * torch.randn(count, SIDE, SIDE)
    return images[:, None], masks


def load():
    """Each hospital's scanner is noisier than the last one's."""
    clients = [scans(40, noise) for noise in (0.4, 0.6, 0.8, 1.0)]
    return {"clients": clients, "test": scans(50, 0.7), "classes": ["background", "disc", "square"]}


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.down, self.bottom, self.up = block(1, 8), block(8, 16), block(16 + 8, 8)
        self.head = nn.Conv2d(8, classes, 1)

    def forward(self, images):
        near = self.down(images)
        far = functional.interpolate(self.bottom(functional.max_pool2d(near, 2)), scale_factor=2)
        return self.head(self.up(torch.cat([near, far], 1)))
