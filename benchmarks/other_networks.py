"""Networks that the engine was not tuned on, written as a user would."""

from torch import Tensor, nn
from torch.nn import functional


class Padded(nn.Module):
    """Three padded 3x3 convolutions, each with a ReLU and a max-pooling."""

    def __init__(self) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv2d(*sizes, 3, padding=1) for sizes in ((1, 8), (8, 12), (12, 20)))
        self.head = nn.Linear(20 * 3 * 3, 10)

    def forward(self, images: Tensor) -> Tensor:
        for convolution in self.convolutions:
            images = functional.max_pool2d(functional.relu(convolution(images)), 2)
        return self.head(images.view(len(images), -1))


class Residual(nn.Module):
    """Strided convolutions, GroupNorm, and a block that is used twice with a residual link."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 8, 4, 2, 1), nn.Conv2d(8, 12, 3, 2, 1)
        self.block = nn.Sequential(nn.Conv2d(12, 12, 3, padding=1), nn.GroupNorm(3, 12), nn.ReLU())
        self.head = nn.Linear(12 * 7 * 7, 10)

    def forward(self, images: Tensor) -> Tensor:
        values = self.second(self.first(images).relu()).relu()
        for _ in range(2):
            values = values + self.block(values)
        return self.head(values.flatten(1))


def wide() -> nn.Module:
    """Not a small one: 1.7 million parameters."""
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, 10)),
    )


class Rows(nn.Module):
    """An LSTM that reads an image a row at a time."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(28, 256, batch_first=True), nn.Linear(256, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.lstm(images[:, 0])[0][:, -1])
