"""Modules written the ways users write them. Each gives scores for 3 classes."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

VECTOR, IMAGE, TOKENS = {"shape": (6,)}, {"shape": (2, 8, 8)}, {"shape": (5,), "tokens": 11}


class Tutorial(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(4, 6, 3)
        self.pool = nn.MaxPool2d(2, 2)
        self.fc1, self.fc2 = nn.Linear(6, 9), nn.Linear(9, 3)

    def forward(self, x):
        x = self.pool(F.relu(self.conv1(x)))
        x = F.max_pool2d(torch.tanh(self.conv2(x)), kernel_size=2)
        x = x.view(x.size(0), -1)
        return F.log_softmax(self.fc2(F.relu(self.fc1(x), inplace=True)), dim=1)


class Residual(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 3, 1, 1, bias=False), norm(4), nn.ReLU(inplace=True))
        self.body = nn.Sequential(nn.Conv2d(4, 4, 3, padding="same", groups=2), norm(4))
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        x = self.stem(x)
        out = self.body(x)
        out += x
        return self.head(torch.flatten(F.adaptive_avg_pool2d(out.relu_(), (1, 1)), 1))


class Reused(nn.Module):
    """Wide enough for the factored form, whose room a layer used twice outgrows."""

    def __init__(self):
        super().__init__()
        self.first, self.again, self.last = nn.Linear(6, 80), nn.Linear(80, 80, bias=False), nn.Linear(80, 3)
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        x = self.first(x)
        for _ in range(2):
            x = x + self.again(x).tanh()
        return self.last(x)


class LinearThenRaw(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.wide, self.last = nn.Linear(6, 90), nn.Linear(90, 90), nn.Linear(90, 3)

    def forward(self, x):
        return self.last(F.gelu(self.wide(self.first(x))) @ self.wide.weight)


class TiedText(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.decode = nn.Embedding(11, 6, padding_idx=0), nn.Linear(6, 11, bias=False)
        self.decode.weight = self.embed.weight
        self.conv = nn.Conv1d(6, 6, 3, padding=1)

    def forward(self, tokens):
        x = self.conv(self.embed(tokens).transpose(1, 2)).permute(0, 2, 1)
        mask = (tokens != 0).unsqueeze(-1).float()
        return self.decode((x * mask).sum(1) / mask.sum(1).clamp(min=1))[:, :3]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.token = nn.Embedding(11, 8), nn.Parameter(torch.randn(1, 1, 8))
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.head = nn.Linear(8, 3)
        self.register_buffer("position", torch.randn(6, 8))
        self.register_buffer("mask", torch.full((6, 6), -math.inf).triu(1))

    def forward(self, tokens):
        x = torch.cat([self.embed(tokens), self.token.expand(len(tokens), -1, -1)], dim=1) + self.position
        return self.head(self.block(x, src_mask=self.mask)[:, -1])


class ByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.scale = nn.Parameter(torch.randn(2, 3, 4) / 2), nn.Parameter(torch.tensor(0.5))
        self.heads = nn.ModuleDict({"a": nn.Linear(4, 3), "b": nn.Linear(4, 3)})

    def forward(self, x):
        assert not torch.isnan(x).any()
        x = x.to(next(self.parameters()).device).reshape(-1, 2, 3)
        left, right = torch.einsum("bgi,gio->bgo", x, self.w).unbind(1)
        out = torch.zeros(x.shape[0], 3, device=x.device)
        out += self.heads["a"](left) * self.scale
        out[:, 0] = out[:, 0] + self.heads["b"](right).max(dim=1).values
        return (out if self.training else out / 2).squeeze()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 3)
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("size", torch.ones(()))
        self.register_buffer("scratch", torch.zeros(()), persistent=False)

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.scratch += 0.1
            self.size = 0.9 * self.size + 0.1 * self.layer.weight.detach().abs().mean()
        return self.layer(x) * (self.size + self.scratch)


class PerStep(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))

    def forward(self, x):
        return self.net(x.view(-1, 2)).view(-1, 3, 3).mean(1)


class FrozenNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = around(nn.BatchNorm1d(5))

    def train(self, mode=True):
        super().train(mode)
        self.net[1].eval()

    def forward(self, x):
        return self.net(x)


def frozen():
    module = Tutorial()
    module.conv1.requires_grad_(False)
    module.fc1.weight.requires_grad_(False)
    return module


def hooked():
    module = around(nn.ReLU())
    module[0].register_forward_hook(lambda layer, inputs, output: output * 2)
    return module


def around(*layers):
    return nn.Sequential(nn.Linear(6, 5), *layers, nn.Linear(5, 3))


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.head = nn.Linear((layer.proj_size or layer.hidden_size) * (1 + layer.bidirectional), 3)

    def forward(self, x):
        steps = x.view(-1, 3, 2)
        outputs, last = self.layer(steps if self.layer.batch_first else steps.transpose(0, 1))
        return self.head(outputs.mean(int(self.layer.batch_first))) + last[-1].reshape(-1, len(x), 4)[-1, :, :3]


class Linked(nn.Module):
    """Wide enough for the kernels of whole vectors, with each way to write a residual link."""

    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = nn.Conv2d(2, 20, 3, padding=1), nn.Conv2d(20, 20, 3, padding=1, groups=20)
        self.norms = nn.ModuleList([nn.BatchNorm2d(20, 0.1), nn.GroupNorm(5, 20, 0.1), nn.BatchNorm2d(20, 0.1)])
        self.fixed, self.head = nn.Conv2d(20, 20, 1).requires_grad_(False), nn.Linear(80, 3)

    def forward(self, x):
        first = self.norms[0](self.stem(x))
        out = self.norms[1](self.depthwise(first.relu()))
        out += first
        out = functional.relu(out, inplace=True)
        out = (out + self.norms[2].eval()(self.fixed(out))).tanh()
        return self.head(functional.avg_pool2d(out, 4).flatten(1))


class Capped(nn.Module):
    """Each way to write a ReLU6 behind a normalisation, with values that reach its ceiling."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(2, 20, 3, 2, 1), nn.Linear(80, 3)
        self.norms = nn.ModuleList(nn.GroupNorm(5, 20, 0.1) for _ in range(4))
        for norm in self.norms:
            nn.init.constant_(norm.weight, 4.0)

    def forward(self, x):
        first = functional.relu6(self.norms[0](self.stem(x)), inplace=True)
        out = nn.ReLU6()(self.norms[1](first) + first).relu()
        out = functional.relu6(functional.hardtanh(self.norms[2](out), 0, 2)) + first
        out = functional.hardtanh(self.norms[3](out))
        return self.head(functional.avg_pool2d(out, 2).flatten(1))


class Crossing(nn.Module):
    """Attention in each of its forms, with time first and with masks of the client's own."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 3)
        self.same, self.other = nn.MultiheadAttention(8, 2), nn.MultiheadAttention(8, 4, kdim=3, vdim=5, bias=False)

    def forward(self, tokens):
        x, is_padding = self.embed(tokens.T), (tokens < 3) & (torch.arange(5) > 0)
        x, shares = self.same(x, x * 2, x, key_padding_mask=is_padding, attn_mask=torch.ones(5, 5).triu(1) > 0)
        x = x + self.other(x[:2], x[..., :3], x[..., 3:], is_padding, need_weights=False)[0].mean(0)
        x = x.transpose(0, 1)
        x = x + functional.scaled_dot_product_attention(x, x, x, ~is_padding[:, None], scale=0.7)
        return self.head(functional.scaled_dot_product_attention(x, x, x, is_causal=True).mean(1)) + shares[:, 1, :3]


class TwoShifts(nn.Module):
    """On a lone sample, autograd leaves the same memory to both shifts and to the layer."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(3))
        self.layer = nn.Linear(6, 3)

    def forward(self, x):
        return self.layer(x) + self.first + self.second


class Slimmed(nn.Module):
    """It runs its BatchNorm at part of the width."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(2, 18, 7), nn.BatchNorm2d(24), nn.Linear(72, 3)

    def forward(self, x):
        whole = self.norm.running_mean, self.norm.running_var, self.norm.weight, self.norm.bias
        return self.head(F.batch_norm(self.conv(x), *(own[:18] for own in whole), True, eps=0.1).flatten(1))


class Viewing(nn.Module):
    """It takes views of what the wide convolution keeps with the channels last."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(2, 18, 7), nn.Linear(72, 3)

    def forward(self, x):
        return self.head(self.conv(x).view_as(x.new_zeros(len(x), 72))) / self.conv.weight.view(-1).norm()


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 3)
        self.block, self.lstm = nn.TransformerEncoderLayer(8, 2, 16, 0.3), nn.LSTM(8, 8, 2, dropout=0.3)

    def forward(self, tokens):
        return self.head(self.lstm(self.block(self.embed(tokens.T)))[0].mean(0))


DROPPING = {
    "dropping-transformer": (TimeFirst, TOKENS),
    "dropping-images": (
        lambda: nn.Sequential(
            *(
                nn.Conv2d(2, 16, 3),
                nn.Dropout2d(0.3),
                nn.Tanh(),
                nn.Dropout(np.float32(0.2)),
                nn.Flatten(),
                nn.Linear(576, 3),
            )
        ),
        IMAGE,
    ),
}
BATCHABLE = {
    "linked": (Linked, IMAGE),
    "capped": (Capped, IMAGE),
    "slimmed": (Slimmed, IMAGE),
    "viewing": (Viewing, IMAGE),
    "crossing": (Crossing, TOKENS),
    "lstm": (lambda: Recurrent(nn.LSTM(2, 4, 2, batch_first=True, bidirectional=True)), VECTOR),
    "gru": (lambda: Recurrent(nn.GRU(2, 4)), VECTOR),
    "rnn": (lambda: Recurrent(nn.RNN(2, 4, bias=False, nonlinearity="relu", batch_first=True)), VECTOR),
    "tutorial": (Tutorial, IMAGE),
    "residual-batchnorm": (lambda: Residual(nn.BatchNorm2d), IMAGE),
    "residual-groupnorm": (lambda: Residual(lambda c: nn.GroupNorm(2, c)), IMAGE),
    "residual-instancenorm": (lambda: Residual(lambda c: nn.InstanceNorm2d(c, affine=True)), IMAGE),
    "wide": (
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(128, 150), nn.Tanh(), nn.Linear(150, 140), nn.Linear(140, 3)),
        IMAGE,
    ),
    "upsampling": (
        lambda: nn.Sequential(
            nn.ConvTranspose2d(2, 2, 2, 2), nn.PReLU(), nn.AvgPool2d(8), nn.Flatten(), nn.Linear(8, 3)
        ),
        IMAGE,
    ),
    "reused": (Reused, VECTOR),
    "linear-then-raw": (LinearThenRaw, VECTOR),
    "tied-text": (TiedText, TOKENS),
    "attention": (Attention, TOKENS),
    "by-hand": (ByHand, VECTOR),
    "counting": (Counting, VECTOR),
    "batchnorm-per-step": (PerStep, VECTOR),
    "batchnorm": (lambda: around(nn.BatchNorm1d(5), nn.ELU()), VECTOR),
    "batchnorm-cumulative": (lambda: around(nn.BatchNorm1d(5, momentum=None, affine=False)), VECTOR),
    "batchnorm-untracked": (lambda: around(nn.BatchNorm1d(5, track_running_stats=False)), VECTOR),
    "layernorm": (lambda: around(nn.LayerNorm(5), nn.SiLU()), VECTOR),
    "weight-norm": (lambda: around(nn.utils.parametrizations.weight_norm(nn.Linear(5, 5))), VECTOR),
    "frozen": (frozen, IMAGE),
    "hooked": (hooked, VECTOR),
    "numpy-sizes": (
        lambda: nn.Sequential(nn.Conv2d(2, 3, 7), Apply(lambda x: x.view(-1, np.prod(x.shape[1:]))), nn.Linear(12, 3)),
        IMAGE,
    ),
    "squeezing": (lambda: around(Apply(torch.squeeze), Apply(F.normalize), nn.BatchNorm1d(5)), VECTOR),
    "pruned": (lambda: around(prune.l1_unstructured(nn.Linear(5, 5), "weight", 0.4)), VECTOR),
    "own-train-method": (FrozenNorm, VECTOR),
}


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class RunningInputMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(5))

    def forward(self, x):
        self.mean.lerp_(x.detach().mean(0), 0.5)
        return x


class GuardedNorm(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(5)

    def forward(self, x):
        return super().forward(x) if len(x) > 1 else x


class SampleCounter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.tensor(10**6))

    def forward(self, x):
        self.seen += len(x)
        return x


def with_backward_hook():
    module = around(nn.Tanh())
    module[1].register_full_backward_hook(lambda layer, gradients, _: (gradients[0].clamp(-9, 9),))
    return module


#: Each with the layer that a fallback should name.
UNBATCHABLE = {
    "projected-lstm": (lambda: Recurrent(nn.LSTM(2, 4, proj_size=2)), "'layer' (LSTM)"),
    "centring": (lambda: around(nn.ReLU(), Apply(lambda x: x - x.mean(0))), "'2' (Apply)"),
    "faint-mixing": (lambda: around(Apply(lambda x: x + 1e-3 * x.mean(0))), "'1' (Apply)"),
    "batch-size": (lambda: around(Apply(lambda x: x / len(x))), "'1' (Apply)"),
    "branching": (lambda: around(Apply(lambda x: x * x.max().item())), "'1' (Apply)"),
    "numpy": (lambda: around(Apply(lambda x: x + torch.from_numpy(x.detach().numpy().round()))), "'1' (Apply)"),
    "own-backward": (lambda: around(Apply(Reverse.apply)), "'1' (Apply)"),
    "own-backward-behind-a-zero": (lambda: around(Apply(lambda x: x + 0 * Reverse.apply(x))), "'1' (Apply)"),
    "backward-hook": (with_backward_hook, "'1' (Tanh)"),
    "guarded-batchnorm": (lambda: around(GuardedNorm()), "(Linear)"),
    "sample-counter": (lambda: around(SampleCounter()), "'1' (SampleCounter)"),
    "shared-noise": (lambda: around(Apply(lambda x: x + torch.FloatTensor(x.size()).normal_())), "'1' (Apply)"),
    "scripted": (lambda: around(torch.jit.trace(nn.Tanh(), torch.zeros(2))), "'1' (RecursiveScriptModule)"),
    "batch-statistic": (lambda: around(RunningInputMean()), "'1' (RunningInputMean)"),
}
