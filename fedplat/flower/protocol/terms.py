"""Decides whether a client trains the same thing as the server."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any

import torch

from fedplat.clients.engines.base import LocalTraining
from fedplat.core.errors import printable
from fedplat.core.settings import PASSED
from fedplat.data.federated import FederatedData
from fedplat.flower.protocol.messages import Introduction, Terms
from fedplat.models.clone import structure

#: The settings that a client acts on. The rest reach it in its tasks, or concern the server alone.
_SHARED = (
    *("seed", "train.momentum", "train.weight_decay", "model.", "data.", "strategy.objective.", "strategy.codec."),
    *(
        "strategy.downlink.kind",
        "strategy.transform.kind",
        "strategy.transform.rank_ratio",
        "strategy.transform.keep_first",
    ),
    *("task.", "train.optimizer", "train.beta_", "train.eps", "train.only"),
    *("labels.", "evaluate.holdout", "strategy.clustering.kind", "strategy.clustering.noise"),
)
#: An edge runs inner rounds as the server would.
_SHARED_WITH_EDGES = (*_SHARED, "train.", "strategy.aggregator.", "strategy.schedule.", "strategy.clustering.")


def terms_of(
    local: LocalTraining, settings: Mapping[str, Any], input_shape: tuple[int, ...], edge: bool = False
) -> Terms:
    """`settings` are the experiment's, by dotted key."""
    module, layout = local.module, local.layout
    names = local.data.preprocessing.input_names, local.data.preprocessing.label_names
    travelling = {*layout.shapes, *layout.buffer_names}
    staying = [t for name, t in (*module.named_parameters(), *module.named_buffers()) if name not in travelling]
    return Terms(
        settings={
            key: value for key, value in settings.items() if key.startswith(_SHARED_WITH_EDGES if edge else _SHARED)
        },
        structure=structure(module),
        parameters=layout.size,
        input_shape=list(input_shape),
        frozen=[
            float(t.detach().to(torch.complex128 if t.is_complex() else torch.float64).abs().nan_to_num(0, 0).sum())
            for t in staying
        ],
        columns=hashlib.sha256(repr(names).encode()).hexdigest()[:16] if any(names) else "",
    )


def partition_hash(data: FederatedData, client: int) -> str:
    """Of the labels in their order. Generated inputs may differ in their last bits from one processor to another."""
    pool, (rows,) = data.shards([client])
    return hashlib.sha256(pool.labels.cpu().numpy()[rows].tobytes()).hexdigest()[:16]


def seal(introduction: Introduction) -> str:
    """Differs if a client comes back as another than the one that the server accepted."""
    lasting = introduction.model_dump(exclude={"max_batch": True, "label_counts": True, "terms": {"frozen"}})
    return hashlib.sha256(json.dumps(lasting, sort_keys=True).encode()).hexdigest()[:16]


def disagreement(ours: Terms, theirs: Terms, own_data: bool) -> str | None:
    """Why a client with the terms `theirs` cannot take part; None if it can."""
    passed = PASSED in (ours.settings.get("model.kind"), theirs.settings.get("model.kind"))
    skipped = (*(["data."] if own_data else []), *(["model."] if passed else []))
    differing = [
        f"{key} = {printable(repr(theirs.settings[key]), 60)} where the server has {value!r}"
        for key, value in ours.settings.items()
        if key in theirs.settings and theirs.settings[key] != value and not key.startswith(skipped)
    ]
    if differing:
        return f"it has {', and '.join(differing[:3])}. Give both the same experiment file and --set options"
    if theirs.input_shape != ours.input_shape:
        shape = printable(str(tuple(theirs.input_shape)), 60)
        return f"its samples have the shape {shape}, and the server's {tuple(ours.input_shape)}"
    if theirs.structure != ours.structure:
        return (
            f"its model has other layers than the server's, with {theirs.parameters:,} trainable parameters against "
            f"{ours.parameters:,}. Give both the same code"
        )
    pairs = zip(ours.frozen, theirs.frozen, strict=False)
    if len(ours.frozen) != len(theirs.frozen) or not all(math.isclose(a, b, rel_tol=1e-5) for a, b in pairs):
        return "its frozen parameters differ from the server's, and are never sent. Load the same weights on both"
    return None
