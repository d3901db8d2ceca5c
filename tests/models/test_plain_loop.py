"""A plain PyTorch loop over the user's module, data and loss defines the result."""

import functools
import random
import sys
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional as F

import fedplat
from fedplat.models.evaluation import Evaluator
from fedplat.models.losses import Criterion
from tests import zoo
from tests.helpers import clients_of
from tests.plain_loop import assert_as_plain_loop

ENGINES = pytest.mark.parametrize("engine", [{"engine.kind": "sequential"}, {"engine.kind": "auto"}], ids=str)
SIZES = [9, 13, 5]


def separable(count):
    inputs = torch.randn(count, 4)
    return inputs, (inputs[:, 0] > inputs[:, 1]).long()


@ENGINES
def test_a_loss_gets_the_shape_that_the_module_returned(simulate, engine):
    def hinge(outputs, labels):
        assert outputs.shape == labels.shape
        return (1 - outputs * (2 * labels - 1)).relu().mean()

    module = nn.Sequential(nn.Linear(4, 1), nn.Flatten(0))
    assert_as_plain_loop(simulate, module, clients_of(SIZES, classes=2), lambda own: hinge, engine)


@ENGINES
@pytest.mark.parametrize(
    ("head", "loss"),
    [
        (nn.Sequential(nn.Linear(4, 1), nn.Flatten(0)), F.mse_loss),
        (nn.Linear(4, 1), lambda o, y: (o.squeeze(1) - y).square()),
        (nn.Linear(4, 2), lambda o, y: (o[:, 0] - y).square() * (-o[:, 1]).exp() / 4 + o[:, 1]),
    ],
)
def test_a_regressions_labels_do_not_broadcast(simulate, engine, head, loss):
    clients = [(inputs, inputs.sum(1) / 2) for inputs, _ in clients_of(SIZES)]
    assert_as_plain_loop(simulate, head, clients, lambda own: loss, engine | {"task.kind": "regression"}, lr=0.02)


class Penalty(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.held = {"layers": [model[0]]}

    def forward(self, outputs, labels):
        return F.cross_entropy(outputs, labels) + 0.1 * self.held["layers"][0].weight.abs().sum()


def with_penalty(outputs, labels, weights):
    return F.cross_entropy(outputs, labels) + 0.1 * sum(weight.abs().sum() for weight in weights)


def through_a_global(model):
    names = {"model": model, "F": F, "__name__": "script"}
    exec("def l1(): return model[0].weight.abs().sum()\ndef loss(o, y): return F.cross_entropy(o, y) + l1() / 9", names)
    return names["loss"]


class Auxiliary(nn.Sequential):
    extra = 0.0

    def forward(self, x):
        self.extra = (hidden := self[0](x)).square().mean()
        return self[1](hidden)


@ENGINES
@pytest.mark.parametrize(
    "loss_of",
    [
        Penalty,
        lambda model: Penalty(model).forward,
        lambda model: functools.partial(with_penalty, weights=list(model.parameters())),
        lambda model: lambda o, y, weights=(model[1].bias,): with_penalty(o, y, weights),
        through_a_global,
        lambda model: lambda o, y: F.cross_entropy(o, y) + model.extra,
    ],
)
def test_a_loss_that_reads_the_module_reads_the_clients(simulate, engine, loss_of):
    assert_as_plain_loop(simulate, Auxiliary(nn.Linear(4, 5), nn.Linear(5, 3)), clients_of(SIZES), loss_of, engine)


@ENGINES
def test_a_loss_may_read_what_a_hook_kept(simulate, engine):
    module, kept = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3)), {}
    module[0].register_forward_hook(lambda layer, inputs, outputs: kept.update(hidden=outputs))

    def loss(outputs, labels):
        return F.cross_entropy(outputs, labels) + kept["hidden"].square().mean()

    assert_as_plain_loop(simulate, module, clients_of(SIZES), lambda own: loss, engine)


def test_the_test_loss_and_metrics_read_the_scored_model(simulate):
    module, test = nn.Linear(4, 2), separable(30)
    task = {"loss": lambda o, y: with_penalty(o, y, [module.weight]), "metrics": [lambda o, y: module.bias.sum()]}
    run = simulate({"task": task}, model=module, data=[separable(20)], test_data=test)
    module.load_state_dict(run.state_dict())
    assert run.summary["loss"] == pytest.approx(task["loss"](module(test[0]), test[1]).item(), rel=1e-5)
    assert run.summary["metrics"]["lambda"] == pytest.approx(module.bias.sum().item())


def stateful():
    calls = []
    return lambda o, y: F.cross_entropy(o, y) * (calls.append(1) or len(calls))


@pytest.mark.parametrize(
    ("loss_of", "words"),
    [
        (
            lambda model: lambda o, y: F.cross_entropy(o, y) + sys.modules[__name__].MODEL.weight.sum(),
            "name the module",
        ),
        (lambda model: functools.partial(with_penalty, weights=[nn.Parameter(torch.ones(7))]), r"shape \(7,\)"),
        (lambda model: stateful(), "keeps state"),
    ],
)
def test_a_loss_that_cannot_be_right_is_refused(simulate, monkeypatch, loss_of, words):
    monkeypatch.setattr(sys.modules[__name__], "MODEL", module := nn.Linear(4, 3), raising=False)
    with pytest.raises(fedplat.InputError, match=f"task.loss.*{words}"):
        simulate({"task.loss": loss_of(module)}, model=module, data=clients_of(SIZES))
    assert module.weight.grad is None


def test_a_losss_tensors_move_to_the_engines_device():
    weight, meta = torch.ones(3), torch.device("meta")
    outputs, labels = torch.empty(5, 3, device=meta), torch.empty(5, dtype=torch.long, device=meta)
    for loss in (module := nn.CrossEntropyLoss(weight), lambda o, y: F.cross_entropy(o * weight, y)):
        assert (
            Evaluator(Criterion(own_loss=loss)).bound_to(nn.Linear(1, 1), meta).criterion.loss(outputs, labels).is_meta
        )
    assert Evaluator(Criterion(own_loss=module)).bound_to(nn.Linear(1, 1), meta).criterion.own_loss.weight.is_meta
    assert module.weight is weight


class Merging(nn.Linear):
    """As loralib's layers, it adds its adapter to the frozen weight in eval()."""

    def __init__(self):
        super().__init__(4, 2)
        self.requires_grad_(False)
        self.adapter, self.merged = nn.Parameter(torch.zeros(2, 4)), False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += (-1 if mode else 1) * self.adapter.detach()
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.adapter.T)


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.cached = None

    def forward(self, x):
        if self.cached is None and not self.training:
            self.cached = self.weight.detach().clone()
        return F.linear(x, self.weight if self.training else self.cached)


@pytest.mark.parametrize("build", [Merging, Caching])
def test_the_model_that_is_scored_is_the_one_that_is_saved(simulate, build):
    module, test, data = build(), separable(200), [separable(60), separable(60)]
    run = simulate({"rounds": 6, "evaluate.holdout": 0.3}, model=module, data=data, test_data=test)
    scores = fedplat.evaluate(run, test, model=build)
    module.load_state_dict(run.state_dict())
    loss = F.cross_entropy(module.eval()(test[0]), test[1]).item()
    assert (run.summary["loss"], scores["loss"]) == pytest.approx((loss, loss), rel=1e-5)
    assert run.summary["client_accuracy"] > 0.8


@pytest.mark.parametrize(
    ("last", "loss", "chance"),
    [
        (nn.Sigmoid(), lambda o, y: F.binary_cross_entropy(o[:, 0], y.float()), lambda o: o[:, 0]),
        (zoo.Apply(lambda x: (1 + x.tanh()) / 2), lambda o, y: (o[:, 0] - y).square(), lambda o: o[:, 0]),
        (nn.Identity(), lambda o, y: (o[:, 0] - y).square(), lambda o: o[:, 0]),
        (nn.Identity(), lambda o, y: F.binary_cross_entropy_with_logits(o[:, 0], 1.0 * y), lambda o: o[:, 0].sigmoid()),
        (nn.Tanh(), lambda o, y: (o[:, 0] - 2 * y + 1).square(), lambda o: o[:, 0].sigmoid()),
        (nn.LogSigmoid(), lambda o, y: F.binary_cross_entropy(o[:, 0].exp(), 1.0 * y), lambda o: o[:, 0].exp()),
        (nn.Sequential(nn.Linear(1, 2), nn.Softmax(1)), lambda o, y: F.nll_loss(o.log(), y), lambda o: o[:, 1]),
        (nn.Sequential(nn.Linear(1, 2), nn.LogSoftmax(1)), F.nll_loss, lambda o: o[:, 1].exp()),
    ],
)
def test_outputs_are_read_as_what_they_are(simulate, last, loss, chance):
    module, (inputs, labels) = nn.Sequential(nn.Linear(4, 1), last), separable(200)
    task = {"loss": loss, "metrics": ["auc"]}
    run = simulate({"task": task}, model=module, data=[separable(100)], test_data=(inputs, labels))
    predicted = fedplat.predict(run, inputs, model=module)["p(1)"].to_numpy()
    module.load_state_dict(run.state_dict())
    chances = chance(module(inputs)).detach()
    assert run.summary["accuracy"] == pytest.approx(((chances > 0.5) == labels).float().mean().item())
    assert run.summary["metrics"]["auc"] == pytest.approx(roc_auc_score(labels, chances))
    assert predicted == pytest.approx(chances.clamp(0, 1).numpy(), abs=1e-5)


@pytest.mark.parametrize("first", [torch.log, lambda x: torch.eye(40)[x.sum(1).long() % 2] + 0 * x.sub(2).log()])
def test_a_sigmoid_is_found_in_a_module_that_takes_only_its_own_inputs(simulate, first):
    module = nn.Sequential(zoo.Apply(first), nn.Linear(40, 1), nn.Sigmoid())
    data = [(torch.rand(20, 40) + 3, torch.arange(20) % 2)]
    run = simulate({"task.loss": lambda o, y: (o[:, 0] - y).square()}, model=module, data=data)
    assert run.setup["output_kind"] == "probabilities"


def test_a_class_that_the_data_lacks_can_still_be_the_wrong_answer(simulate):
    module = nn.Linear(4, 3)
    module.bias.data[2] = 100
    assert simulate(model=module, data=[separable(20)], test_data=separable(20)).summary["accuracy"] == 0


@ENGINES
def test_layers_that_the_user_put_in_eval_stay_so(simulate, engine):
    module = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5).eval(), nn.Dropout().eval(), nn.Linear(5, 3))
    run = assert_as_plain_loop(simulate, module, clients_of(SIZES), overrides=engine)
    assert not run.state_dict()["1.running_mean"].any()


def test_a_whole_module_in_eval_is_trained_in_train_mode(simulate):
    module = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).eval()
    assert simulate(model=module, data=clients_of(SIZES)).state_dict()["1.running_mean"].all()


def test_only_freezes_what_it_leaves_out_and_thaws_nothing_else(simulate):
    def block():
        return nn.Sequential(nn.BatchNorm1d(4, affine=False), nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False))

    module = nn.Sequential(OrderedDict(body=block(), head=block(), out=nn.Linear(4, 3).requires_grad_(False)))
    trained = simulate({"train.only": ["head", "out"]}, model=module, data=clients_of(SIZES)).state_dict()
    changed = {name.rpartition(".")[0] for name, value in module.state_dict().items() if not value.equal(trained[name])}
    assert changed == {"head.0", "head.1", "out"}


@ENGINES
def test_runs_in_threads_end_as_they_do_alone(simulate, engine):
    noise = zoo.Apply(lambda x: x + random.random() + np.random.rand())  # noqa: NPY002
    module = nn.Sequential(
        nn.Linear(4, 16), nn.Dropout(), *[noise] * ("sequential" in engine.values()), nn.Linear(16, 3)
    )
    data = clients_of([40] * 4)

    def weights(seed):
        return simulate(engine | {"rounds": 15, "seed": seed}, model=module, data=data).state_dict()

    alone = list(map(weights, (1, 2, 3)))
    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(weights, (1, 2, 3))), alone, rtol=0, atol=0)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x, need_weights=False)[0] + F.scaled_dot_product_attention(x, x, x, is_causal=True)


class Masking(nn.TransformerEncoder):
    def __init__(self):
        super().__init__(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)

    def forward(self, x):
        return super().forward(x, src_key_padding_mask=x[:, :, 0] == 0)


@pytest.mark.parametrize("build", [Attending, Masking, lambda: nn.Sequential(nn.RMSNorm(8), Attending())])
def test_attention_exports(simulate, build):
    module = nn.Sequential(build(), nn.Flatten(), nn.Linear(40, 3))
    run = simulate({"rounds": 1}, model=module, data=clients_of([9], shape=(5, 8)))
    assert fedplat.export(run, model=module).stat().st_size > 1000
