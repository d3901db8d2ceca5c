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


class Mobile(nn.Module):
    """Inverted residual blocks, as in MobileNetV2: depthwise convolutions between pointwise ones, with BatchNorm."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(1, 24, 3, 2, 1, bias=False), nn.BatchNorm2d(24), nn.ReLU6())
        self.blocks = nn.ModuleList(
            nn.Sequential(
                *(nn.Conv2d(24, 96, 1, bias=False), nn.BatchNorm2d(96), nn.ReLU6()),
                *(nn.Conv2d(96, 96, 3, padding=1, groups=96, bias=False), nn.BatchNorm2d(96), nn.ReLU6()),
                *(nn.Conv2d(96, 24, 1, bias=False), nn.BatchNorm2d(24)),
            )
            for _ in range(2)
        )
        self.head = nn.Linear(24, 10)

    def forward(self, images: Tensor) -> Tensor:
        images = self.first(images)
        for block in self.blocks:
            images = images + block(images)
        return self.head(images.mean((2, 3)))


class Vgg(nn.Sequential):
    """Pairs of 3x3 convolutions with GroupNorm, whose widths are no multiples of 16."""

    def __init__(self) -> None:
        def layer(inputs: int, outputs: int) -> list[nn.Module]:
            return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.ReLU(inplace=True)]

        super().__init__(
            *(*layer(1, 20), *layer(20, 20), nn.MaxPool2d(2), *layer(20, 40), *layer(40, 40), nn.MaxPool2d(2)),
            *(nn.Dropout2d(0.2), nn.Flatten(), nn.Linear(40 * 7 * 7, 10)),
        )


class Gru(nn.Module):
    """Both ways over an image's rows, with time as the first dimension."""

    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(28, 72, bidirectional=True), nn.Linear(144, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.gru(images[:, 0].transpose(0, 1))[0].mean(0))


class Attentive(nn.Module):
    """A small vision transformer, with its blocks written by hand."""

    def __init__(self) -> None:
        super().__init__()
        self.patches, self.places, self.head = nn.Conv2d(1, 96, 7, 7), nn.Embedding(16, 96), nn.Linear(96, 10)
        self.mixers = nn.ModuleList(nn.Sequential(nn.LayerNorm(96), nn.Linear(96, 3 * 96)) for _ in range(2))
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(96), nn.Linear(96, 192), nn.GELU(), nn.Dropout(0.1), nn.Linear(192, 96))
            for _ in range(2)
        )

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(images).flatten(2).transpose(1, 2) + self.places.weight
        for mixer, mlp in zip(self.mixers, self.mlps, strict=True):
            heads = mixer(tokens).view(len(images), 16, 3, 3, 32).permute(2, 0, 3, 1, 4)
            tokens = tokens + functional.scaled_dot_product_attention(*heads.unbind()).transpose(1, 2).flatten(2)
            tokens = tokens + mlp(tokens)
        return self.head(tokens.mean(1))
