"""Decides whether a client has the same model and data as the server, without either being sent."""

from __future__ import annotations

import hashlib
import math

import torch

from fedplat.clients.engines.base import LocalTraining
from fedplat.core.errors import printable
from fedplat.data.federated import FederatedData
from fedplat.deployment.job import ModelSignature
from fedplat.models.clone import structure


def signature_of(local: LocalTraining) -> ModelSignature:
    module, layout, known = local.module, local.layout, local.data.preprocessing
    names = known.input_names, known.label_names
    # Local layers are a site's own from the start, so not even their sum is told.
    trained = {*layout.shapes, *layout.buffer_names, *layout.local}
    staying = [t for name, t in (*module.named_parameters(), *module.named_buffers()) if name not in trained]
    return ModelSignature(
        structure=structure(module),
        parameters=layout.size,
        input_shape=[] if known.is_ragged else known.input_shape,
        task=known.task,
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


def difference(ours: ModelSignature, theirs: ModelSignature) -> str | None:
    """Why a client with the model `theirs` cannot take part; None if it can."""
    if theirs.task != ours.task:
        task = printable(theirs.task, 20)
        return f"its labels look like those of {task}, and the server's of {ours.task}. Set task.kind on both"
    if theirs.input_shape != ours.input_shape and theirs.input_shape and ours.input_shape:
        shape = printable(str(tuple(theirs.input_shape)), 60)
        return f"its samples have the shape {shape}, and the server's {tuple(ours.input_shape)}"
    (layers, *origin), (their_layers, *their_origin) = ours.structure.split(" "), theirs.structure.split(" ")
    for name in (word.partition("=")[0] for word in origin if their_origin and word not in their_origin):
        return f"its copy of the pretrained model differs from the server's in its {name}. Give both the same files"
    if (their_layers, their_origin) != (layers, origin):
        return (
            f"its model has other layers than the server's, with {theirs.parameters:,} trainable parameters against "
            f"{ours.parameters:,}. Give both the same code"
        )
    pairs = zip(ours.frozen, theirs.frozen, strict=False)
    if len(ours.frozen) != len(theirs.frozen) or not all(math.isclose(a, b, rel_tol=1e-5) for a, b in pairs):
        return "its frozen parameters differ from the server's, and are never sent. Load the same weights on both"
    return None
