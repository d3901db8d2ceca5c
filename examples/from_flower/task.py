"""A model and a data pipeline as a Flower app has them. Nothing here knows of fedplat."""

import numpy as np
import torch
from datasets import Dataset
from flwr_datasets.partitioner import IidPartitioner
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(1, 16, 3), nn.Linear(16 * 6 * 6, 10)

    def forward(self, x):
        return self.fc(self.conv(x).relu().view(-1, 16 * 6 * 6))


digits, partitioner = load_digits(), IidPartitioner(num_partitions=5)
images = [Image.fromarray(pixels) for pixels in (digits.images * 15).astype(np.uint8)]
partitioner.dataset = Dataset.from_dict({"img": images, "label": digits.target}).shuffle(seed=0)


def apply_transforms(batch):
    batch["img"] = [torch.from_numpy(np.array(image))[None] / 127.5 - 1 for image in batch["img"]]
    return batch


def load_data(partition_id):
    parts = partitioner.load_partition(partition_id).train_test_split(0.2, seed=0).with_transform(apply_transforms)
    return DataLoader(parts["train"], batch_size=32, shuffle=True), DataLoader(parts["test"], batch_size=32)
