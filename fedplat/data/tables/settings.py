"""The settings of a table. Importing them imports neither torch nor pyarrow."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from fedplat.core.errors import InputError
from fedplat.core.names import folded
from fedplat.core.settings import FreeOnResume, InputPath, SitesOwn, UsersKeys, bad_key
from fedplat.data.file_sources import TextFiles
from fedplat.data.preprocessing import Preprocessing

#: A column's name, or in a file with no header its number from 1.
Name = str | int


class SheetSettings(TextFiles):
    """How a file of rows is laid out, and how its labels are read."""

    classes: UsersKeys[dict[str, Annotated[list[str | int | float], Field(min_length=1)]] | None] = Field(
        None, min_length=2, description="each class's name, and the labels that belong to it"
    )
    header: SitesOwn[bool] = Field(True, description="with none, and no columns, the columns are numbered from 1")
    columns: SitesOwn[list[str] | None] = Field(
        None, min_length=2, description="the columns' names, for files with no header"
    )
    missing: list[str] | None = Field(None, description="the spellings of a missing value; none: the usual ones")
    unlabelled: Literal["refuse", "drop"] = Field("refuse", description="what to do about a row with no label")
    decimal: SitesOwn[Literal[".", ","] | None] = Field(None, description="the decimal mark; none: what the file shows")
    separator: SitesOwn[str | None] = Field(
        None, pattern='^[^"\r\n]$', description="between cells; none: what the file shows"
    )
    sheet: SitesOwn[str | None] = Field(None, description="a workbook's sheet; none: the one that has the header")

    @model_validator(mode="after")
    def _one_class_each(self) -> SheetSettings:
        values = [str(value) for own in (self.classes or {}).values() for value in own]
        if len(set(values)) < len(values):
            raise bad_key("classes", "a label is listed twice. Put each in one class.")
        return self

    @property
    def names(self) -> list[str] | None:
        """None if every file has a header; empty if the columns are numbered."""
        return self.columns or (None if self.header else [])


class TableSettings(SheetSettings):
    label: Name = Field("label", description="the column to predict")
    client_column: Name | None = Field(None, description="the column that names each row's client")
    ignore: list[Name] = Field([], description="columns to leave out")
    categorical: list[Name] = Field([], description="columns whose numbers are categories")
    categories: UsersKeys[dict[str, Annotated[list[str | int | float], Field(min_length=1, max_length=10_000)]]] = (
        Field({}, description="for some columns, all of their categories, which are then public")
    )
    not_identifiers: SitesOwn[FreeOnResume[list[Name]]] = Field(
        [], description="columns that a site would wrongly take for identifiers"
    )
    preprocessing: SitesOwn[InputPath[FreeOnResume[str | None]]] = Field(
        None, description="a preprocessing.json to use, in place of clients' statistics"
    )

    _usable: frozenset[str] | None = PrivateAttr(None)

    def limited_to(self, columns: Iterable[str]) -> Self:
        """No other column is read as a feature, or named."""
        limited = self.model_copy()
        limited._usable = frozenset(map(folded, columns))
        return limited

    def may_use(self, column: str) -> bool:
        return self._usable is None or folded(column) in self._usable

    @model_validator(mode="after")
    def _one_role_each(self) -> TableSettings:
        roles: dict[str, str] = {}
        named = [("label", self.label), ("client_column", self.client_column), *(("ignore", n) for n in self.ignore)]
        for key, name in (*named, *(("categorical", name) for name in self.categorical)):
            if name is not None and (other := roles.setdefault(str(name).casefold(), key)) != key:
                raise bad_key(key, f"{name!r} is also data.{other}. Give each column one role.")
        return self

    def given_preprocessing(self) -> Preprocessing | None:
        known = None if self.preprocessing is None else Preprocessing.read(Path(self.preprocessing))
        if known and sum(column.width for column in known.columns or ()) != known.input_shape[0]:
            raise InputError(f"data.preprocessing: {self.preprocessing} is not of a table.")
        if known and known.classes and self.classes:
            return known.model_copy(update={"classes": list(self.classes)})
        return known
