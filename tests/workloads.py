"""Kinds of batch and task as researchers write them, each with the forward pass and loss of its own plain loop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from tests.plain_loop import over_batches

SIZES = (9, 6, 12)
SETTINGS = {"rounds": 2, "clients_per_round": 3, "train": {"batch_size": 4, "lr": 0.1}}


class Items(Dataset):
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        return self.items[row]


@dataclass
class Workload:
    module: nn.Module
    #: Makes one item.
    item: Callable
    #: Of a module and a collated batch.
    plain_loss: Callable
    task: str = "classification"
    loss: object = None
    #: The plain loop's. With `passes_collate`, fedplat gets it too.
    collate: Callable = default_collate
    passes_collate: bool = False
    #: A client's entry, from its items.
    entry: Callable = Items
    #: Whether `auto` takes the batched engine.
    is_batched: bool = True
    items: list = field(init=False)

    def __post_init__(self):
        self.items = [[self.item() for _ in range(size)] for size in (*SIZES, 10)]
        *self.clients, self.test = (self._entry(items) for items in self.items)
        self.settings = SETTINGS | {"task.loss": self.loss or "none"}

    def _entry(self, items):
        return DataLoader(Items(items), 32, True, collate_fn=self.collate) if self.passes_collate else self.entry(items)

    def expected(self):
        def batch_loss(own, client, rows):
            return self.plain_loss(own, self.collate([self.items[client][row] for row in rows]))

        return dict(over_batches(self.module, SIZES, batch_loss))


def label(classes=3):
    return int(torch.randint(classes, ()))


def tokens():
    return torch.randint(1, 11, (2 + label(6),))


def on_pairs(loss):
    return lambda module, batch: loss(module(batch[0]), batch[1])


def as_pair(items):
    return tuple(default_collate(items))


class Masked(nn.Module):
    """The mean of the real tokens."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 5), nn.Linear(5, 3)

    def forward(self, input_ids, attention_mask=None):
        real = (input_ids > 0 if attention_mask is None else attention_mask)[..., None].float()
        return self.head((self.embedding(input_ids) * real).sum(1) / real.sum(1))


class Unmasked(Masked):
    def forward(self, input_ids):
        return self.head(self.embedding(input_ids).mean(1))


class Tagger(Masked):
    def forward(self, input_ids):
        return self.head(self.embedding(input_ids))


class LikeTransformers(Masked):
    def forward(self, input_ids, attention_mask=None, labels=None):
        logits = super().forward(input_ids, attention_mask)
        loss = None if labels is None else functional.cross_entropy(logits, labels) + logits.square().mean()
        return SimpleNamespace(loss=loss, logits=logits)


class LossOnlyWithLabels(nn.Linear):
    def forward(self, x, targets=None):
        logits = super().forward(x)
        if targets is None:
            return logits
        return {"logits": logits, "class_loss": cross_entropy(logits, targets), "size_loss": logits.square().mean()}


class WithMargin(nn.Linear):
    def forward(self, x, labels=None):
        return super().forward(x) - (0 if labels is None else torch.eye(3)[labels])


class FeaturesFirst(nn.Sequential):
    def forward(self, x):
        features = self[0](x)
        return {"features": features, "output": self[1](features)}


class Auxiliary(nn.Linear):
    def forward(self, x):
        main, other = super().forward(x).chunk(2, 1)
        return (main, other) if self.training else main


def both_heads(outputs, labels):
    main, other = outputs
    return cross_entropy(main, labels) + 0.4 * cross_entropy(other, labels)


class Packed(Masked):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(5, 5)

    def forward(self, input_ids, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(self.embedding(input_ids), lengths, True, False)
        return self.head(self.rnn(packed)[1][0])


class TimeFirst(Masked):
    def forward(self, input_ids):
        return super().forward(input_ids.T)


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(11, 3)

    def forward(self, text, offsets):
        return self.bag(text, offsets)


class Towers(nn.Module):
    """It has a tower for each input, and returns their outputs as `join` joins them."""

    def __init__(self, join, width=3):
        super().__init__()
        self.towers, self.join = nn.ModuleList(nn.Linear(4, width) for _ in range(3)), join

    def forward(self, *inputs):
        return self.join(*(tower(own) for tower, own in zip(self.towers, inputs, strict=False)))


class TwoKinds(Towers):
    def forward(self, image=None, text=None):
        return self.towers[0](image) if text is None else self.towers[1](text)


class TakesDict(nn.Linear):
    def forward(self, batch):
        return {"logits": super().forward(batch["left"] - batch["right"])}


class OwnLoss(nn.Linear):
    def forward(self, x):
        return {"loss": functional.mse_loss(outputs := super().forward(x), x), "made": outputs}


class TwoOutputs(nn.Linear):
    def forward(self, x):
        return super().forward(x).chunk(2, 1)


def with_mask():
    ids = tokens()
    return {"input_ids": ids.tolist(), "attention_mask": [1] * len(ids), "label": label(), "id": label(99), "name": "a"}


def of_one_length():
    return {"input_ids": torch.randint(11, (6,)), "attention_mask": torch.arange(6) <= label(6), "labels": label()}


def padded_dicts(items):
    padded = {key: pad_sequence([torch.tensor(i[key]) for i in items], True) for key in ("input_ids", "attention_mask")}
    return padded | {"labels": torch.tensor([item["label"] for item in items])}


def on_keywords(module, batch):
    return functional.cross_entropy(module(batch["input_ids"], batch["attention_mask"]), batch["labels"])


def padded_pairs(items):
    inputs, labels = zip(*items, strict=True)
    labels = torch.tensor(labels) if isinstance(labels[0], int) else pad_sequence(labels, True, -100)
    return pad_sequence(inputs, True), labels


def with_lengths(items):
    inputs, labels = padded_pairs(items)
    return inputs, torch.tensor([len(ids) for ids, _ in items]), labels


def with_offsets(items):
    offsets = torch.tensor([0, *(len(ids) for ids, _ in items[:-1])]).cumsum(0)
    return (torch.cat([ids for ids, _ in items]), offsets), torch.tensor([own for _, own in items])


def padded_images(items):
    height, width = (max(image.shape[dim] for image, _ in items) for dim in (1, 2))
    padded = [functional.pad(image, (0, width - image.shape[2], 0, height - image.shape[1])) for image, _ in items]
    return torch.stack(padded), torch.tensor([own for _, own in items])


def convolutions(outputs, *more):
    return nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, outputs, 1), *more)


def mask_with_void():
    return torch.randint(3, (6, 6)).masked_fill(torch.rand(6, 6) < torch.rand(()) / 2, 255)


def rows(make_label, module, loss, task, is_passed=True, entry=as_pair):
    """A vector of 4 to a label."""
    item = lambda: (torch.randn(4), make_label())  # noqa: E731
    return Workload(module, item, on_pairs(loss), task, loss if is_passed else None, entry=entry)


def images(make_label, module, loss, task="segmentation", is_passed=False):
    item = lambda: (torch.randn(2, 6, 6), make_label())  # noqa: E731
    return Workload(module, item, on_pairs(loss), task, loss if is_passed else None)


def flags(*shape):
    return lambda: (torch.rand(shape) < 0.5).float()


def signs(*shape):
    return lambda: 2 * flags(*shape)() - 1


def chances():
    return torch.randn(3).softmax(0)


def linear(outputs, *more):
    return nn.Sequential(nn.Linear(4, outputs), *more)


def several(loss, module, item, labels=True):
    """A loss that takes the module's outputs as several arguments."""

    def plain_loss(own, batch):
        return loss(*own(*batch[:-1]), *batch[-1:] * labels)

    return Workload(module, item, plain_loss, "other", loss)


def vectors(count, make_label):
    return lambda: (*torch.randn(count, 4), make_label())


def ctc_item():
    return torch.randn(5, 4), (torch.randint(1, 3, (2,)), torch.tensor(5), torch.tensor(2))


class Speech(nn.Linear):
    def forward(self, x):
        return super().forward(x).log_softmax(2).transpose(0, 1)


def gaussian():
    module, loss = Towers(lambda mean, spread: (mean, spread.exp()), 1), nn.GaussianNLLLoss()

    def plain_loss(own, batch):
        mean, variance = own(*batch[:2])
        return loss(mean, batch[2], variance)

    return Workload(module, vectors(2, lambda: torch.randn(1)), plain_loss, "regression", loss)


def two_labels(outputs, labels):
    return functional.cross_entropy(outputs[0], labels["kind"]) + functional.l1_loss(outputs[1], labels["size"])


cross_entropy, with_logits = functional.cross_entropy, functional.binary_cross_entropy_with_logits
BATCHES = {
    "dict items": lambda: Workload(Masked(), of_one_length, on_keywords),
    "a dict of tensors": lambda: Workload(
        Masked(), of_one_length, on_keywords, entry=lambda items: (b := default_collate(items), b.pop("labels"))
    ),
    "three tensors": lambda: Workload(
        Towers(torch.mul),
        vectors(2, label),
        lambda module, batch: cross_entropy(module(*batch[:2]), batch[2]),
        entry=lambda items: TensorDataset(*default_collate(items)),
    ),
    "a dict taken whole": lambda: Workload(
        TakesDict(4, 3),
        lambda: {"left": torch.randn(4), "right": torch.randn(4), "y": label()},
        lambda module, batch: cross_entropy(module(batch)["logits"], batch["y"]),
    ),
    "one entry of a dict": lambda: Workload(
        linear(3),
        lambda: {"x": torch.randn(4), "label": label(), "id": label(99)},
        lambda module, batch: cross_entropy(module(batch["x"]), batch["label"]),
    ),
    "lists of unequal length": lambda: Workload(Masked(), with_mask, on_keywords, collate=padded_dicts),
    "a loader's collate": lambda: Workload(Masked(), with_mask, on_keywords, collate=padded_dicts, passes_collate=True),
    "the module's own loss": lambda: Workload(
        LikeTransformers(), with_mask, lambda module, batch: module(**batch).loss, collate=padded_dicts
    ),
    "losses that need labels": lambda: Workload(
        LossOnlyWithLabels(4, 3),
        lambda: (torch.randn(4), label()),
        lambda module, batch: (found := module(*batch))["class_loss"] + found["size_loss"],
    ),
    "a margin": lambda: Workload(
        WithMargin(4, 3),
        lambda: (torch.randn(4), label()),
        lambda module, batch: cross_entropy(module(*batch), batch[1]),
    ),
    "a lone keyword": lambda: Workload(
        TwoKinds(None),
        lambda: {"text": torch.randn(4), "label": label()},
        lambda module, batch: cross_entropy(module(text=batch["text"]), batch["label"]),
    ),
    "features before the scores": lambda: Workload(
        FeaturesFirst(nn.Linear(4, 5), nn.Linear(5, 3)),
        lambda: (torch.randn(4), label()),
        lambda module, batch: cross_entropy(module(batch[0])["output"], batch[1]),
    ),
    "an auxiliary head": lambda: rows(label, Auxiliary(4, 6), both_heads, "classification"),
    "a list of sequences": lambda: Workload(
        Masked(),
        lambda: (tokens(), label()),
        on_pairs(cross_entropy),
        collate=padded_pairs,
        entry=lambda items: tuple(map(list, zip(*items, strict=True))),
    ),
    "padding that counts": lambda: Workload(
        Unmasked(), lambda: (tokens(), label()), on_pairs(cross_entropy), collate=padded_pairs, is_batched=False
    ),
    "packed sequences": lambda: Workload(
        Packed(),
        lambda: (tokens(), label()),
        lambda module, batch: cross_entropy(module(*batch[:2]), batch[2]),
        collate=with_lengths,
        passes_collate=True,
        is_batched=False,
    ),
    "time before the batch": lambda: Workload(
        TimeFirst(),
        lambda: (tokens(), label()),
        on_pairs(cross_entropy),
        collate=lambda items: ((batch := padded_pairs(items))[0].T, batch[1]),
        passes_collate=True,
        is_batched=False,
    ),
    "bags with offsets": lambda: Workload(
        Bags(),
        lambda: (tokens(), label()),
        lambda module, batch: cross_entropy(module(*batch[0]), batch[1]),
        collate=with_offsets,
        passes_collate=True,
        is_batched=False,
    ),
    "images of unequal size": lambda: Workload(
        convolutions(3, nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        lambda: (torch.randn(2, 4 + label(), 4 + label()), label()),
        on_pairs(cross_entropy),
        collate=padded_images,
        is_batched=False,
    ),
    "a dict of labels": lambda: Workload(
        TwoOutputs(4, 6),
        lambda: (torch.randn(4), {"kind": label(), "size": torch.randn(3)}),
        on_pairs(two_labels),
        "other",
        two_labels,
    ),
}
TASKS = {
    "binary": lambda: rows(flags(1), linear(1), with_logits, "classification", False),
    "binary with a sigmoid": lambda: rows(flags(1), linear(1, nn.Sigmoid()), nn.BCELoss(), "classification", False),
    "soft binary": lambda: rows(lambda: torch.rand(1), linear(1), nn.BCEWithLogitsLoss(), "multi-label"),
    "multi-label": lambda: rows(flags(3), linear(3), with_logits, "multi-label", False),
    "soft labels": lambda: rows(chances, linear(3), cross_entropy, "classification", False),
    "one-hot labels": lambda: rows(lambda: torch.eye(3)[label()], linear(3), cross_entropy, "classification", False),
    "segmentation": lambda: images(mask_with_void, convolutions(3), nn.CrossEntropyLoss(ignore_index=255)),
    "a binary mask": lambda: images(flags(1, 6, 6), convolutions(1), with_logits),
    "a mask for each label": lambda: images(flags(3, 6, 6), convolutions(3), with_logits, "multi-label"),
    "one-hot masks": lambda: images(lambda: torch.randn(3, 6, 6).softmax(0), convolutions(3), cross_entropy),
    "tags": lambda: Workload(
        Tagger(),
        lambda: (ids := tokens(), torch.randint(3, ids.shape)),
        lambda module, batch: cross_entropy(module(batch[0]).mT, batch[1]),
        "segmentation",
        collate=padded_pairs,
    ),
    "a loss's own void": lambda: images(
        lambda: torch.randint(4, (6, 6)), convolutions(3), nn.CrossEntropyLoss(ignore_index=3), is_passed=True
    ),
    "tokens as their own labels": lambda: Workload(
        Tagger(),
        lambda: {"input_ids": (ids := torch.randint(3, (6,))), "labels": ids},
        lambda module, batch: cross_entropy(module(batch["input_ids"])[:, :-1].mT, batch["labels"][:, 1:]),
        "next-token",
    ),
    "an autoencoder": lambda: Workload(
        convolutions(2),
        lambda: torch.randn(2, 6, 6),
        lambda module, batch: functional.mse_loss(module(batch), batch),
        "other",
        nn.MSELoss(),
    ),
    "an autoencoder's own loss": lambda: Workload(
        OwnLoss(4, 4), lambda: {"x": torch.randn(4)}, lambda module, batch: module(**batch)["loss"], "other"
    ),
}
NUMBERS = ("L1Loss", "MSELoss", "SmoothL1Loss", "HuberLoss", "PoissonNLLLoss")
LOSSES = {
    **{n: lambda n=n: rows(lambda: 3 * torch.rand(2), linear(2), getattr(nn, n)(), "regression") for n in NUMBERS},
    "CrossEntropyLoss": lambda: images(
        lambda: torch.randint(3, (6, 6)), convolutions(3), nn.CrossEntropyLoss(torch.rand(3)), is_passed=True
    ),
    "NLLLoss": lambda: rows(label, linear(3, nn.LogSoftmax(1)), nn.NLLLoss(reduction="sum"), "classification"),
    "KLDivLoss": lambda: rows(
        chances, linear(3, nn.LogSoftmax(1)), nn.KLDivLoss(reduction="batchmean"), "classification"
    ),
    "BCELoss": lambda: rows(flags(3), linear(3, nn.Sigmoid()), nn.BCELoss(), "multi-label"),
    "BCEWithLogitsLoss": lambda: rows(
        flags(3), linear(3), nn.BCEWithLogitsLoss(pos_weight=torch.rand(3)), "multi-label"
    ),
    "MultiLabelSoftMarginLoss": lambda: rows(flags(3), linear(3), nn.MultiLabelSoftMarginLoss(), "multi-label"),
    "MultiMarginLoss": lambda: rows(label, linear(3), nn.MultiMarginLoss(), "classification"),
    "MultiLabelMarginLoss": lambda: rows(
        lambda: torch.tensor([label(), -1, 0]), linear(3), nn.MultiLabelMarginLoss(), "other"
    ),
    "SoftMarginLoss": lambda: rows(signs(1), linear(1), nn.SoftMarginLoss(), "other"),
    "HingeEmbeddingLoss": lambda: rows(signs(), linear(1, nn.Flatten(0)), nn.HingeEmbeddingLoss(), "other"),
    "MarginRankingLoss": lambda: several(nn.MarginRankingLoss(1), Towers(lambda *a: a, 1), vectors(2, signs(1))),
    "CosineEmbeddingLoss": lambda: several(nn.CosineEmbeddingLoss(), Towers(lambda *a: a), vectors(2, signs())),
    "TripletMarginLoss": lambda: several(nn.TripletMarginLoss(), Towers(lambda *a: a), vectors(3, label), False),
    "TripletMarginWithDistanceLoss": lambda: several(
        nn.TripletMarginWithDistanceLoss(), Towers(lambda *a: a), vectors(3, label), False
    ),
    "GaussianNLLLoss": gaussian,
    "CTCLoss": lambda: Workload(
        Speech(4, 3),
        ctc_item,
        lambda module, batch: nn.CTCLoss()(module(batch[0]), *batch[1]),
        "other",
        nn.CTCLoss(),
    ),
}
WORKLOADS = BATCHES | TASKS | LOSSES
