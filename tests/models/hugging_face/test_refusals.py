"""What is wrong with a pretrained model, or with its texts, is said before the run."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

import fedplat
from fedplat.config.load import Layer, resolve
from fedplat.data.hub import ModelFiles
from fedplat.deployment.signature import difference
from fedplat.deployment.site import SiteConfig
from fedplat.runner.job import offered_job
from fedplat.runner.site import open_site
from tests.models.hugging_face.test_training import CLIENTS, settings
from tests.threads import site_of
from tests.tiny_models import save_model, write_reviews


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.kind": "hf:"}, "Add a name or a folder"),
        ({"model.kind": "hf:./gone"}, "gone is not a folder on this machine"),
        ({"model": {"kind": "lstm"}}, "texts with a data.label need a pretrained model"),
        ({"model.lora.targets": ["querry"]}, "no layer 'querry'. Did you mean 'query'"),
        ({"model.length": 20}, "For files, set data.length"),
        ({"data.length": 200}, "takes at most 128 tokens"),
        ({"data.label": "none"}, "Name a causal language model|not be a causal language model"),
        ({"data.label": "text"}, "Give each column one role"),
        ({"data": {"kind": "digits"}}, "a pretrained model reads texts"),
        ({"strategy": "pufferfish"}, "which is factors already"),
    ],
)
def test_settings_that_cannot_work(bert, overrides, message):
    with pytest.raises(fedplat.InputError, match=message):
        fedplat.simulate(settings(bert), overrides=overrides)


def test_a_models_own_code_is_never_run(bert):
    folder = shutil.copytree(bert, Path("remote"))
    (folder / "own.py").write_text("open('ran', 'w')")
    config = json.loads((folder / "config.json").read_text())
    names = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own", "auto_map": names}))
    with pytest.raises(fedplat.InputError, match="needs code of its own, which is never run"):
        fedplat.simulate(settings(folder))
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.safetensors", "pickles, which could run code"),
        ("tokenizer.json", "no tokenizer"),
        ("config.json", "no config"),
    ],
)
def test_a_folder_that_lacks_a_file(bert, name, message):
    (shutil.copytree(bert, Path("partial")) / name).rename("partial/pytorch_model.bin")
    with pytest.raises(fedplat.InputError, match=message):
        fedplat.simulate(settings("partial"))


def test_a_model_in_the_cache_needs_no_request_and_another_says_that_it_is_missing(bert, monkeypatch):
    from huggingface_hub import constants

    snapshot = shutil.copytree(bert, Path("cache/models--us--tiny/snapshots", commit := "0" * 40))
    Path("cache/models--us--tiny/refs").mkdir()
    Path("cache/models--us--tiny/refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "cache")
    assert ModelFiles("hf:us/tiny").folder().resolve() == snapshot.resolve()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with (
        ExitStack() as stack,
        pytest.raises(fedplat.InputError, match="'us/other' is no folder, is not in this machine's cache"),
    ):
        site_of(stack, 0, settings("us/other"), data=write_reviews("own.csv", CLIENTS[:1]))


def test_a_site_may_keep_the_model_anywhere_but_not_with_other_weights(bert):
    experiment = resolve([Layer.of(settings(bert))]).counted(2)
    job = offered_job(experiment, has_partitions=True).model_copy(update={"classes": 2})

    def signature(folder):
        with open_site(resolve([Layer.of(settings(folder))]), SiteConfig(number=0, state=Path("state"))) as site:
            return site.open(job).signature

    servers = signature(bert)
    assert difference(servers, signature(shutil.copytree(bert, "copy"))) is None
    assert "differs from the server's in its weights" in difference(servers, signature(save_model("other", seed=1)))


def test_a_run_is_not_used_with_other_weights_than_it_had(bert):
    run = fedplat.simulate(settings(shutil.copytree(bert, Path("base"))))
    save_model("base", seed=1)
    with pytest.raises(fedplat.InputError, match="the model differs"):
        fedplat.simulate(out=run.path, resume=True, overrides={"rounds": 3})
    with pytest.raises(fedplat.InputError, match="differs in its weights"):
        fedplat.predict(run, ["good"])
    with pytest.raises(fedplat.InputError, match="differs in its weights"):
        fedplat.simulate(settings("base"), overrides={"train.start_from": run.path})
