"""The narrow models of a run, for devices that are too small or too slow for the whole one."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from fedplat.clients.engines.own_steps import with_own_steps
from fedplat.config import compatibility
from fedplat.config.experiment import Experiment
from fedplat.core import seeding
from fedplat.core.errors import InputError
from fedplat.core.transport import Population
from fedplat.core.weights import Layout
from fedplat.data.federated import Samples
from fedplat.models.checks import check_fit, trial_batch
from fedplat.models.cost import measure, plain_attention
from fedplat.models.narrowing.narrow import CannotNarrow, Channels, find_channels
from fedplat.models.transforms.base import Narrowing
from fedplat.models.windows import Windows
from fedplat.runner.variants import Variant

log = logging.getLogger("fedplat")


def with_narrower(whole: Variant, experiment: Experiment, examples: Samples) -> Variant:
    settings = experiment.strategy_at_work.transform.narrowing
    if settings is None or any(compatibility.with_narrow_models(experiment)):
        return whole
    try:
        with seeding.seeded_torch(whole.local.seed, "narrow"), torch.enable_grad(), plain_attention():
            return _narrowed(whole, settings, examples)
    except CannotNarrow as error:
        if settings.required:
            raise InputError(f"strategy.transform: the model cannot be narrowed: {error}.") from error
        log.debug("Every client trains the whole model: %s.", error)
        return whole


def untrained_channels(experiment: Experiment, whole: Variant, population: Population, clients: Sequence[int]) -> str:
    """What is wrong if no client would ever train some of the model's channels."""
    settings = experiment.strategy_at_work.transform.narrowing
    if not (settings and whole.narrower and clients) or settings.is_rolling or max(population.widths(clients)) == 1:
        return ""
    return (
        "no device has the memory to train the whole model, so some of its channels would stay as they began. Use a "
        'smaller model, or set strategy.transform.window = "rolling".'
    )


def _narrowed(whole: Variant, settings: Narrowing, examples: Samples) -> Variant:
    local, criterion = whole.local, whole.local.evaluator.criterion
    inputs, labels = trial_batch(examples)
    channels = find_channels(local.module, partial(criterion.call, inputs=inputs, labels=labels))
    for clause in channels.left_whole if settings.required else ():
        log.warning("Some channels are not narrowed: %s.", clause)
    narrower = {}
    for width in settings.widths:
        module = channels.module(width)
        try:
            check_fit(module, examples, criterion)
            cost = measure(module, examples, criterion.call)
            narrow = replace(local, module=module, layout=Layout.of(module), length_cost=cost.by_length)
            narrower[width] = Variant(narrow, with_own_steps(cost, narrow, examples))
        except InputError as error:
            raise CannotNarrow(f"at width {width:g}, {str(error).rstrip('.')}") from error
    if settings.is_rolling:
        _check_all_travel(whole, channels, settings.widths[-1])
    scales = {
        width: {name: share**-settings.scaling for name, share in channels.fan_in_shares(width).items()}
        for width in settings.widths
    }
    windows = Windows(local.layout, channels.indices, scales, settings.is_rolling, local.device)
    return replace(whole, narrower=narrower, windows=windows)


def _check_all_travel(whole: Variant, channels: Channels, width: float) -> None:
    """A narrow model holds the first channels of whatever is never sent."""
    layout, first, moved = whole.local.layout, channels.indices(width, 0), channels.indices(width, 1)
    # A tied tensor travels under its first name alone.
    for name, _ in (*whole.local.module.named_parameters(), *whole.local.module.named_buffers()):
        if name not in layout.shapes and name not in layout.buffer_names and not first[name].equal(moved[name]):
            raise CannotNarrow(f"{name} is frozen, so a window cannot roll over it. Use heterofl, or train it too")
