"""Finds a pretrained model's files. This is the only place that may go to the network for them."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedplat.core import extras, hub_names
from fedplat.core.errors import InputError, describe

log = logging.getLogger("fedplat")
#: Every loader of transformers is given these, and a folder.
LOCAL_AND_NO_CODE: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
_CONFIG, _WEIGHTS, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
#: The configuration, the tokenizer and the weights. Code and pickles are never fetched.
_FETCHED = ["*.json", "vocab.txt", "merges.txt", "chat_template.jinja", "*.model", "model*.safetensors"]
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")


@dataclass(frozen=True)
class ModelFiles:
    #: As `model.kind` has it.
    kind: str
    revision: str | None = None

    @classmethod
    def at(cls, folder: Path) -> ModelFiles:
        return cls(f"{hub_names.PREFIX}{folder.resolve()}")

    @property
    def name(self) -> str:
        return self.kind.removeprefix(hub_names.PREFIX)

    def folder(self) -> Path:
        """One that holds the whole model. A model that is in the Hub's cache is taken from there, with no request."""
        extras.require(f"model.kind: {self.kind}", "pretrained", "transformers", "peft")
        folder = hub_names.folder_of(self.kind) or self._cached() or self._downloaded()
        if problem := _what_is_wrong(folder):
            raise InputError(f"model.kind: {self.name} {problem}")
        return folder

    def files(self) -> list[Path]:
        """Those that make the model. A copy of it has the same."""
        folder = self.folder()
        return sorted({file for pattern in _FETCHED for file in folder.glob(pattern)})

    def _cached(self) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        with suppress(ValueError):
            config = try_to_load_from_cache(self.name, _CONFIG, revision=self.revision)
            if isinstance(config, str) and not _what_is_wrong(Path(config).parent):
                return Path(config).parent
        return None

    def _downloaded(self) -> Path:
        from huggingface_hub import constants, snapshot_download

        log.info("Fetching %s from the Hugging Face Hub.", self.name)
        # With telemetry, the Hub's client makes a request of its own, and describes this machine in the others.
        before, constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_TELEMETRY, True
        try:
            found = snapshot_download(self.name, revision=self.revision, allow_patterns=_FETCHED, ignore_patterns="*/*")
        except Exception as error:
            raise InputError(
                f"model.kind: {self.name!r} is no folder, is not in this machine's cache, and could not be fetched "
                f"from the Hugging Face Hub ({describe(error)}). Check the name, or copy the model here and name its "
                "folder as 'hf:./FOLDER'."
            ) from error
        finally:
            constants.HF_HUB_DISABLE_TELEMETRY = before
        return Path(found)


def _what_is_wrong(folder: Path) -> str | None:
    if not folder.is_dir():
        return "is not a folder on this machine. Copy the model there, or name it as on the Hugging Face Hub."
    if (folder / "adapter_config.json").exists():
        return "holds an adapter. Name the model that it adapts, or merge the two with peft's merge_and_unload."
    if not (folder / _CONFIG).is_file():
        return f"has no {_CONFIG}. Save a model there with save_pretrained."
    try:
        config = dict(json.loads((folder / _CONFIG).read_bytes()))
        is_sharded = (folder / _INDEX).is_file() and not (folder / _WEIGHTS).is_file()
        shards = set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()) if is_sharded else {_WEIGHTS}
        shards = {config["transformers_weights"]} if "transformers_weights" in config else shards
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        return f"has a damaged {_CONFIG} or {_INDEX}: {describe(error)}"
    if not all(str(name).endswith(".safetensors") and (folder / name).is_file() for name in shards):
        return (
            f"lacks its weights as {_WEIGHTS}. Other formats are pickles, which could run code. If you trust the "
            "model, load it yourself and save it again with save_pretrained."
        )
    if "quantization_config" in config:
        return "is quantised, and training is in float32. Name the model that it was made from."
    if not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
        return "has no tokenizer. It should be a model of text, with its tokenizer saved in the same folder."
    return None


@contextmanager
def loading(files: ModelFiles, what: str) -> Iterator[None]:
    """Around calls of transformers: without its reports and progress bars, and with its errors as ours."""
    from transformers.utils import logging as reports

    level, had_bars = reports.get_verbosity(), reports.is_progress_bar_enabled()
    reports.set_verbosity_error()
    reports.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = "it needs code of its own, which is never run." if "custom code" in str(error) else describe(error)
        raise InputError(f"model.kind: {files.name} cannot be loaded {what}: {cause}") from error
    finally:
        reports.set_verbosity(level)
        if had_bars:
            reports.enable_progress_bar()
