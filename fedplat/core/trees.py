"""A batch is a tensor, or dicts, tuples and lists with tensors in them. These go through one, with no need of torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

#: A tensor, or any nesting of them. It may hold other values too, which are passed on as they are.
Tree = Any
#: Inputs, and labels or None.
Batch = tuple[Tree, Tree]


def is_tensor(value: object) -> bool:
    return hasattr(type(value), "requires_grad_") and hasattr(value, "shape")


def leaves(tree: Tree) -> Iterator[Any]:
    if isinstance(tree, Mapping | tuple | list):
        for branch in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves(branch)
    else:
        yield tree


def tensors(tree: Tree) -> list[Any]:
    return list(filter(is_tensor, leaves(tree)))


def zipped(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """A tree like the first, of `function` applied to the leaves that all of them have in each place."""
    if isinstance(tree, Mapping):
        entries = {key: zipped(function, branch, *(other[key] for other in others)) for key, branch in tree.items()}
        # An output of transformers is a dict whose entries are attributes too.
        return type(tree)(**entries) if hasattr(tree, "__dataclass_fields__") else entries
    if isinstance(tree, tuple | list):
        branches = (zipped(function, *own) for own in zip(tree, *others, strict=True))
        return getattr(type(tree), "_make", type(tree))(branches)
    return function(tree, *others)


def mapped(function: Callable[[Any], Any], tree: Tree) -> Tree:
    """With `function` applied to each tensor."""
    return function(tree) if is_tensor(tree) else zipped(lambda leaf: function(leaf) if is_tensor(leaf) else leaf, tree)


def cloned(tree: Tree) -> Tree:
    return mapped(lambda tensor: tensor.clone(), tree)


def moved(tree: Tree, device: Any) -> Tree:
    """Whatever has a method `to` is moved, such as a batch of graphs."""
    return zipped(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, tree)


def has_rows(tree: Tree, count: int) -> bool:
    """Whether it is nothing but tensors that have a row for each of `count` samples."""
    return all(is_tensor(leaf) and leaf.shape[:1] == (count,) for leaf in leaves(tree))


def size(tree: Tree) -> int:
    return sum(tensor.numel() for tensor in tensors(tree))


def described(tree: Tree) -> str:
    """Its shapes and types, for a message."""
    if is_tensor(tree):
        return f"{str(tree.dtype).removeprefix('torch.')} of shape {tuple(tree.shape)}"
    if isinstance(tree, Mapping):
        return "{" + ", ".join(f"{key!r:.40}: {described(branch)}" for key, branch in list(tree.items())[:10]) + "}"
    if isinstance(tree, tuple | list) and tensors(tree):
        return "(" + ", ".join(map(described, tree[:10])) + ")"
    return f"a {type(tree).__name__}"
