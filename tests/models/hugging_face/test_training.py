"""A pretrained model trains as it does in a plain loop over transformers and peft, and only its adapter is kept."""

import copy

import pytest
import torch
from torch import nn

import fedplat
from fedplat.config.load import Layer, resolve
from fedplat.models.clone import copy_of
from fedplat.models.cost import measure
from fedplat.models.frozen import shared_in
from fedplat.runner.prepare import prepare
from tests.helpers import assert_same_run, weight_gap
from tests.plain_loop import fedavg
from tests.threads import deploy
from tests.tiny_models import reviews, write_reviews

CLIENTS, TEST = [reviews(10, 0), reviews(7, 1)], reviews(12, 2)
LENGTH, RANK = 8, 2


def settings(folder, lora=True, **data):
    """Two clients' texts in one file. They are classified unless `label` is none."""
    data = {"kind": "text", "text_column": "text", "client_column": "shop", "label": "mood", "length": LENGTH} | data
    return {
        "rounds": 2,
        "clients_per_round": 2,
        "data": data | {"path": write_reviews("all.csv", CLIENTS), "test_path": write_reviews("test.csv", [TEST])},
        "model": {"kind": f"hf:{folder}"} | ({"lora": {"rank": RANK}} if lora is True else {"lora": lora or "none"}),
        "train": {"batch_size": 4, "lr": 0.1},
        "engine": {"device": "cpu", "kind": "sequential"},
        "output": {"report": False},
    }


def tokens_of(folder, texts):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer(texts, padding="max_length", max_length=LENGTH, return_tensors="pt")["input_ids"]


class Logits(nn.Module):
    def __init__(self, network, pad):
        super().__init__()
        self.network, self.pad = network, pad

    def forward(self, tokens):
        return self.network(input_ids=tokens, attention_mask=(tokens != self.pad).long()).logits


def by_hand(folder, is_causal=False, lora=True, train_a=False):
    """With transformers and peft alone."""
    import peft
    import transformers

    kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForSequenceClassification
    network = kind.from_pretrained(folder)
    if lora:
        task = "CAUSAL_LM" if is_causal else "SEQ_CLS"
        config = peft.LoraConfig(task_type=task, r=RANK, lora_alpha=2 * RANK, fan_in_fan_out=is_causal)
        network = peft.get_peft_model(network, config)
        for name, parameter in network.named_parameters():
            parameter.requires_grad &= train_a or "lora_A" not in name
    return Logits(network, -1 if is_causal else 0).train()


def first_module(experiment):
    return prepare(resolve([Layer.of(experiment)])).local.module


def assert_as_loop(experiment, module, clients, loss=nn.functional.cross_entropy):
    """Only the random start of the head and of A is fedplat's."""
    module.load_state_dict(first := first_module(experiment).state_dict(), strict=False)
    expected, run = fedavg(module, clients, lambda own: loss), fedplat.simulate(experiment)
    torch.testing.assert_close(run.state_dict(), {name: expected[name] for name in first}, rtol=1e-3, atol=2e-5)
    moved = [name for name in first if (expected[name] - first[name]).abs().max() > 1e-3]
    assert any("classifier" not in name for name in moved)
    return run


@pytest.mark.parametrize(("lora", "engine"), [(True, "sequential"), (True, "batched"), (False, "sequential")])
def test_a_classifier_trains_as_in_a_plain_loop(bert, lora, engine):
    clients = [(tokens_of(bert, texts), torch.tensor(labels)) for texts, labels in CLIENTS]
    experiment = settings(bert, lora) | {"engine": {"device": "cpu", "kind": engine}}
    assert assert_as_loop(experiment, by_hand(bert, lora=lora), clients).summary["engine"] == engine


@pytest.mark.parametrize("engine", ["sequential", "batched"])
def test_a_language_model_trains_as_in_a_plain_loop(gpt, engine):
    import transformers

    tokenizer, clients = transformers.AutoTokenizer.from_pretrained(gpt), []
    for texts, _ in CLIENTS:
        tokens = torch.tensor(tokenizer("[BOS] " + "".join(f"{text} [EOS] " for text in texts))["input_ids"])
        rest = (0, -(len(tokens) - 1) % LENGTH)
        inputs, labels = nn.functional.pad(tokens[:-1], rest), nn.functional.pad(tokens[1:], rest, value=-100)
        clients.append((inputs.view(-1, LENGTH), labels.view(-1, LENGTH)))

    def loss(scores, labels):
        return nn.functional.cross_entropy(scores.mT, labels, reduction="none").sum(1) / (labels >= 0).sum(1)

    experiment = settings(gpt, label="none") | {"engine": {"device": "cpu", "kind": engine}}
    run = assert_as_loop(experiment, by_hand(gpt, is_causal=True), clients, loss)
    assert all(".lora_" in name for name in run.state_dict())


def test_only_the_adapter_and_the_head_are_sent_and_stored(bert):
    run, trained = fedplat.simulate(settings(bert)), 2 * 16 * RANK + 16 * 2 + 2
    assert run.setup["parameters"] == trained
    assert all(0 <= task["up_bytes"] - 4 * trained < 20 for task in run.tasks())
    assert all(".lora_" in name or ".modules_to_save." in name for name in run.state_dict())
    assert b"word_embeddings" not in b"".join(file.read_bytes() for file in run.path.glob("*.safetensors"))


def test_a_process_holds_the_frozen_weights_once(bert):
    first, second = first_module(settings(bert)), first_module(settings(bert) | {"seed": 1})
    name = "network.base_model.model.bert.embeddings.word_embeddings.weight"
    modules = first, second, copy_of(first), copy.deepcopy(first)
    assert len({shared_in(module)[name].data_ptr() for module in modules}) == 1


def test_the_mean_of_adapters_gives_the_mean_of_the_clients_weights(bert):
    """One full batch each, so that a client trains alike with and without the other."""

    def change(clients, **lora):
        experiment = {"rounds": 1, "model": {"kind": f"hf:{bert}", "lora": lora}, "output": {"report": False}}
        experiment |= {"train": {"epochs": 5, "batch_size": 10, "lr": 0.5}, "engine": {"kind": "sequential"}}
        state = fedplat.simulate(experiment, data=clients).state_dict()
        a, b = (next(value for name, value in state.items() if f"value.lora_{part}" in name) for part in "AB")
        return b @ a

    def error(**lora):
        mean = (10 * change(CLIENTS[:1], **lora) + 7 * change(CLIENTS[1:], **lora)) / 17
        return (change(CLIENTS, **lora) - mean).norm() / mean.norm()

    assert error() < 1e-5 < 1e-3 < error(train_a=True)


def test_frozen_layers_cost_no_weight_gradients():
    """A product takes 2 FLOPs a weight, as does the gradient of its weight, and that of its inputs."""
    module, inputs = nn.Sequential(*(nn.Linear(10, 10) for _ in range(3))), torch.zeros(4, 10)
    assert measure(module, inputs).sample_flops == 200 * (3 + 3 + 2)
    module[1:].requires_grad_(False)
    assert measure(module, inputs).sample_flops == 200 * (3 + 1 + 2)
    module.requires_grad_(False)[2].requires_grad_(True)
    assert measure(module, inputs).sample_flops == 200 * (3 + 1)


def test_an_adapters_rounds_are_shorter_on_the_clock(bert):
    whole, adapted = (fedplat.simulate(settings(bert, lora), dry_run=True) for lora in (False, True))
    assert adapted.setup["sample_flops"] < 0.7 * whole.setup["sample_flops"]
    assert adapted.summary["clock_s"] < whole.summary["clock_s"]


def test_a_planned_and_compressed_run_resumes(bert):
    experiment = settings(bert) | {"rounds": 3, "fleet": "phones", "strategy": {"preset": "amble", "codec": "topk"}}
    fedplat.simulate(experiment | {"rounds": 2}, out="resumed")
    resumed = fedplat.simulate(out="resumed", resume=True, overrides={"rounds": 3})
    assert_same_run(resumed, fedplat.simulate(experiment))


def test_texts_from_python_give_what_the_file_gives(bert):
    import pandas as pd

    experiment = settings(bert)
    expected, frame = fedplat.simulate(experiment), pd.DataFrame(dict(zip(("text", "label"), CLIENTS[1], strict=True)))
    del experiment["data"]
    run = fedplat.simulate(experiment, data=[CLIENTS[0], frame], test_data=TEST)
    assert weight_gap(run, expected) == 0
    assert fedplat.evaluate(run, TEST)["loss"] == pytest.approx(fedplat.evaluate(expected, "test.csv")["loss"])


@pytest.mark.parametrize("label", ["mood", "none"])
def test_sites_with_their_own_files_give_the_simulators_model(bert, gpt, label):
    experiment = settings(gpt if label == "none" else bert, label=label) | {"strategy": {"codec": "topk"}}
    simulated, own = fedplat.simulate(experiment), [write_reviews(f"{n}.csv", [c]) for n, c in enumerate(CLIENTS)]
    experiment["data"] |= {"path": "elsewhere.csv", "clients": 2}
    assert weight_gap(deploy(experiment | {"deploy": {"min_rows": 1}}, own=own), simulated) == 0


@pytest.mark.parametrize("lora", [True, False])
def test_an_exported_classifier_loads_and_predicts_alike(bert, lora):
    import peft
    import transformers

    folder, kind = (
        fedplat.export(run := fedplat.simulate(settings(bert, lora))),
        transformers.AutoModelForSequenceClassification,
    )
    loaded = (
        peft.PeftModel.from_pretrained(kind.from_pretrained(bert), folder) if lora else kind.from_pretrained(folder)
    )
    chances = Logits(loaded, 0).eval()(tokens_of(folder, TEST[0])).softmax(1).detach()
    assert fedplat.predict(run, TEST[0])["p(good)"].tolist() == pytest.approx(chances[:, 1].tolist(), abs=1e-5)


def test_an_exported_language_model_goes_on_from_a_prompt_alike(gpt):
    import peft
    import transformers

    folder = fedplat.export(run := fedplat.simulate(settings(gpt, label="none")))
    loaded = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(gpt), folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chances = loaded(tokenizer("[BOS] the film", return_tensors="pt")["input_ids"]).logits[0, -1].softmax(0).detach()
    (row,) = fedplat.predict(run, ["the film"]).itertuples()
    assert (row.prediction, row.confidence) == (tokenizer.decode(chances.argmax()), pytest.approx(chances.max().item()))
