"""`fedplat.evaluate` and `fedplat.predict`: a finished run's model on new data."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fedplat.api.overrides import as_layer
from fedplat.core import seeding
from fedplat.core.errors import InputError
from fedplat.core.files import user_path
from fedplat.core.names import folded
from fedplat.data.blocks import Block, names_of
from fedplat.data.federated import Samples
from fedplat.data.file_sources import Files
from fedplat.data.pools import as_array, prepare_samples
from fedplat.data.preprocessing import LoadOptions, Preprocessing
from fedplat.data.python_texts import text_block
from fedplat.data.readers.text import Text
from fedplat.data.site_data import site_blocks
from fedplat.data.tables.source import Table
from fedplat.models import evaluation
from fedplat.runner import migrations, task
from fedplat.runner.prepare import PassedModel
from fedplat.runner.trained_model import RunLike, Trained, trained

if TYPE_CHECKING:
    import pandas as pd

_MOST_CLASSES_SHOWN = 100


def evaluate(
    run: RunLike,
    data: Any,
    *,
    model: PassedModel | None = None,
    cluster: int | None = None,
    client: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Score a finished run's model on labelled data, prepared as its own was.

    Args:
        run: A run, or its folder.
        data: Files of the run's own kind; for a table also a pandas frame; or a pair or a Dataset.
        model: The module or its builder, if it was passed to the run.
        cluster: For a run with a model for each cluster, which one.
        client: For a run in which each client has a model of its own, whose.
        overrides: Settings of [data] or [task], such as another separator or more metrics.
    """
    loaded = trained(run, model, cluster, client, [as_layer(overrides)])
    experiment, known, samples = loaded.experiment, loaded.known, _samples(loaded, data, labelled=True)[0]
    criterion, examples = task.criterion_of(experiment, known), Samples(*samples.take(torch.arange(4) % len(samples)))
    with seeding.seeded_torch(experiment.seed, "model"), torch.enable_grad():
        evaluator = task.evaluator_of(experiment, known, criterion, loaded.module, loaded.original, examples)
    evaluator = evaluator.bound_to(loaded.module, torch.device("cpu"))
    has_classes = known.task == "classification" and known.outputs <= _MOST_CLASSES_SHOWN
    rated = evaluator.evaluate(loaded.module, samples, torch.arange(len(samples)), loaded.batch_size, keeps=has_classes)
    accuracy, loss, metrics = evaluator.summarise(rated)
    result = {"samples": len(samples), "accuracy": accuracy, "loss": loss if np.isfinite(loss) else None}
    confusion = None
    if has_classes:
        given, count = rated.scores.argmax(1), known.outputs
        counts = torch.bincount(rated.labels * count + given, minlength=count**2).view(count, count).tolist()
        confusion = {
            name: dict(zip(known.classes, row, strict=True)) for name, row in zip(known.classes, counts, strict=True)
        }
    return result | {"metrics": metrics or {}, "confusion": confusion}


def predict(
    run: RunLike,
    data: Any,
    *,
    model: PassedModel | None = None,
    cluster: int | None = None,
    client: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> pd.DataFrame:
    """A row for each sample, with its prediction. As `evaluate`, but labels are not needed, so an array will do."""
    import pandas as pd

    loaded = trained(run, model, cluster, client, [as_layer(overrides)])
    known = loaded.known
    samples, names = _samples(loaded, data, labelled=False)
    parts = []
    for rows in evaluation.batches(torch.arange(len(samples)), loaded.batch_size):
        inputs = samples.take(rows)[0]
        with torch.no_grad():
            outputs = evaluation.run(loaded.module, inputs)
        if known.task == "next-token":
            outputs = outputs.reshape(*inputs.shape[:2], -1)[:, -1]
        parts.append(loaded.criterion.scores(outputs.reshape(len(rows), -1)).detach().double())
    scores, columns = torch.cat(parts), dict[str, Any](sample=names or range(len(samples)))
    if known.task == "regression":
        values = scores * known.label_scale.deviation + known.label_scale.mean if known.label_scale else scores
        names = ["prediction"] if known.values == 1 else [f"prediction_{place}" for place in range(known.values)]
        return pd.DataFrame(columns | dict(zip(names, values.numpy().T, strict=True)))
    chances = scores.softmax(1).numpy()
    columns |= {"prediction": np.array(known.classes)[chances.argmax(1)], "confidence": chances.max(1)}
    if known.outputs <= _MOST_CLASSES_SHOWN:
        columns |= {f"p({name})": column for name, column in zip(known.classes, chances.T, strict=True)}
    return pd.DataFrame(columns)


def _samples(loaded: Trained, data: Any, labelled: bool) -> tuple[Samples, list[str]]:
    source, frames = loaded.experiment.data, sys.modules.get("pandas")
    reading, is_frame = loaded.experiment.reading, frames and isinstance(data, frames.DataFrame)
    if is_frame and (isinstance(source, Table) or (isinstance(source, Text) and source.text_column)):
        return _from_frame(source, data, loaded.known, labelled, reading), []
    if texts := text_block("data", data, reading.tokenizer, known=loaded.known, labelled=labelled):
        return prepare_samples([texts], loaded.known, labelled), []
    if isinstance(data, str | os.PathLike):
        if not (path := user_path(data)).exists():
            raise InputError(f"there is no file or folder {path}.")
        if migrations.first_release(loaded.folder) == migrations.FIRST:
            source = migrations.with_encoding_then(loaded.experiment, place=path).data
        if isinstance(source, Files):
            return source.new_samples(path, loaded.known, labelled, True, reading)
    elif isinstance(source, Table):
        raise InputError("data: the run's data was a table, so give a file, a folder of them, or a pandas frame.")
    if isinstance(data, torch.Tensor | np.ndarray) or (frames and isinstance(data, frames.DataFrame)):
        block = Block("data", as_array(data), None, names=(names_of(data), None))
        return prepare_samples([block], loaded.known, labelled), []
    return prepare_samples(site_blocks("data", data, loaded.experiment.seed, test=True), loaded.known, labelled), []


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
