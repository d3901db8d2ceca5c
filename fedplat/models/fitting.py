"""Fits a task to a module, by trying it on a few examples: how it is called, and what its outputs mean."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fedplat.core import seeding, trees
from fedplat.core.errors import InputError
from fedplat.core.trees import Tree
from fedplat.data.collation import main_input
from fedplat.data.federated import Samples
from fedplat.data.preprocessing import Form, Preprocessing
from fedplat.data.tokenizers import PADDING
from fedplat.models.calling import Call, candidates_in, find_call, module_loss, parameters_of, returned
from fedplat.models.checks import fits, places_of, trial_batch
from fedplat.models.losses import Criterion, LabelForm, Loss, MaskLoss
from fedplat.models.own_loss import ManyArguments

_FORMS = (LabelForm(None, False), LabelForm(None, True), LabelForm(True, True), LabelForm(False, True))


def criterion_for(known: Preprocessing, module: nn.Module, examples: Samples, loss: Loss | None) -> Criterion:
    """`loss` is the user's, if they have one. Whatever does not work is left for `check_fit` to report."""
    inputs, labels = trial_batch(examples)
    takes_no_labels = isinstance(loss, ManyArguments) and not loss.has_targets
    call, outputs = find_call(module, inputs, labels, loss is not None, known.input_key, takes_no_labels)
    _check_lengths(module, inputs)
    criterion = Criterion(
        known.task, known.outputs, module_loss if call.gives_loss else loss, is_spread=known.is_spread
    )
    call = replace(call, scores_at=_place_of_scores(outputs, labels, criterion))
    if loss is not None and outputs is not None and not isinstance(outputs, Tensor):
        call = replace(call, gives_all=_takes_all(loss, outputs, call.scores(outputs), labels))
    criterion = replace(criterion, call=call)
    if known.task in ("next-token", "segmentation"):
        criterion = replace(criterion, ignored=getattr(loss, "ignore_index", None))
    if known.task == "next-token" and (call.gives_loss or known.inputs is not None or known.input_key):
        criterion = replace(criterion, shifts=_are_its_inputs(labels, main_input(inputs)))
    if known.task == "segmentation":
        criterion = replace(criterion, class_dim=_class_dim(call.scores(outputs), labels, criterion))
        return criterion if criterion.own_loss else criterion.with_default_loss()
    if known.task == "other" and criterion.own_loss is None and outputs is not None:
        given = "no labels" if _are_its_inputs(labels, main_input(inputs)) else f"the labels {trees.described(labels)}"
        raise InputError(
            f"task.loss: there is no default for a batch of {trees.described(inputs)}, with {given}. "
            "Name a loss, or have the module return a dict with a 'loss'. In a dict, the labels go under 'label'."
        )
    return criterion


def _check_lengths(module: nn.Module, inputs: Tree) -> None:
    """A batch of (inputs, targets, lengths) would train without an error, on the lengths."""
    for name, given in zip(parameters_of(module), inputs if type(inputs) is tuple else (), strict=False):
        if name.endswith(("lengths", "lens")) and isinstance(given, Tensor) and (given % 1 != 0).any():
            raise InputError(
                f"data: the module's {name} would be {trees.described(given)}, with fractions. A tuple must have its "
                "labels last, as in (inputs, lengths, labels)."
            )


def _place_of_scores(outputs: Any, labels: Tree, criterion: Criterion) -> int:
    """Of several tensors, the smallest that the task can read. A module may return its features beside its scores."""

    def misfit(scores: Tensor) -> tuple[bool, bool, int]:
        own = criterion
        if own.kind == "segmentation":
            own = replace(own, class_dim=_class_dim(scores, labels, own))
        if not fits(tuple(scores.shape), labels, own):
            return True, True, 0
        return False, own.shaped(scores, labels).shape[-1] < (own.outputs or 0), scores.numel()

    found = candidates_in(outputs)
    if len(found) < 2 or criterion.kind == "other":
        return 0
    return min(range(len(found)), key=lambda place: misfit(found[place]))


def _takes_all(loss: Loss, outputs: Any, scores: Any, labels: Tree) -> bool:
    """Whether the loss is for all that the module returns. Otherwise it is for the scores among that."""

    def works(given: Any) -> bool:
        for own in (labels, *(form.of(labels) for form in _FORMS if isinstance(labels, Tensor))):
            try:
                with seeding.seeded_module(0, "loss", 0, 0, torch.device("cpu")):
                    loss(*trees.cloned((given, own)))
            except Exception:
                continue
            return True
        return False

    return works(outputs) or not works(scores)


def _are_its_inputs(labels: Tree, inputs: Tensor | None) -> bool:
    """But for padding."""
    is_alike = isinstance(labels, Tensor) and inputs is not None and labels.shape == inputs.shape
    return is_alike and bool(((labels == inputs) | (labels == PADDING)).all())


def _class_dim(scores: Any, labels: Tensor, criterion: Criterion) -> int | None:
    """An image's classes come first, and a sequence's last, unless the shapes say otherwise."""
    places = places_of(labels, criterion)
    shape = tuple(scores.shape[1:]) if isinstance(scores, Tensor) else ()
    if shape == places:
        return None
    is_first, is_last = shape[1:] == places, shape[:-1] == places
    if is_first == is_last:
        is_first, is_last = shape[:1] == (criterion.outputs,), shape[-1:] == (criterion.outputs,)
    return -1 if (is_last and not is_first) or (is_last == is_first and len(places) == 1) else 1


def settled(
    known: Preprocessing, module: nn.Module, examples: Samples, criterion: Criterion, is_auto: bool, is_sampled: bool
) -> Preprocessing:
    """What the labels alone suggested, corrected by the module's outputs. `is_sampled`: not all labels were read."""
    if criterion.call == Call() and known.has_class_numbers and not is_sampled:
        return known
    inputs, labels = trial_batch(examples)
    scores = criterion.call.scores(returned(criterion.call, module, inputs, labels))
    if not isinstance(scores, Tensor) or not known.has_classes:
        return known
    shape = tuple(scores.shape)
    if fits(shape, labels, criterion):
        is_open = is_sampled or (criterion.call.gives_loss and known.task != "classification")
        width = criterion.shaped(scores, labels).shape[-1]
        return known.with_classes(max(width, known.outputs)) if is_open and not known.is_spread else known
    if not is_auto:
        return known
    is_last, is_first = (len(shape) == 3 and own == labels.shape for own in (shape[:2], shape[::2]))
    if (is_last or is_first) and known.task in ("next-token", "multi-label"):
        # A class for each token, such as its part of speech.
        seen = (label for label in labels.long().unique().tolist() if label != criterion.ignored)
        classes = max(shape[2 if is_last else 1], 2, *(label + 1 for label in seen))
        tags = known.model_copy(
            update={"task": "segmentation", "classes": [], "is_spread": False, "label": Form.of(labels)}
        )
        main = main_input(inputs)
        is_text = criterion.shifts or (main is not None and _are_its_inputs(labels[:, :-1], main[:, 1:]))
        return known if is_text and is_last else tags.with_classes(classes)
    # Scores for too few classes are a mistake, whatever the loss.
    is_narrow = fits(shape, labels, replace(criterion, outputs=1)) and known.task != "multi-label"
    if criterion.own_loss is None or isinstance(criterion.own_loss, MaskLoss) or is_narrow:
        return known
    return known.model_copy(update={"task": "other", "classes": [], "is_spread": False, "label": Form.of(labels)})
