"""A pretrained model trains as it does in a plain loop over transformers and peft, and only its adapter is kept."""

import copy
from collections import namedtuple
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from torch import nn

import fedplat
from fedplat import parts
from fedplat.config.load import Layer, resolve
from fedplat.data.federated import Samples
from fedplat.models.clone import copy_of, first_copy
from fedplat.models.cost import measure
from fedplat.models.frozen import shared_in
from fedplat.runner.prepare import prepare
from tests.helpers import assert_same_run, weight_gap, whole_and_resumed
from tests.plain_loop import fedavg, over_batches
from tests.threads import deploy
from tests.tiny_models import reviews, write_reviews

CLIENTS, TEST = [reviews(10, 0), reviews(7, 1)], reviews(12, 2)
LENGTH, RANK = 8, 2
Trained = namedtuple("Trained", ["run", "first"])


def settings(folder, lora=True, **data):
    """Two clients' texts in one file. They are classified unless `label` is none."""
    data = {"kind": "text", "text_column": "text", "client_column": "shop", "label": "mood", "length": LENGTH} | data
    return {
        "rounds": 2,
        "clients_per_round": 2,
        "data": data | {"path": write_reviews("all.csv", CLIENTS), "test_path": write_reviews("test.csv", [TEST])},
        "model": {"kind": f"hf:{folder}", "lora": {"rank": RANK} if lora else "none"},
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


def by_hand(folder, is_causal=False, lora=True):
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
            parameter.requires_grad &= "lora_A" not in name
    return Logits(network, -1 if is_causal else 0).train()


def assert_as_loop(run, first, module, clients, loss=nn.functional.cross_entropy):
    """Only the random start of the head and of A is fedplat's."""
    module.load_state_dict(first, strict=False)
    expected = fedavg(module, clients, lambda own: loss)
    torch.testing.assert_close(run.state_dict(), {name: expected[name] for name in first}, rtol=1e-3, atol=2e-5)
    assert any((expected[name] - first[name]).abs().max() > 1e-3 for name in first if "classifier" not in name)


@pytest.fixture(scope="module")
def runs(bert, gpt, tmp_path_factory):
    """Three runs, each with its first module, for all the tests that only read them."""
    found = {}
    with chdir(tmp_path_factory.mktemp("runs")):
        for name, experiment in (
            ("adapter", settings(bert)),
            ("whole", settings(bert, lora=False)),
            ("language", settings(gpt, label="none")),
        ):
            first = prepare(resolve([Layer.of(experiment)])).local.module
            found[name] = Trained(fedplat.simulate(experiment, out=Path(name).resolve()), first)
    return found


@pytest.mark.parametrize("name", ["adapter", "whole"])
def test_a_classifier_trains_as_in_a_plain_loop(bert, runs, name):
    clients = [(tokens_of(bert, texts), torch.tensor(labels)) for texts, labels in CLIENTS]
    assert_as_loop(runs[name].run, runs[name].first.state_dict(), by_hand(bert, lora=name == "adapter"), clients)


def test_a_language_model_trains_as_in_a_plain_loop(gpt, runs):
    import transformers

    tokenizer, clients = transformers.AutoTokenizer.from_pretrained(gpt), []
    for texts, _ in CLIENTS:
        tokens = torch.tensor(tokenizer("[BOS] " + "".join(f"{text} [EOS] " for text in texts))["input_ids"])
        rest = (0, -(len(tokens) - 1) % LENGTH)
        inputs, labels = nn.functional.pad(tokens[:-1], rest), nn.functional.pad(tokens[1:], rest, value=-100)
        clients.append((inputs.view(-1, LENGTH), labels.view(-1, LENGTH)))

    def loss(scores, labels):
        return nn.functional.cross_entropy(scores.mT, labels, reduction="none").sum(1) / (labels >= 0).sum(1)

    run, first = runs["language"]
    assert_as_loop(run, first.state_dict(), by_hand(gpt, is_causal=True), clients, loss)


@pytest.mark.parametrize("name", ["adapter", "language"])
def test_the_batched_engine_gives_the_same(runs, name, caplog):
    run = fedplat.simulate(runs[name].run.experiment, overrides={"engine.kind": "batched"})
    assert weight_gap(run, runs[name].run) < 1e-5
    assert "one by one" not in caplog.text


@pytest.mark.parametrize("name", ["adapter", "language"])
def test_sites_with_their_own_files_give_the_same(bert, gpt, runs, name):
    experiment = settings(bert) if name == "adapter" else settings(gpt, label="none")
    experiment["data"] |= {"path": "elsewhere.csv", "clients": 2}
    own = [write_reviews(f"{number}.csv", [client]) for number, client in enumerate(CLIENTS)]
    assert weight_gap(deploy(experiment | {"deploy": {"min_rows": 1}}, own=own), runs[name].run) == 0


def test_texts_from_python_give_the_same(bert, runs):
    import pandas as pd

    experiment = {key: value for key, value in settings(bert).items() if key != "data"}
    frame = pd.DataFrame(dict(zip(("text", "label"), CLIENTS[1], strict=True)))
    run, expected = fedplat.simulate(experiment, data=[CLIENTS[0], frame]), runs["adapter"].run
    assert weight_gap(run, expected) == 0
    assert fedplat.evaluate(run, TEST)["loss"] == pytest.approx(expected.summary["loss"])


def test_a_users_own_peft_model_trains_as_in_a_plain_loop_and_its_base_is_never_copied(bert):
    import transformers

    tokenizer, module = transformers.AutoTokenizer.from_pretrained(bert), by_hand(bert).network
    clients = [[{**tokenizer(text), "labels": label} for text, label in zip(*own, strict=True)] for own in CLIENTS]
    collate = transformers.DataCollatorWithPadding(tokenizer)
    expected = over_batches(module, [10, 7], lambda own, n, rows: own(**collate([clients[n][r] for r in rows])).loss)
    experiment = {key: value for key, value in settings(bert).items() if key not in ("data", "model")}
    state = fedplat.simulate(experiment, model=module, data=clients).state_dict()
    adapter = {name: value for name, value in expected.items() if ".lora_" in name or ".modules_to_save." in name}
    torch.testing.assert_close(state, adapter, rtol=1e-3, atol=2e-5)

    # As from_pretrained leaves it.
    module.get_base_model().eval()
    own, name = copy_of(first_copy(module)), "base_model.model.bert.embeddings.word_embeddings.weight"
    assert shared_in(own)[name].data_ptr() == module.get_parameter(name).data_ptr()
    assert all(layer.training for layer in own.modules())


def test_a_planned_and_compressed_run_resumes(bert):
    experiment = settings(bert) | {"fleet": "phones", "strategy": {"preset": "amble", "codec": "topk"}}
    whole, _, resumed = whole_and_resumed(fedplat.simulate, experiment, 1)
    assert_same_run(resumed, whole)


def test_only_the_adapter_and_the_head_are_sent_stored_and_given_gradients(runs):
    run, trained = runs["adapter"].run, 2 * 16 * RANK + 16 * 2 + 2
    assert run.setup["parameters"] == trained
    assert all(0 <= task["up_bytes"] - 4 * trained < 20 for task in run.tasks())
    assert all(".lora_" in name or ".modules_to_save." in name for name in run.state_dict())
    assert b"word_embeddings" not in (run.path / "checkpoint.safetensors").read_bytes()
    assert run.setup["sample_flops"] < 0.7 * runs["whole"].run.setup["sample_flops"]


def test_a_process_holds_the_frozen_weights_once(runs):
    run, first = runs["adapter"]
    second = resolve([Layer.of(run.experiment)]).model.build((LENGTH,), 3)
    name = "network.base_model.model.bert.embeddings.word_embeddings.weight"
    assert len({shared_in(own)[name].data_ptr() for own in (first, second, copy_of(first), copy.deepcopy(first))}) == 1


def test_the_mean_of_adapters_gives_the_mean_of_the_clients_weights(bert):
    """One full batch each, so that a client trains alike with and without the other."""

    def change(clients):
        experiment = {key: value for key, value in settings(bert).items() if key not in ("data", "clients_per_round")}
        experiment |= {"rounds": 1, "train": {"epochs": 3, "batch_size": 10, "lr": 0.5}}
        state = fedplat.simulate(experiment, data=clients).state_dict()
        a, b = (next(value for name, value in state.items() if f"value.lora_{part}" in name) for part in "AB")
        return b @ a

    mean = (10 * change(CLIENTS[:1]) + 7 * change(CLIENTS[1:])) / 17
    assert (change(CLIENTS) - mean).norm() < 1e-5 * mean.norm()


@pytest.mark.parametrize("name", ["adapter", "whole"])
def test_an_exported_classifier_loads_and_predicts_alike(bert, runs, name):
    import peft
    import transformers

    run, kind = runs[name].run, transformers.AutoModelForSequenceClassification
    folder = fedplat.export(run, "out")
    loaded = kind.from_pretrained(folder if name == "whole" else bert)
    loaded = loaded if name == "whole" else peft.PeftModel.from_pretrained(loaded, folder)
    scores = Logits(loaded, 0).eval()(tokens_of(folder, TEST[0]))
    assert nn.functional.cross_entropy(scores, torch.tensor(TEST[1])).item() == pytest.approx(run.summary["loss"])


def test_an_exported_language_model_goes_on_from_a_prompt_alike(gpt, runs):
    import peft
    import transformers

    folder = fedplat.export(run := runs["language"].run, "out")
    loaded = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(gpt), folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chances = loaded(tokenizer("[BOS] the film", return_tensors="pt")["input_ids"]).logits[0, -1].softmax(0).detach()
    (row,) = fedplat.predict(run, ["the film"]).itertuples()
    assert (row.prediction, row.confidence) == (tokenizer.decode(chances.argmax()), pytest.approx(chances.max().item()))


def test_frozen_layers_cost_no_weight_gradients():
    """A product takes 2 FLOPs a weight, as does the gradient of its weight, and that of its inputs."""
    module, inputs = nn.Sequential(*(nn.Linear(10, 10) for _ in range(3))), torch.zeros(4, 10)
    assert measure(module, Samples(inputs, inputs)).sample_flops == 200 * (3 + 3 + 2)
    module[1:].requires_grad_(False)
    assert measure(module, Samples(inputs, inputs)).sample_flops == 200 * (3 + 1 + 2)
    module.requires_grad_(False)[2].requires_grad_(True)
    assert measure(module, Samples(inputs, inputs)).sample_flops == 200 * (3 + 1)


def test_under_heterofl_a_weak_client_trains_the_first_ranks(bert):
    class Halves(parts.Planner):
        def plan(self, context, cohort):
            return [parts.Plan(batch_size=4, steps=2, lr=0.1, width=0.5) for _ in cohort]

    narrow = settings(bert) | {"strategy": {"preset": "heterofl", "planner": Halves(), "transform.widths": [0.5]}}
    run = fedplat.simulate(narrow, out="narrow")
    adapters = [tensor for name, tensor in run.state_dict().items() if "lora_B" in name]
    assert {(bool(tensor[:, 0].any()), bool(tensor[:, 1].any())) for tensor in adapters} == {(True, False)}
    spared = sum(len(tensor) for tensor in adapters)
    assert next(iter(run.tasks()))["up_bytes"] == pytest.approx(4 * (run.setup["parameters"] - spared), abs=5)
