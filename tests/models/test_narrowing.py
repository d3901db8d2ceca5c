import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fedplat.core import seeding, trees
from fedplat.models import frozen, networks
from fedplat.models.clone import attributes, copy_of, first_copy, is_stock
from fedplat.models.narrowing.narrow import CannotNarrow, find_channels
from tests.models.narrow_zoo import OTHERS, REFUSED, SEPARABLE, Net, batch, random_network


def channels_of(module, inputs):
    return find_channels(module, lambda own: own(inputs))


def tensors_of(module):
    return dict((*module.named_parameters(), *module.named_buffers()))


def randomised(module):
    for own in tensors_of(module).values():
        if own.is_floating_point():
            own.detach().add_(torch.rand(own.shape) / 4 - 0.1)
    return module


def loaded(channels, whole, width, shift):
    narrow, places = channels.module(width), channels.indices(width, shift)
    for name, own in tensors_of(narrow).items():
        assert (places[name].shape, places[name].dtype) == (own.shape, torch.int64)
        own.detach().copy_(tensors_of(whole)[name].take(places[name]))
    return narrow.eval()


def zeroed_outside(module, places):
    own = copy_of(module, training=False)
    for name, parameter in own.named_parameters():
        parameter.detach().mul_(torch.zeros_like(parameter).put_(places[name], torch.ones(places[name].shape)))
    return own


def check_window(whole, inputs, width, shift):
    channels = channels_of(randomised(whole), inputs)
    narrow = loaded(channels, whole, width, shift)
    assert trees.size(list(narrow.parameters())) < trees.size(list(whole.parameters()))
    wanted = zeroed_outside(whole, channels.indices(width, shift))(inputs)
    torch.testing.assert_close(narrow(inputs), wanted, rtol=1e-4, atol=1e-5)
    assert channels.left_whole == ()
    return narrow


@pytest.mark.parametrize("seed", range(20))
def test_a_window_of_a_random_network_is_the_whole_with_the_rest_zeroed(seed):
    check_window(*random_network(seed), width=(0.2, 0.4, 0.6)[seed % 3], shift=seed)


@pytest.mark.parametrize("name", SEPARABLE)
def test_a_window_is_the_whole_with_the_rest_zeroed(name):
    build, data = SEPARABLE[name]
    check_window(build(), batch(**data), width=0.6, shift=4)


@pytest.mark.parametrize("name", OTHERS)
def test_the_narrowest_copy_trains_and_the_module_is_left_alone(name):
    build, data = OTHERS[name]
    whole, inputs = build(), batch(**data)
    before = attributes(whole), trees.cloned((tensors_of(whole), inputs)), seeding.states()
    narrow = channels_of(whole, inputs).module(0.01)
    assert (attributes(whole), seeding.states()) == (before[0], before[2])
    torch.testing.assert_close((tensors_of(whole), inputs), before[1], rtol=0, atol=0)
    assert trees.size(list(narrow.parameters())) < trees.size(list(whole.parameters()))
    outputs = trees.tensors(narrow(inputs.clone()))
    assert [own.shape for own in outputs] == [own.shape for own in trees.tensors(whole(inputs))]
    sum(own.sum() for own in outputs).backward()
    assert all(own.grad.isfinite().all() for own in narrow.parameters())


def stack(a, b, c):
    return nn.Sequential(
        *(nn.Conv2d(2, a, 3), nn.BatchNorm2d(a, affine=False), nn.Conv2d(a, 2 * a, 3, groups=a), nn.PReLU(2 * a)),
        *(nn.ConvTranspose2d(2 * a, 2 * b, 1), nn.GroupNorm(2, 2 * b), nn.Conv2d(2 * b, c, 3), nn.InstanceNorm2d(c)),
        *(nn.LayerNorm([c, 2, 2]), nn.Flatten(), nn.Linear(4 * c, 3).requires_grad_(False)),
    )


@pytest.mark.parametrize(("width", "sizes"), [(1, (5, 4, 100)), (0.5, (3, 2, 50)), (0.07, (1, 1, 7))])
def test_a_narrow_copy_is_as_if_it_had_been_built_narrow(width, sizes):
    whole, built = randomised(stack(5, 4, 100)), stack(*sizes)
    channels = channels_of(whole, batch((2, 8, 8)))
    narrow = channels.module(width)
    assert is_stock(narrow)
    assert attributes(narrow) == attributes(built)
    described = [[(n, t.shape, t.requires_grad) for n, t in tensors_of(own).items()] for own in (narrow, built)]
    assert described[0] == described[1]
    torch.testing.assert_close(tensors_of(narrow), tensors_of(loaded(channels, whole, width, 0)), rtol=0, atol=0)
    assert torch.equal(narrow[0].weight, whole[0].weight[: sizes[0]])


def test_a_recurrent_layer_states_its_new_sizes():
    narrow = channels_of(networks.TokenLstm(11, 6, 8, 2, False), batch((5,), 11)).module(0.5)
    assert repr(narrow) == repr(networks.TokenLstm(11, 3, 4, 2, False))


def test_the_window_rolls_over_every_entry():
    whole = networks.mlp((6,), [5], 3)
    channels = channels_of(whole, batch((6,)))
    windows = [channels.indices(0.4, shift) for shift in range(7, 12)]
    assert [own["1.bias"].tolist() for own in windows] == [[2, 3], [3, 4], [4, 0], [0, 1], [1, 2]]
    for name, own in whole.named_parameters():
        counts = torch.cat([window[name].flatten() for window in windows]).bincount()
        assert counts.tolist() == [5 if name == "3.bias" else 2] * own.numel()


@pytest.mark.parametrize(("groups", "left", "taken"), [(2, 2, [5, 0, 1, 11, 6, 7]), (6, 3, [10, 11, 0, 1, 2, 3])])
def test_group_norm_keeps_together_the_channels_that_were(groups, left, taken):
    whole = nn.Sequential(nn.Conv1d(2, 12, 1), nn.GroupNorm(groups, 12), nn.Conv1d(12, 3, 1))
    channels = channels_of(whole, batch((2, 4)))
    assert channels.module(0.5)[1].num_groups == left
    assert channels.indices(0.5, 5)["1.weight"].tolist() == taken


def test_only_weights_whose_inputs_are_cut_have_a_share():
    shares = channels_of(stack(5, 4, 10), batch((2, 8, 8))).fan_in_shares(0.25)
    assert shares == {"4.weight": 2 / 5, "6.weight": 1 / 4, "10.weight": 3 / 10}
    shares = channels_of(networks.TokenLstm(11, 3, 8, 1, False), batch((5,), 11)).fan_in_shares(0.5)
    assert shares == {"lstm.weight_ih_l0": 2 / 3, "lstm.weight_hh_l0": 1 / 2, "head.weight": 1 / 2}


def test_a_tied_weight_stays_tied():
    build, data = OTHERS["tied"]
    channels = channels_of(build(), batch(**data))
    narrow, places = channels.module(0.5), channels.indices(0.5, 1)
    assert narrow.decode.weight is narrow.embed.weight
    assert (narrow.decode.in_features, places["decode.weight"].shape) == (3, (11, 3))


@pytest.mark.parametrize("flatten", [lambda x: x.view(-1, 16), lambda x: x.view(-1, 4, 4).flatten(1)])
def test_a_fixed_size_keeps_only_its_own_group_whole(flatten):
    def forward(self, x):
        return self.last(F.relu(self.fc(flatten(self.second(self.first(x))))))

    layers = {
        "first": nn.Conv2d(2, 6, 1),
        "second": nn.Conv2d(6, 4, 7),
        "fc": nn.Linear(16, 8),
        "last": nn.Linear(8, 3),
    }
    channels = find_channels(Net(forward, **layers), lambda own: own(torch.ones(4, 2, 8, 8)))
    narrow = channels.module(0.5)
    assert (narrow.first.out_channels, narrow.second.out_channels, narrow.fc.out_features) == (3, 4, 4)
    assert ["gives view a fixed size" in reason for reason in channels.left_whole] == [True]


def test_outputs_stay_whole_whatever_is_made_of_them():
    def forward(self, x):
        features = self.second(self.first(x))
        return {"loss": F.cross_entropy(self.head(features), torch.arange(3)), "more": [features]}

    whole = Net(forward, first=nn.Linear(6, 8), second=nn.Linear(8, 4), head=nn.Linear(4, 5))
    narrow = channels_of(whole, batch((6,))).module(0.5)
    assert [layer.out_features for layer in narrow.children()] == [4, 4, 5]


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_layer(name):
    build, data, start = REFUSED[name]
    with pytest.raises(CannotNarrow) as refusal:
        channels_of(build(), batch(**data))
    assert str(refusal.value).startswith(start)
    assert not str(refusal.value).endswith(".")


def test_an_adapter_is_cut_in_its_rank_alone():
    import peft
    import transformers

    sizes = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    base = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes, intermediate_size=8))
    config = peft.LoraConfig(task_type="SEQ_CLS", r=5, lora_alpha=15, target_modules=["value", "word_embeddings"])
    whole, tokens = randomised(first_copy(peft.get_peft_model(base, config))), batch((5,), 11)
    value = "base_model.model.bert.encoder.layer.0.attention.self.value"
    whole.get_submodule(value).lora_A.requires_grad_(False)
    channels = channels_of(whole, tokens)
    narrow, places = loaded(channels, whole, 0.5, 4), channels.indices(0.5, 4)
    torch.testing.assert_close(narrow(tokens).logits, zeroed_outside(whole, places)(tokens).logits)
    layer = narrow.get_submodule(value)
    assert (layer.r, layer.scaling) == ({"default": 3}, {"default": 3})
    assert (layer.lora_A.default.out_features, layer.lora_A.default.weight.requires_grad) == (3, False)
    assert places[f"{value}.lora_B.default.weight"][0].tolist() == [4, 0, 1]
    smaller = [name for name, own in whole.named_parameters() if places[name].numel() < own.numel()]
    assert [".lora_" in name for name in smaller] == [True] * 4
    assert layer.base_layer.weight is frozen.shared_in(whole)[f"{value}.base_layer.weight"]
    assert channels.fan_in_shares(0.5) == {}
