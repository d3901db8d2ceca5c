"""Puts a real client together for each variant of a job's model."""

from __future__ import annotations

import hashlib
import logging
import secrets
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.real import Emulation, RealClient
from fedplat.clients.reporting import Reporter
from fedplat.clients.state.site_file import StateFile
from fedplat.compression.wire_codec import Dense
from fedplat.config.experiment import Experiment
from fedplat.core.errors import InputError, describe
from fedplat.core.weights import WHOLE, Weights
from fedplat.data.federated import label_counts
from fedplat.data.views import all_held_out
from fedplat.deployment.job import ModelSignature
from fedplat.deployment.site import SiteConfig
from fedplat.runner.own_models import write_site_model
from fedplat.runner.prepare import fleet_of
from fedplat.runner.strategy import pipeline_of, upload_bytes
from fedplat.runner.variants import Variant
from fedplat.secure.protocol.participant import Trust

if TYPE_CHECKING:
    pass

events = logging.getLogger("fedplat.events")


@dataclass(frozen=True)
class ClientMaker:
    experiment: Experiment
    config: SiteConfig
    has_own_data: bool
    #: The rows that must stand behind a score or a count.
    min_rows: int
    trust: Trust | None

    def clients(self, variants: Mapping[str, Variant], signature: ModelSignature) -> dict[str, RealClient]:
        device = variants[WHOLE].local.device
        identity = hashlib.sha256(repr((signature.structure, signature.input_shape, str(device))).encode()).hexdigest()
        file = StateFile(self.config.state, identity, device)
        return {name: self._client(variant, file) for name, variant in variants.items()}

    def _client(self, variant: Variant, file: StateFile) -> RealClient:
        strategy, reporter = self.experiment.strategy, self._reporter(variant.local, file)
        clients = {
            width: RealClient(
                number=self.config.number,
                local=own.local,
                pipeline=pipeline_of(self.experiment, own.local, windows=variant.windows, trust=self.trust),
                reporter=reporter,
                file=file,
                # The model's steps are the whole one's.
                down_codec=strategy.downlink if width == 1 else Dense(),
                up_bytes=upload_bytes(self.experiment, own.local.layout),
                emulation=self._emulation(variant, width),
                keep_model=partial(self._keep_model, variant),
            )
            for width, own in variant.widths.items()
        }
        client = clients.pop(1.0)
        client.narrower = clients
        if not (variant.local.keeps_own or variant.local.is_personal):
            variant.local.layout.release(variant.local.module)
        try:
            client.warm_up()
        except Exception as error:
            raise InputError(f"model: it cannot be trained on {variant.local.device}: {describe(error)}") from error
        return client

    def _keep_model(self, variant: Variant, model: Weights, own: Mapping[str, Tensor]) -> None:
        folder = write_site_model(self.config.state, self.experiment, variant, self.config.number, model, own)
        events.info("This site's own model is in %s.", folder)

    def _reporter(self, local: LocalTraining, file: StateFile) -> Reporter:
        noise, seed = self.experiment.strategy.clustering.label_noise, self.experiment.seed
        if noise and self.has_own_data:
            # The server knows the experiment's seed, and could subtract noise that was drawn from it.
            secret = file.values.setdefault("noise_seed", secrets.randbits(63))
            file.save()
            # With the same noise on other counts, the difference would show exactly.
            seed = secret + (zlib.crc32(repr(label_counts(local.data, [self.config.number])).encode()) << 64)
        if self.config.scores_all:
            local = replace(local, data=all_held_out(local.data, self.experiment.labels, self.experiment.seed))
        return Reporter(local, noise, seed, self.min_rows)

    def _emulation(self, variant: Variant, width: float) -> Emulation | None:
        """The client draws the speeds, jitter and dropouts that the simulator would draw for it."""
        if (fleet := self.config.emulated) is None:
            return None
        client = [self.config.number]
        population = fleet_of(self.experiment.model_copy(update={"fleet": fleet}), np.ones(0, np.int64), variant)
        (name,), (max_batch,) = population.device_names(client), population.max_batch(client)
        threads = next(device.threads for device in fleet.devices if device.name == name)
        torch.set_num_threads(min(threads or 1024, torch.get_num_threads()))
        (widest,) = population.widths(client)
        return Emulation(
            name, lambda round: population.conditions(client, round, width)[0], max_batch, fleet.detect_s, widest
        )
