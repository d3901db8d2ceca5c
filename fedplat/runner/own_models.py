"""Stores clients' own models when a run ends: a simulation's in its folder, and a site's in that site's."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor, nn

from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.engines.settings import Choice
from fedplat.config.experiment import Experiment
from fedplat.core import run_format
from fedplat.core.files import OWN_MODEL, write_atomically
from fedplat.core.run_format import Mode
from fedplat.core.weights import Weights
from fedplat.models.frozen import origin_of
from fedplat.runner.plain_run import write_plain_run
from fedplat.runner.variants import Variant


def write_own_models(folder: Path, local: LocalTraining, models: Iterable[tuple[int, Mapping[str, Tensor]]]) -> None:
    """A file has only the entries in which that client's model differs from the global one.

    The mean of their local layers comes last, and so shows that all are there.
    """
    names, means = _stored_names(local.module), dict[str, Tensor]()

    def write(name: str, tensors: Mapping[str, Tensor]) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / name, _as_file(_entries(names, tensors)), durable=False)

    for count, (client, own) in enumerate(((client, own) for client, own in models if own), 1):
        write(run_format.own_model_of(client), own)
        for name in local.layout.local:
            # A buffer of integers is a count, which has no use for a mean.
            is_mixed = name in means and own[name].is_floating_point()
            means[name] = means[name].lerp(own[name], 1 / count) if is_mixed else own[name]
    write(run_format.MEAN_LAYERS, means)


def write_site_model(
    state: Path, experiment: Experiment, variant: Variant, client: int, model: Weights, own: Mapping[str, Tensor]
) -> Path:
    """As a run folder with no rounds, so that whatever takes a run's model takes this one."""
    local, folder = variant.local, state / OWN_MODEL
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(0o700)
    entries = variant.global_model(Choice("sequential")).state_dict(model) | _entries(_stored_names(local.module), own)
    write_atomically(folder / run_format.MODEL, _as_file(entries))
    write_atomically(folder / run_format.PREPROCESSING, local.data.preprocessing.as_json())
    facts = {"client": client, "clients": 1, "samples": int(local.data.sizes[client])}
    known = {"class_names": list(local.data.class_names), "output_kind": local.evaluator.criterion.output_kind}
    write_plain_run(folder, experiment, Mode.SITE, facts | known | {"pretrained": origin_of(local.module) or None})
    return folder


def _stored_names(module: nn.Module) -> dict[str, str]:
    """For each entry of the state dict, the tensor's name in a layout. Those of a tied tensor share one."""
    names = {id(tensor): name for name, tensor in (*module.named_parameters(), *module.named_buffers())}
    return {entry: names[id(value)] for entry, value in module.state_dict(keep_vars=True).items() if id(value) in names}


def _entries(names: Mapping[str, str], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {entry: own[name].contiguous().clone() for entry, name in names.items() if name in own}


def _as_file(entries: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save(entries, {"format": "pt"})
