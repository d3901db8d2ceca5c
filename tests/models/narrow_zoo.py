"""Networks with hidden channels, written the ways users write them."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

from fedplat.models import networks
from tests import zoo


class Net(nn.Module):
    """Its forward is `function(self, inputs)`."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


def between(function, outputs=6, **layers):
    """Two linear layers, with a layer named 1 between them."""
    return nn.Sequential(nn.Linear(6, 6), Net(function, **layers), nn.Linear(outputs, 3))


def _excite(self, x):
    batch, channels, *places = x.shape
    gate = self.up(F.relu(self.down(x.flatten(2).mean(-1)))).sigmoid()
    return x * gate.view(batch, channels, *[1] * len(places)).expand_as(x)


def _add_in_place(self, x):
    out = self.again(self.again(x).tanh())
    out += x
    return out.relu_()


def _random_block(rng, dims, inputs):
    """A block that keeps an image's size, and the number of its channels."""
    conv, transposed = getattr(nn, f"Conv{dims}d"), getattr(nn, f"ConvTranspose{dims}d")
    norm, pool = getattr(nn, f"BatchNorm{dims}d"), getattr(F, f"max_pool{dims}d")
    other, times = rng.randint(2, 7), rng.randint(1, 2)
    match rng.randrange(8):
        case 0:
            return nn.Sequential(conv(inputs, other, 3, padding=1), norm(other), nn.PReLU(other), nn.Dropout()), other
        case 1:
            kind = rng.choice([conv, transposed])
            return kind(inputs, inputs * times, 3, padding=1, groups=inputs), inputs * times
        case 2:
            return Net(_add_in_place, again=conv(inputs, inputs, 1)), inputs
        case 3:
            layers = {"down": conv(inputs, 5, 1), "up": transposed(5, other, 2, 2)}
            joined = Net(lambda self, x: torch.cat([self.up(pool(self.down(x), 2)), x], dim=1), **layers)
            return nn.Sequential(joined, conv(other + inputs, other, 1)), other
        case 4:
            return Net(_excite, down=nn.Linear(inputs, other), up=nn.Linear(other, inputs)), inputs
        case 5:
            last = Net(lambda self, x: self.fc(x.transpose(1, -1)).transpose(-1, 1), fc=nn.Linear(inputs, other))
            return last, other
        case 6:
            grouped = rng.choice([conv, transposed])(6, 8, 1, groups=2)
            return nn.Sequential(conv(inputs, 6, 1), nn.Tanh(), grouped, conv(8, other, 1)), other
    return getattr(nn, f"InstanceNorm{dims}d")(inputs, affine=times > 1, eps=0.1), inputs


def random_network(seed):
    """With a batch for it. No layer takes a statistic across channels."""
    rng = random.Random(seed)
    dims, channels = rng.randint(1, 3), rng.randint(3, 8)
    layers = [getattr(nn, f"Conv{dims}d")(2, channels, 1)]
    for _ in range(3):
        block, channels = _random_block(rng, dims, channels)
        layers.append(block)
    flatten, each = rng.choice(
        [
            (lambda x: x.view(x.size(0), -1) if x.is_contiguous() else torch.flatten(x, 1), 2**dims),
            (lambda x: x.movedim(1, -1).reshape(len(x), -1), 2**dims),
            (lambda x: x.mean(tuple(range(2, x.ndim))), 1),
        ]
    )
    head = zoo.Apply(flatten), nn.Linear(channels * each, 5), nn.Tanh(), nn.Linear(5, 3)
    return nn.Sequential(*layers, *head), torch.randn(3, 2, *[2] * dims)


def _both_ends(self, tokens):
    packed = rnn.pack_padded_sequence(self.embed(tokens), [3, 5, 4], batch_first=True, enforce_sorted=False)
    states, last = self.gru(packed)
    states = rnn.pad_packed_sequence(states, batch_first=True)[0]
    return self.head(torch.cat((last[-2], last[-1]), 1) + states[torch.arange(3), torch.tensor([2, 4, 3])])


def _step_by_step(self, tokens):
    state = (torch.zeros(len(tokens), self.cell.hidden_size),) * 2
    states = [(state := self.cell(step, state))[0] for step in self.embed(tokens).unbind(1)]
    return self.head(torch.stack(states, 1).max(dim=1).values)


def _decode(self, x):
    image = self.fc(x).view(len(x), -1, 2, 2) * self.scale[:, None, None]
    return self.last(F.pixel_shuffle(self.conv(F.pad(F.interpolate(image, scale_factor=2), (1, 1, 1, 1))), 2))


def _with_auxiliary_head(self, x):
    x = F.dropout(self.first(x).relu())
    return (self.head(x), self.auxiliary(x)) if self.training else self.head(x)


def _group_norm_after(*sizes, groups):
    convs = nn.ModuleList(nn.Conv2d(2, size, 1) for size in sizes)
    joined = Net(lambda self, x: torch.cat([conv(x) for conv in self.convs], 1), convs=convs)
    return nn.Sequential(joined, nn.GroupNorm(groups, sum(sizes)), nn.Conv2d(sum(sizes), 3, 1))


def batch(shape, tokens=None):
    return torch.randint(tokens, (3, *shape)) if tokens else torch.randn(3, *shape)


#: A narrow copy of each computes what the whole one does when it reads only those channels.
SEPARABLE = {
    "mlp": (lambda: networks.mlp((6,), [9, 7], 3), zoo.VECTOR),
    "lenet": (lambda: networks.lenet((1, 20, 20), 3), {"shape": (1, 20, 20)}),
    "resnet18": (lambda: networks.resnet18((2, 8, 8), 3, 3, None), zoo.IMAGE),
    "lstm": (lambda: networks.TokenLstm(11, 5, 7, 2, last_only=True), zoo.TOKENS),
    "packed-gru": (
        lambda: Net(
            _both_ends, embed=nn.Embedding(11, 4), gru=nn.GRU(4, 5, 2, bidirectional=True), head=nn.Linear(10, 3)
        ),
        zoo.TOKENS,
    ),
    "cell": (
        lambda: Net(_step_by_step, embed=nn.Embedding(11, 4), cell=nn.LSTMCell(4, 5), head=nn.Linear(5, 3)),
        zoo.TOKENS,
    ),
    "bag": (lambda: nn.Sequential(nn.EmbeddingBag(11, 5), nn.Linear(5, 3)), zoo.TOKENS),
    "decoder": (
        lambda: Net(
            _decode,
            fc=nn.Linear(6, 20),
            scale=nn.Parameter(torch.ones(5)),
            conv=nn.Conv2d(5, 12, 3),
            last=nn.Conv2d(3, 1, 1),
        ),
        zoo.VECTOR,
    ),
    "frozen": (zoo.frozen, zoo.IMAGE),
    "reused": (zoo.Reused, zoo.VECTOR),
    "many-norm-groups": (lambda: _group_norm_after(12, groups=6), zoo.IMAGE),
    "norm-groups-after-cat": (lambda: _group_norm_after(6, 4, groups=5), zoo.IMAGE),
}

#: These can be narrowed too.
OTHERS = {
    "resnet18-groupnorm": (lambda: networks.resnet18((2, 8, 8), 3, 4, 2), zoo.IMAGE),
    "grouped-groupnorm": (lambda: zoo.Residual(lambda channels: nn.GroupNorm(2, channels)), zoo.IMAGE),
    "layernorm": (lambda: zoo.around(nn.LayerNorm(5), nn.RMSNorm(5, elementwise_affine=False)), zoo.VECTOR),
    "squeezing": zoo.BATCHABLE["squeezing"],
    "tied": (zoo.TiedText, zoo.TOKENS),
    "changes-its-input": (lambda: nn.Sequential(zoo.Apply(lambda x: x.mul_(2)), zoo.around(nn.ReLU())), zoo.VECTOR),
    "standardising": (lambda: between(lambda _, x: x / x.std(1, keepdim=True)), zoo.VECTOR),
    "noisy": (lambda: between(lambda _, x: x + torch.randn_like(x)), zoo.VECTOR),
    "auxiliary-head": (
        lambda: Net(_with_auxiliary_head, first=nn.Linear(6, 8), head=nn.Linear(8, 3), auxiliary=nn.Linear(8, 3)),
        zoo.VECTOR,
    ),
}


def _attend(self, x):
    query, key, value = (layer(x)[:, None] for layer in self.projections)
    return ((query @ key.mT).softmax(-1) @ value)[:, 0]


def _insist(self, x):
    if x.shape[1] != 6:
        raise ValueError("Six channels are needed.")
    return x


def _rank_unseen(self, x):
    with torch._C.DisableTorchFunction():
        x.copy_(x.cumsum(1))
    return x.tanh()


#: Each with the start of its refusal.
REFUSED = {
    "linear": (lambda: nn.Linear(6, 3), zoo.VECTOR, "the model (Linear) has no hidden channels"),
    "attention": (zoo.Attention, zoo.TOKENS, "the layer block.self_attn (MultiheadAttention) is attention"),
    "attention-by-hand": (
        lambda: between(_attend, projections=nn.ModuleList(nn.Linear(6, 6) for _ in range(3))),
        zoo.VECTOR,
        "the layer 1 (Net) passes its channels to matmul",
    ),
    "slice": (lambda: between(lambda _, x: x[:, :4], 4), zoo.VECTOR, "the layer 1 (Net) takes a slice"),
    "chunk": (lambda: between(lambda _, x: x.chunk(2, 1)[0], 3), zoo.VECTOR, "the layer 1 (Net) takes a slice"),
    "roll": (lambda: between(lambda _, x: x + x.roll(1, 1)), zoo.VECTOR, "the layer 1 (Net) calls roll"),
    "numpy": (*zoo.UNBATCHABLE["numpy"][:1], zoo.VECTOR, "the layer 1 (Apply) passes its channels to numpy"),
    "raw": (zoo.LinearThenRaw, zoo.VECTOR, "the model (LinearThenRaw) uses a parameter in matmul"),
    "weight-norm": (*zoo.BATCHABLE["weight-norm"], "the layer 1 (ParametrizedLinear) has a parametrisation"),
    "pruned": (*zoo.BATCHABLE["pruned"], "the layer 1 (Linear) has a parametrisation"),
    "projected": (*zoo.UNBATCHABLE["projected-lstm"][:1], zoo.VECTOR, "the layer layer (LSTM) has a proj_size"),
    "fixed-size": (
        lambda: between(lambda _, x: x.view(-1, 6)),
        zoo.VECTOR,
        "the layer 1 (Net) gives view a fixed size. Take the size from a tensor or a layer, as in x.view(x.size(0)",
    ),
    "straddling-norm": (lambda: _group_norm_after(5, 3, groups=2), zoo.IMAGE, "the layer 1 (GroupNorm) has groups"),
    "insists": (lambda: between(_insist), zoo.VECTOR, "the layer 1 (Net) fails with fewer channels, with ValueError"),
    "unseen-mixing": (lambda: between(_rank_unseen), zoo.VECTOR, "the layer 1 (Net) depends on the order"),
    "broken": (lambda: between(lambda _, x: x, 7), zoo.VECTOR, "the layer 2 (Linear) fails"),
}
