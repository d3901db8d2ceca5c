"""What a task is, judged by the labels, and the form in which its labels are kept."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fedplat.core import usercode
from fedplat.core.errors import InputError, suggest
from fedplat.core.names import natural
from fedplat.data.memmap import Array
from fedplat.data.preprocessing import MOST_CLASSES, LoadOptions, TaskKind
from fedplat.data.tokenizers import PADDING

#: In a mask of a few classes, this marks a pixel that has none.
VOID = 255
#: The losses of torch.nn and of its functional, by what their labels are, in small letters and with no underscore.
_FOR_NUMBERS = ("mseloss", "l1loss", "smoothl1loss", "huberloss", "poissonnllloss", "gaussiannllloss")
_FOR_FLAGS = (
    *("bceloss", "bcewithlogitsloss", "binarycrossentropy", "binarycrossentropywithlogits"),
    "multilabelsoftmarginloss",
)
_FOR_OTHERS = (
    *("multilabelmarginloss", "ctcloss", "softmarginloss", "hingeembeddingloss", "marginrankingloss"),
    *("cosineembeddingloss", "tripletmarginloss", "tripletmarginwithdistanceloss"),
)


def task_of(parts: Sequence[Array], tokens: Array | None, options: LoadOptions) -> TaskKind:
    """`parts` are batches of labels. `tokens` is a batch of inputs, if those are whole numbers."""
    if options.task != "auto":
        return options.task
    first, loss = parts[0], (options.loss or "").rpartition(":")[2].lower().replace("_", "")
    if any(part.dtype.kind not in "fiub" for part in parts):
        return "classification"
    if loss in _FOR_OTHERS:
        return "other"
    is_sequence = first.ndim == 2 and first.shape[1] > 1 and first.dtype.kind in "iu" and loss not in _FOR_FLAGS
    if is_sequence and tokens is not None and first.shape[1:] == tokens.shape[1:2]:
        return "next-token"
    with np.errstate(invalid="ignore"):
        are_whole = all(part.dtype.kind != "f" or (part % 1 == 0).all() for part in parts)
    are_shares, are_counts = (all(((p >= 0) & (p <= most)).all() for p in parts) for most in (1, np.inf))
    if all(part.shape[1:] in ((), (1,)) for part in parts):
        if not loss or (are_whole and are_counts and (are_shares or loss not in _FOR_NUMBERS)):
            return "classification"
        if are_shares and loss in _FOR_FLAGS:
            return "multi-label"
        return "other" if are_whole and loss not in _FOR_NUMBERS else "regression"
    has_floats, is_ragged = first.dtype.kind == "f", len({part.shape[1:] for part in parts}) > 1
    if loss in _FOR_NUMBERS and not (are_whole and are_shares):
        return "regression" if first.ndim == 2 and not is_ragged else "other"
    if is_ragged and first.ndim == 2:
        return "segmentation" if are_whole else "other"
    if are_shares and loss not in _FOR_FLAGS and all(map(_sums_to_one, parts)):
        return "classification" if first.ndim == 2 else "segmentation"
    if are_shares and first.ndim == 2 and (are_whole or loss in _FOR_FLAGS):
        return "multi-label"
    if are_shares and are_whole and first.ndim > 3 and first.shape[1] > 1 and has_floats:
        return "multi-label"
    if not has_floats or (are_shares and are_whole):
        return "segmentation"
    return "other" if loss else "classification"


def void_of(task: TaskKind, options: LoadOptions) -> int | None:
    """The `ignore_index` of the user's loss, where it is no class of the task."""
    if options.loss is None or task not in ("segmentation", "next-token"):
        return None
    try:
        void = getattr(usercode.load(options.loss), "ignore_index", None)
    except InputError:
        return None
    return void if isinstance(void, int) and void != PADDING and (void < 0 or task == "segmentation") else None


def _sums_to_one(labels: Array) -> bool:
    return labels.ndim > 1 and labels.shape[1] > 1 and bool(np.allclose(labels.sum(1), 1, atol=1e-3))


def is_spread(labels: Array, task: TaskKind) -> bool:
    """Whether each label has a value for every class along dimension 1, as one-hot and soft ones do."""
    if task == "segmentation":
        return labels.ndim > (2 if labels.dtype.kind == "f" else 3) and _sums_to_one(labels)
    return task == "multi-label" or (task == "classification" and labels.ndim == 2 and labels.shape[1] > 1)


def classes_of(
    parts: Sequence[tuple[str, Array]],
    task: TaskKind,
    given: Sequence[str] | None,
    highest_token: int,
    void: int | None,
) -> Sequence[str]:
    """Their names. `parts` are batches of labels as they came, each with what errors call it by."""
    if task in ("regression", "other"):
        return []
    if given is None and (words := [labels.astype(str) for _, labels in parts if labels.dtype.kind in "US"]):
        if len(words) < len(parts):
            raise InputError("data: some labels are words and others numbers. Give all in one form.")
        given = sorted({word for labels in words for word in np.unique(labels).tolist()}, key=natural)
    if task == "segmentation":
        _check_masks(parts)
    highest = max(_highest_class(as_kept(place, labels, task, given, void), task) for place, labels in parts)
    if given is not None and is_spread(parts[0][1], task) and highest + 1 != len(given):
        raise InputError(f"data: {len(given)} classes are named, but a label has a value for {highest + 1}.")
    return given or [str(number) for number in range(1 + max(highest, highest_token * (task == "next-token")))]


def _highest_class(labels: Array, task: TaskKind) -> int:
    if is_spread(labels, task):
        return labels.shape[1] - 1 if labels.ndim > 1 else 0
    return int(labels.max(initial=int(task == "segmentation"), where=(labels != VOID) | (task != "segmentation")))


def _check_masks(parts: Sequence[tuple[str, Array]]) -> None:
    values = {value for _, part in parts for value in np.unique(part).tolist()}
    if VOID in values and values <= {0, VOID, PADDING}:
        raise InputError(
            f"{parts[0][0]}: its masks hold only 0 and {VOID}, and {VOID} marks a pixel that has no class. For two "
            f"classes, divide the masks by {VOID}."
        )


def as_kept(place: str, labels: Array, task: TaskKind, classes: Sequence[str] | None, void: int | None = None) -> Array:
    """Labels as the loss takes them. Words need `classes`."""
    if void is not None and labels.dtype.kind in "iu":
        labels = np.where(labels.astype(np.int64) == void, PADDING, labels.astype(np.int64))
    if labels.dtype.kind in "US" and task in ("classification", "next-token"):
        return _class_numbers(place, _numbered(place, labels, classes), task, classes)
    if task == "regression":
        if labels.dtype.kind not in "fiub" or not np.isfinite(labels).all():
            raise InputError(f"{place}: under regression every label should be a finite number.")
        return labels.astype(np.float32).reshape(len(labels), -1)
    if labels.dtype.kind not in "fiub":
        words = " or words" * (task in ("classification", "next-token"))
        raise InputError(f"{place}: its labels are of the type {labels.dtype}, but they should be numbers{words}.")
    own = labels.astype(np.float32 if labels.dtype.kind == "f" else np.int64)
    if task == "other":
        return own
    if is_spread(own, task):
        return _shares(place, own, task)
    if task == "segmentation":
        if own.ndim < 2:
            raise InputError(f"{place}: found one label for each input, but segmentation needs a mask for each.")
        _class_numbers(place, own[(own != VOID) & (own != PADDING)], "classification", classes)
        return own
    return _class_numbers(place, labels, task, classes)


def _shares(place: str, labels: Array, task: TaskKind) -> Array:
    are_within = bool(((labels >= 0) & (labels <= 1)).all())
    if task == "multi-label" and not are_within:
        raise InputError(f"{place}: under multi-label a sample has a value from 0 to 1 for each label, and one is not.")
    if task == "classification" and not (are_within and _sums_to_one(labels)):
        raise InputError(
            f"{place}: found labels of shape {labels.shape}, but there should be one class number for each input, or "
            "a row of probabilities that sum to 1. To predict numbers, set task.kind = 'regression'. For any other "
            "labels, name a loss as task.loss."
        )
    return labels


def _numbered(place: str, words: Array, classes: Sequence[str] | None) -> Array:
    names, places = np.unique(words.astype(str), return_inverse=True)
    known = {name: number for number, name in enumerate(classes or ())}
    for name in sorted(set(names.tolist()) - known.keys()):
        raise InputError(f"{place}: found the label {name!r}, which is no class. {suggest(name, list(known)[:20])}")
    return np.array([known[name] for name in names.tolist()], np.int64)[places].reshape(words.shape)


def _class_numbers(place: str, labels: Array, task: TaskKind, classes: Sequence[str] | None) -> Array:
    if task == "classification" and labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != (2 if task == "next-token" else 1):
        wanted = "a row of tokens" if task == "next-token" else "one class number"
        hint = " For outputs of any other shape, name a loss as task.loss." * (labels.ndim > 2)
        raise InputError(
            f"{place}: found labels of shape {labels.shape}, but there should be {wanted} for each input.{hint}"
        )
    most = len(classes) if classes else MOST_CLASSES
    with np.errstate(invalid="ignore"):
        is_padding = (labels.astype(float) == PADDING) & (task == "next-token")
        wrong = labels[~is_padding & ~((labels >= 0) & (labels.astype(float) < most) & (labels % 1 == 0))]
    if len(wrong):
        hint = " To predict a number, set task.kind = 'regression'." if labels.dtype.kind == "f" else ""
        span = f"0 to {most - 1}" if classes else "0, 1, 2, ..."
        raise InputError(f"{place}: found the label {wrong[0].item()}, but labels are class numbers: {span}.{hint}")
    return labels.astype(np.int64)
