"""The kinds of data that an experiment can name."""

from __future__ import annotations

from fedplat.core.settings import Slot
from fedplat.data.builtin import Cifar10, Cifar100, Digits, FashionMnist, Mnist, Synthetic
from fedplat.data.readers.images import Images
from fedplat.data.readers.leaf import Leaf
from fedplat.data.readers.npz import Npz
from fedplat.data.readers.text import Text
from fedplat.data.sources import Own, PassedData, Source, UsersData
from fedplat.data.tables.source import Table


class _SourceSlot(Slot[Source]):
    @property
    def own_kind(self) -> str:
        return (
            "file.py:name or module:name: Your own function that loads the clients. The other keys are its arguments."
        )

    def users_class(self, reference: str) -> type[Source]:
        return UsersData


SOURCES = _SourceSlot(
    "data", Digits, FashionMnist, Mnist, Cifar10, Cifar100, Synthetic, Table, Npz, Images, Leaf, Text, Own, PassedData
)
