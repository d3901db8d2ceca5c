"""Writes a trained model as peft or transformers would, and checks that they load it to the same scores."""

from __future__ import annotations

import copy
import tempfile
from pathlib import Path
from typing import Any

import torch

from fedplat.core.errors import InputError
from fedplat.core.files import check_new
from fedplat.data.hub import ModelFiles, loading
from fedplat.data.preprocessing import Preprocessing
from fedplat.data.tokenizers import ModelTokenizer
from fedplat.models.hugging_face.loading import pretrained
from fedplat.models.hugging_face.network import TextModel

#: Beside an adapter, the folder with the configuration to load its base with. That has the classes' names.
_BASE = "base"
#: Of the largest score, or of 1 if that is more.
_TOLERANCE = 1e-4
_TEXTS = ["A short text.", "Another text, which is rather longer than the first one."]


def save(module: TextModel, files: ModelFiles, known: Preprocessing, path: Path) -> float:
    """Into the new folder `path`, with the tokenizer. Returns how far the scores are off once it is loaded again."""
    check_new(path)
    tokenizer = ModelTokenizer(files)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
            with loading(files, "again once it is trained"):
                _write(copy.deepcopy(module).network, files, known, folder := Path(scratch, path.name))
                tokenizer.loaded.save_pretrained(folder)
                again = _read(folder, files, module.pad_token, None if module.is_causal else known.outputs)
            tokens = torch.from_numpy(tokenizer.rows("a trial", _TEXTS, known.input_shape[0], warns=False))
            with torch.no_grad():
                expected, found = module(tokens), TextModel(again, module.pad_token, module.is_causal).eval()(tokens)
            if not (gap := float((found - expected).abs().max() / expected.abs().max().clamp(min=1))) <= _TOLERANCE:
                raise InputError(f"model: saved and loaded again, its scores differ by {gap:.2g}. Nothing was written.")
            folder.rename(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from error
    return gap


def _write(network: Any, files: ModelFiles, known: Preprocessing, folder: Path) -> None:
    config = network.config
    config.use_cache, config.name_or_path = known.task == "next-token", files.name
    if known.task == "classification":
        config.id2label, config.label2id = dict(enumerate(known.classes)), {n: i for i, n in enumerate(known.classes)}
    if not hasattr(network, "peft_config"):
        network.save_pretrained(folder)
        return
    adapter = network.active_peft_config
    adapter.base_model_name_or_path, adapter.revision = files.name, files.revision
    # Left to decide, peft would ask the Hub whether the embeddings have changed.
    network.save_pretrained(folder, save_embedding_layers=False)
    # peft's model card is a form with nothing filled in.
    (folder / "README.md").unlink(missing_ok=True)
    config.save_pretrained(folder / _BASE)


def _read(folder: Path, files: ModelFiles, pad_token: int, outputs: int | None) -> Any:
    import peft

    if (folder / _BASE).exists():
        return peft.PeftModel.from_pretrained(pretrained(files, pad_token, outputs)[0], folder, torch_device="cpu")
    return pretrained(ModelFiles.at(folder), pad_token, outputs)[0]
