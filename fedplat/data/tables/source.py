"""The kind of data `table`. Loading imports pyarrow and torch; naming it does not."""

from __future__ import annotations

from pathlib import Path

from fedplat.data.federated import PartitionedData, Samples
from fedplat.data.preprocessing import LoadOptions, Preprocessing
from fedplat.data.tables.settings import TableSettings


class Table(TableSettings):
    """Rows of CSV, TSV, Parquet or xlsx: one file, or a folder with a file for each client."""

    kind: str = "table"

    def load(self, seed: int, options: LoadOptions = LoadOptions()) -> PartitionedData:
        from fedplat.data.tables import loading

        return loading.load(self, seed, options)

    def new_samples(
        self, path: Path, known: Preprocessing, labelled: bool, is_test: bool, options: LoadOptions = LoadOptions()
    ) -> tuple[Samples, list[str]]:
        from fedplat.data.tables import loading

        return loading.new_samples(self, path, known, labelled)
