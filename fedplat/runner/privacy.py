"""Makes a run private: the parts that its server takes, and what its folder may not show."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fedplat.config.experiment import Experiment
from fedplat.config.noise import at_noise, check_budget, epsilon_after
from fedplat.config.toml_files import Document
from fedplat.core import extras, run_format
from fedplat.core.errors import InputError
from fedplat.core.run_format import RoundRecord, Status, TaskRecord
from fedplat.core.weights import Layout
from fedplat.pipeline.downlink import without_clients
from fedplat.runner.folder import DATA_HASH
from fedplat.server.checkpoint import Checkpoint
from fedplat.server.record_filters import RecordFilter, Records
from fedplat.server.state import Server
from fedplat.strategies.privacy import CLIP, ClipAndNoise, FixedCountMean, InTurns, PoissonSelector
from fedplat.strategies.selectors import Selector

#: The entries of setup.json that say nothing of any client. The others are left out, or blank.
_PUBLIC_SETUP = {
    *("format", "versions", "hardware", "first_release", "mode", "engine", "fallback", "device", "threads"),
    *("parameters", "pretrained", "factorised", "output_kind", "sample_flops", "class_names", "up_bytes_estimated"),
}
_BLANK_SETUP: dict[str, Any] = {
    "data_hash": None,
    "samples": None,
    "client_names": [],
    "label_counts": {},
    "tuning": {},
}


def as_begun(experiment: Experiment, folder: Path) -> Experiment:
    """With the noise that followed from its target when the run in `folder` began."""
    privacy, path = experiment.privacy, folder / run_format.EXPERIMENT
    if privacy.noise is not None or not privacy.is_on or not path.is_file():
        return experiment
    noise = Document.read(path).table.get("privacy", {}).get("noise")
    return at_noise(experiment, noise) if isinstance(noise, float) else experiment


def check(experiment: Experiment, layout: Layout) -> None:
    """What can be refused only once the model and the number of clients are known."""
    extras.require("privacy", "privacy", "dp_accounting")
    if layout.buffer_names or layout.extras:
        raise InputError(
            f"privacy: the model's buffer {[*layout.buffer_names, *layout.extras][0]} would be averaged with no "
            "noise. Use GroupNorm in place of BatchNorm, or register a constant buffer with persistent=False."
        )
    check_budget(experiment)


def private_server(server: Server) -> Server:
    """A round waits for everyone whose coin came up or whose turn it is, however many that is."""
    clients, wanted = server.clients, server.clients_per_round
    selector: Selector = PoissonSelector(chance=wanted / clients, clients=clients)
    if server.strategy.secure.is_on:
        selector = InTurns(clients=clients, each_round=wanted)
    parts = {"selector": selector, "aggregator": FixedCountMean(count=server.clients_per_round)}
    return replace(server, strategy=server.strategy.model_copy(update=parts), clients_per_round=server.clients)


@dataclass(frozen=True)
class PrivateRecords(RecordFilter):
    """A private run names no client, and records nothing that training gave without noise."""

    experiment: Experiment
    #: A dry run's counts, bytes and times are what it is for.
    is_dry: bool
    has_secret = True
    shows_counts = False

    def setup(self, setup: dict[str, Any]) -> dict[str, Any]:
        public = {key: value for key, value in setup.items() if key in _PUBLIC_SETUP}
        counts = dict.fromkeys(("clients", "selectable_clients"), self.experiment.data.clients)
        return public | _BLANK_SETUP | counts | {"identity": _without_data_hash(setup["identity"])}

    def round(self, record: RoundRecord, tasks: list[TaskRecord]) -> Records:
        epsilon = epsilon_after(self.experiment, record.round)
        return replace(record, epsilon=epsilon, train_loss=None, density=None, union=None, residual_norm=None), []

    def final(self, record: RoundRecord) -> RoundRecord:
        is_withheld = self.experiment.privacy.withholds_records and not self.is_dry
        return RoundRecord.withheld(record.as_dict()) if is_withheld else record

    def conclude(self, checkpoint: Path, status: Status) -> None:
        """Keep only what follows from the noisy models. The keys go, so a run that is extended draws new ones."""
        if status is Status.DIVERGED:
            # Rounds after the checkpoint have been shown, and must not be run again with other noise.
            checkpoint.unlink(missing_ok=True)
        elif checkpoint.exists():
            whole = Checkpoint.load(checkpoint, torch.device("cpu"))
            parts = {
                "optimizer": whole.parts.get("optimizer", {}),
                "downlink": without_clients(whole.parts.get("downlink", {})),
            }
            if CLIP in (own := whole.parts.get(ClipAndNoise.name, {})):
                parts[ClipAndNoise.name] = {CLIP: own[CLIP]}
            identity = _without_data_hash(whole.identity)
            replace(whole, identity=identity, parts=parts, clients={}, in_flight={}, tuning={}).save(checkpoint)


def _without_data_hash(identity: dict[str, Any]) -> dict[str, Any]:
    """The hash would tell whether a guess at the data is right."""
    return {key: value for key, value in identity.items() if key != DATA_HASH}
