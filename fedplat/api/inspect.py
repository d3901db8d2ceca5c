"""`fedplat.inspect`: how the data is read and split, with nothing trained."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fedplat.api.overrides import as_layer, own_data_layers
from fedplat.config.experiment import Experiment
from fedplat.config.load import Source, resolve
from fedplat.core.errors import InputError
from fedplat.core.files import PathLike, check_new, user_path, write_new
from fedplat.core.logs import collected

if TYPE_CHECKING:
    from fedplat.data.federated import FederatedData

_MOST_CLIENTS = 1000
_FEW_SAMPLES = 5


def inspect(
    experiment: Source | None = None,
    *,
    data: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    save: PathLike | None = None,
) -> dict[str, Any]:
    """Read an experiment's data, and say what came of it.

    Args:
        experiment: As for `simulate`, or the path of a table.
        data: One site's own file or folder, in place of the experiment's.
        overrides: Settings to lay over the experiment.
        save: A new file to write the preprocessing to.
    """
    resolved = resolve(own_data_layers(experiment, [as_layer(overrides)], data))
    if save is not None:
        check_new(user_path(save))

    from fedplat.data.views import viewed

    with collected(logging.DEBUG, alone=True) as notices:
        whole = resolved.data.load(resolved.seed, resolved.reading)
        resolved = resolved.counted(len(whole.sizes))
        view = viewed(whole, resolved.evaluate.holdout, resolved.labels, resolved.seed)
        model = _model(resolved, whole)
    clients = _clients(whole, view)
    if save is not None:
        write_new(user_path(save), whole.preprocessing.as_json(), secret=data is not None)
    warnings = [notice.getMessage() for notice in notices if notice.levelno >= logging.WARNING]
    return {
        "kind": resolved.data.kind,
        "files": list(dict.fromkeys(notice.getMessage() for notice in notices if notice.levelno == logging.DEBUG)),
        "preprocessing": whole.preprocessing.model_dump(mode="json"),
        "client_count": len(whole.sizes),
        "training_samples": int(view.sizes.sum()),
        "held_out_samples": int(whole.sizes.sum() - view.sizes.sum()),
        "test_samples": len(whole.test or ()),
        "clients": clients,
        "model": model,
        "warnings": list(dict.fromkeys([*warnings, *_warnings(view, clients)])),
    }


def _clients(whole: FederatedData, view: FederatedData) -> list[dict[str, Any]]:
    from fedplat.data.federated import label_counts

    shown = list(range(min(len(whole.sizes), _MOST_CLIENTS)))
    has_classes = whole.preprocessing.has_class_numbers
    return [
        {
            "client": client,
            "name": whole.names[client] if whole.names else str(client),
            "training": int(view.sizes[client]),
            "held_out": int(whole.sizes[client] - view.sizes[client]),
            "label_counts": counts,
        }
        for client, counts in zip(shown, label_counts(view, shown) if has_classes else [None] * len(shown), strict=True)
    ]


def _model(experiment: Experiment, whole: FederatedData) -> dict[str, Any] | None:
    """A model that does not fit is no reason to hide how the data was read."""
    from fedplat.runner.prepare import prepare

    try:
        cost = prepare(experiment, load_data=lambda seed, reading: whole).cost
    except InputError as error:
        logging.getLogger("fedplat").warning("A run would be refused: %s", error)
        return None
    return {"kind": experiment.model.kind, "trainable_parameters": cost.trainable, "sample_flops": cost.sample_flops}


def _warnings(view: FederatedData, clients: list[dict[str, Any]]) -> list[str]:
    sizes, found = view.sizes, []
    if empty := int((sizes == 0).sum()):
        found.append(f"{empty:,} of the clients have no samples, and are never selected.")
    if few := int(((sizes > 0) & (sizes < _FEW_SAMPLES)).sum()):
        found.append(f"{few:,} of the clients train on fewer than {_FEW_SAMPLES} samples.")
    if len(sizes) > 2 and 2 * sizes.max() > sizes.sum():
        found.append(
            f"Client {int(sizes.argmax())} has {sizes.max() / sizes.sum():.0%} of the samples, and as much say."
        )
    if clients[0]["label_counts"] is not None and len(clients) == len(sizes) and len(view.class_names) <= 200:
        totals = np.sum([client["label_counts"] for client in clients], 0)
        if absent := [name for name, total in zip(view.class_names, totals, strict=True) if not total]:
            found.append(f"No training sample has the class {absent[0]!r}.")
        if totals.max() >= 0.9 * totals.sum():
            name, share = view.class_names[int(totals.argmax())], totals.max() / totals.sum()
            found.append(
                f"{share:.0%} of the labels are {name!r}, so accuracy will say little. Add task.metrics = ['auc']."
            )
    return found
