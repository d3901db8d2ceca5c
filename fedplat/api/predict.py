"""`fedplat.evaluate` and `fedplat.predict`: a finished run's model on new data."""

from __future__ import annotations

import itertools
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fedplat.api.overrides import as_layer
from fedplat.core import seeding, trees
from fedplat.core.errors import InputError
from fedplat.core.files import user_path
from fedplat.core.names import folded
from fedplat.core.trees import Tree
from fedplat.data.blocks import Block, names_of
from fedplat.data.federated import Samples, examples_of, zero_labels, zeros_like
from fedplat.data.file_sources import Files
from fedplat.data.from_python import Entry, samples_of
from fedplat.data.items import Collate, Collated, with_no_labels
from fedplat.data.pools import as_array, prepare_samples
from fedplat.data.preprocessing import LoadOptions, Preprocessing
from fedplat.data.python_texts import text_block
from fedplat.data.readers.text import Text
from fedplat.data.site_data import file_blocks
from fedplat.data.tables.source import Table
from fedplat.models import evaluation
from fedplat.runner import migrations, task
from fedplat.runner.prepare import PassedModel
from fedplat.runner.trained_model import RunLike, Stored, Trained, stored_run, trained

if TYPE_CHECKING:
    import pandas as pd

_MOST_CLASSES_SHOWN = 100


def evaluate(
    run: RunLike,
    data: Any,
    *,
    model: PassedModel | None = None,
    collate: Collate | None = None,
    cluster: int | None = None,
    client: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Score a finished run's model on labelled data, prepared as its own was.

    Args:
        run: A run, or its folder.
        data: Files of the run's own kind; for a table also a pandas frame; or any entry of `simulate`'s `data`.
        model: The module or its builder, if it was passed to the run.
        collate: As for `simulate`.
        cluster: For a run with a model for each cluster, which one.
        client: For a run in which each client has a model of its own, whose.
        overrides: Settings of [data] or [task], such as another separator or more metrics.
    """
    stored = stored_run(run, cluster, client, [as_layer(overrides)])
    experiment, known, cpu = stored.experiment, stored.known, torch.device("cpu")
    samples = _samples(stored, Collated.of(data, collate), labelled=True)[0]
    loaded, examples = (
        trained(stored, model, _examples(samples, known)),
        examples_of(samples, np.arange(len(samples)), 4),
    )
    with seeding.seeded_torch(experiment.seed, "model"), torch.enable_grad():
        criterion = task.criterion_of(experiment, known, loaded.module, examples)
        evaluator = task.evaluator_of(experiment, known, criterion, loaded.module, loaded.original, examples)
    evaluator = evaluator.bound_to(loaded.module, cpu)
    has_classes = known.task == "classification" and known.outputs <= _MOST_CLASSES_SHOWN
    with seeding.seeded_module(experiment.seed, "evaluate", 0, 0, cpu):
        rated = evaluator.evaluate(loaded.module, samples, torch.arange(len(samples)), loaded.batch_size, has_classes)
    accuracy, loss, metrics = evaluator.summarise(rated)
    result = {"samples": len(samples), "accuracy": accuracy, "loss": loss if np.isfinite(loss) else None}
    confusion = None
    if has_classes:
        given, count = rated.scores.argmax(1), known.outputs
        counts = torch.bincount(rated.truth * count + given, minlength=count**2).view(count, count).tolist()
        confusion = {
            name: dict(zip(known.classes, row, strict=True)) for name, row in zip(known.classes, counts, strict=True)
        }
    return result | {"metrics": metrics or {}, "confusion": confusion}


def predict(
    run: RunLike,
    data: Any,
    *,
    model: PassedModel | None = None,
    collate: Collate | None = None,
    cluster: int | None = None,
    client: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> pd.DataFrame:
    """A row for each sample, with its prediction. As `evaluate`, but labels are not needed, so an array will do.

    The prediction of a mask, or of any other tensor, is an array.
    """
    import pandas as pd

    stored = stored_run(run, cluster, client, [as_layer(overrides)])
    samples, names = _samples(stored, Collated.of(data, collate), labelled=False)
    known, columns = stored.known, dict[str, Any](sample=names or range(len(samples)))
    loaded = trained(stored, model, _examples(samples, known))
    are_arrays = known.task in ("segmentation", "other") or bool(known.label and len(known.label.shape) > 1)
    # No prediction should have another sample's padding.
    size = 1 if known.is_ragged else loaded.batch_size
    with seeding.seeded_module(stored.experiment.seed, "evaluate", 0, 0, torch.device("cpu")), torch.no_grad():
        batches = evaluation.batches(torch.arange(len(samples)), size)
        parts = [_predicted(loaded, known, samples.take(rows)[0], len(rows), are_arrays) for rows in batches]
    if are_arrays:
        return pd.DataFrame(columns | {"prediction": [row for part in parts for row in part.numpy()]})
    scores = torch.cat(parts).double()
    if known.task == "multi-label":
        chosen = [";".join(itertools.compress(known.classes, row)) for row in (scores > 0).tolist()]
        each = dict(zip((f"p({name})" for name in known.classes), scores.sigmoid().numpy().T, strict=True))
        return pd.DataFrame(columns | {"prediction": chosen} | each)
    if known.task == "regression":
        values = scores * known.label_scale.deviation + known.label_scale.mean if known.label_scale else scores
        names = ["prediction"] if known.values == 1 else [f"prediction_{place}" for place in range(known.values)]
        return pd.DataFrame(columns | dict(zip(names, values.numpy().T, strict=True)))
    chances = scores.softmax(1).numpy()
    columns |= {"prediction": np.array(known.classes)[chances.argmax(1)], "confidence": chances.max(1)}
    if known.outputs <= _MOST_CLASSES_SHOWN:
        columns |= {f"p({name})": column for name, column in zip(known.classes, chances.T, strict=True)}
    return pd.DataFrame(columns)


def _examples(samples: Samples, known: Preprocessing) -> Samples:
    return examples_of(samples, np.arange(len(samples)), 4) if samples.is_lazy else zeros_like(known)


def _predicted(loaded: Trained, known: Preprocessing, inputs: Tree, count: int, are_arrays: bool) -> Tensor:
    """A row of scores for each sample, or else its array."""
    criterion, labels = loaded.criterion, zero_labels(known, count)
    outputs: Tensor = criterion.call.scores(evaluation.run(criterion.call, loaded.module, inputs, labels, count))
    if known.task == "other":
        if outputs.shape[:1] != (count,):
            raise InputError(
                f"model: for {count} samples it returned {trees.described(outputs)}, and not a row for each."
            )
        return outputs
    if known.task == "next-token":
        return criterion.scores(outputs.reshape(count, -1, outputs.shape[-1])[:, -1])
    shaped = criterion.shaped(outputs, labels)
    if not are_arrays:
        return criterion.scores(shaped).reshape(count, -1)
    if known.task == "multi-label":
        return criterion.answers(shaped).mT.reshape(outputs.shape)
    places = outputs if criterion.class_dim is None else outputs.select(criterion.class_dim, 0)
    return criterion.answers(shaped).reshape(places.shape)


def _samples(stored: Stored, data: Any, labelled: bool) -> tuple[Samples, list[str]]:
    source, frames = stored.experiment.data, sys.modules.get("pandas")
    reading, is_frame = stored.experiment.reading, frames and isinstance(data, frames.DataFrame)
    if is_frame and (isinstance(source, Table) or (isinstance(source, Text) and source.text_column)):
        return _from_frame(source, data, stored.known, labelled, reading), []
    if texts := text_block("data", data, reading.tokenizer, known=stored.known, labelled=labelled):
        return prepare_samples([texts], stored.known, labelled), []
    if isinstance(data, str | os.PathLike):
        if not (path := user_path(data)).exists():
            raise InputError(f"there is no file or folder {path}.")
        if migrations.first_release(stored.run.path) == migrations.FIRST:
            source = migrations.with_encoding_then(stored.experiment, place=path).data
        if isinstance(source, Files):
            return source.new_samples(path, stored.known, labelled, True, reading)
    elif isinstance(source, Table):
        raise InputError("data: the run's data was a table, so give a file, a folder of them, or a pandas frame.")
    if not (labelled or stored.known.is_plain):
        data = with_no_labels(data, stored.known)
    if isinstance(data, torch.Tensor | np.ndarray) or (frames and isinstance(data, frames.DataFrame)):
        block = Block("data", as_array(data), None, names=(names_of(data), None))
        return prepare_samples([block], stored.known, labelled), []
    if isinstance(data, str | os.PathLike):
        return prepare_samples(file_blocks(data, test=True), stored.known, labelled), []
    return samples_of(Entry("data", data), stored.experiment.seed, stored.known, labelled, reading), []


class _FramePath(type(Path())):  # type: ignore[misc]
    """A temporary file. Messages show its name alone, since the user has never seen its folder."""

    def __fspath__(self) -> str:
        return super().__str__()  # type: ignore[no-any-return]

    def __str__(self) -> str:
        return self.name  # type: ignore[no-any-return]


def _from_frame(
    table: Table | Text, frame: pd.DataFrame, known: Preprocessing, labelled: bool, reading: LoadOptions
) -> Samples:
    """By way of a file, so that it is read by the same rules."""
    names, count = list(map(str, frame.columns)), len(frame.columns)
    if table.names is not None and names == list(map(str, range(count))):
        # pandas numbers a file with no header from 0.
        names = table.names or [str(number + 1) for number in range(count)]
        names = [name for name in names if len(names) == count or folded(name) != folded(str(table.label))]
    if len(set(names)) != count:
        raise InputError(
            f"data: the frame has {count} columns, and there are {len(set(names))} different names for them."
        )
    frame = frame.set_axis(names, axis=1)
    with tempfile.TemporaryDirectory() as scratch:
        words = {name: "string" for name, kind in frame.dtypes.items() if kind.kind == "O"}
        path = _FramePath(scratch, "the frame")
        with path.open("wb") as file:
            frame.astype(words).to_parquet(file, index=False)
        return table.new_samples(path, known, labelled, True, reading)[0]
