"""`fedplat.simulate`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from fedplat.config.load import Layer, Source
from fedplat.core.errors import InputError
from fedplat.core.files import PathLike
from fedplat.core.settings import PASSED
from fedplat.data.from_python import ClientData, gather, name_clients
from fedplat.data.items import Collate
from fedplat.reports.run import Run
from fedplat.runner import folder
from fedplat.runner.prepare import LoadData, PassedModel
from fedplat.runner.run import run_experiment
from fedplat.runner.simulated import DryRun
from fedplat.server.run import Round

#: The settings of [data] that hold for data from Python too.
_OF_ANY_DATA = ("augment", "lazy", "memory_mb")


def simulate(
    experiment: Source | None = None,
    *,
    model: PassedModel | None = None,
    data: Iterable[ClientData] | Mapping[Any, ClientData] | None = None,
    test_data: ClientData | None = None,
    collate: Collate | None = None,
    overrides: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    on_round: Callable[[Round], object] | None = None,
    dry_run: bool = False,
) -> Run:
    """Run an experiment in the simulator.

    Args:
        experiment: The path of an experiment file, or its settings as a dict. Every key has a default.
        model: A module, or a function or class that builds one, in place of [model]. It is copied, not changed.
        data: In place of [data]: for each client, a pair (inputs, labels), a Dataset, a DataLoader, or a pair of
            those for training and for testing; or a partitioner of flwr-datasets.
        test_data: The test set that goes with `data`, in any of a client's forms.
        collate: Makes a batch from a list of items, as a DataLoader's `collate_fn` does.
        overrides: Settings to lay over the experiment, as `--set` does. Keys may be dotted.
        out: The run folder. By default a new one under `runs/`.
        resume: Go on from the folder's checkpoint.
        on_round: Called after each round.
        dry_run: Run selection, planning and the clock, with no training.

    Raises:
        InputError: Before any training, if the input cannot be used.
        RunError: If the run diverges or cannot write its folder.
    """
    if data is None and test_data is not None:
        raise InputError("test_data goes with data=...; the built-in data sets bring their own test set.")
    if data is None and collate is not None:
        raise InputError("collate goes with data=...; a function that data.kind names can return its own.")
    layers, load = passed_layers(overrides, model, data, test_data, on_round, collate)
    resolved, path = folder.choose(experiment, layers, out, resume)
    backend = DryRun() if dry_run else None
    return run_experiment(
        resolved, path, resume=resume, model=model, load_data=load, on_round=on_round, backend=backend
    )


def passed_layers(
    overrides: Mapping[str, Any] | None,
    model: PassedModel | None,
    data: Iterable[ClientData] | Mapping[Any, ClientData] | None = None,
    test_data: ClientData | None = None,
    on_round: Callable[[Round], object] | None = None,
    collate: Collate | None = None,
) -> tuple[list[Layer], LoadData | None]:
    """What Python's arguments lay over an experiment, and how to load the data among them."""
    if on_round is not None and not callable(on_round):
        raise InputError(f"on_round: found a {type(on_round).__name__}, but it should be a function of one argument.")
    layers = [Layer.of(overrides or {}, "overrides")]
    for section, passed, kept in (("model", model, ()), ("data", data, _OF_ANY_DATA)):
        given = layers[0].table.get(section, {})
        if passed is not None and (not isinstance(given, dict) or given.keys() - set(kept)):
            raise InputError(f"overrides: {section}: these settings have no effect when {section}=... is passed.")
    if model is not None:
        layers.append(Layer.replacing("model", {"kind": PASSED}))
    if data is None:
        return layers, None
    named = name_clients(data)
    layers.append(Layer.replacing("data", {"kind": PASSED, "clients": len(named)}, _OF_ANY_DATA))
    return layers, partial(gather, named, test_data, collate=collate)
