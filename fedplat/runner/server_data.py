"""What a server has in place of data that only its clients hold: its form, and perhaps a test set."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fedplat.config.experiment import Experiment
from fedplat.core import run_format
from fedplat.core.errors import InputError
from fedplat.core.files import user_path
from fedplat.data.federated import FederatedData, Samples, single_client_data, zeros_like
from fedplat.data.file_sources import Arrays, Files
from fedplat.data.preprocessing import LoadOptions, Preprocessing
from fedplat.data.site_data import SiteData, load_site_data
from fedplat.data.sources import Own, PassedData
from fedplat.data.tables.source import Table
from fedplat.runner.prepare import LoadData

if TYPE_CHECKING:
    from fedplat.flower.server.link import Link
    from fedplat.flower.server.status import StatusFile


class Asking(NamedTuple):
    """How to reach the clients, and where to show who has answered."""

    link: Link
    status_file: StatusFile


def without_partitions(
    experiment: Experiment, test_data: SiteData | None, asking: Asking | None = None, folder: Path | None = None
) -> tuple[Experiment, LoadData | None]:
    """The second is None if the server loads the data set itself. With `asking`, it reads no client's table."""
    source = experiment.data
    if isinstance(source, Files) and (test_data is None or isinstance(test_data, str | os.PathLike)):
        test = user_path(path) if (path := test_data or source.test_path) else None
        is_here = source.path is not None and Path(source.path).exists()
        if isinstance(source, Table) and (asking is not None or not is_here):
            from fedplat.data.tables.loading import count_clients

            experiment = experiment.counted(count_clients(source, experiment.task.kind) if is_here else source.clients)
            return experiment, partial(_from_tables, experiment, source, test, asking, folder)
        if isinstance(source, Arrays) and not is_here:
            return experiment.counted(source.clients), lambda seed, reading: stand_in(
                *source.without_clients(test, reading)
            )
        return experiment.model_copy(update={"data": source.model_copy(update={"test_path": test and str(test)})}), None
    if isinstance(source, Files):
        raise InputError(f"test_data: beside the data {source.kind!r}, give it as a path, in the same form.")
    if test_data is None:
        return experiment, (lambda seed, reading: stand_in(source.stated(reading), None)) if isinstance(
            source, Own
        ) else None

    def load(seed: int, reading: LoadOptions) -> FederatedData:
        test = load_site_data("test_data", test_data, seed, reading, test=True)
        if not test.pool.inputs.isfinite().all():
            raise InputError("test_data: it should hold at least one sample, and only finite values.")
        return stand_in(test.preprocessing, test.pool)

    kept = {key: value for key, value in source if key in PassedData.model_fields and key != "kind"}
    kept["augment"] = source.augment_names
    return experiment.model_copy(update={"data": PassedData().model_copy(update=kept)}), load


def stand_in(known: Preprocessing, test: Samples | None) -> FederatedData:
    return single_client_data(test or zeros_like(known), 0, known, test)


def _from_tables(
    experiment: Experiment,
    table: Table,
    test: Path | None,
    asking: Asking | None,
    folder: Path | None,
    seed: int,
    reading: LoadOptions,
) -> FederatedData:
    from fedplat.flower.server.table_statistics import combined, survey
    from fedplat.runner import secure
    from fedplat.runner.job import offered_job

    if test is not None and not test.exists():
        raise InputError(f"test_data: there is no file {test}.")
    known, deploy, clients = table.given_preprocessing(), experiment.deploy, experiment.data.clients
    if known is None and folder is not None and (folder / run_format.PREPROCESSING).exists():
        known = Preprocessing.read(folder / run_format.PREPROCESSING)
    if known is None:
        if asking is None:
            raise InputError(
                "data.preprocessing: clients behind edges are not asked for statistics. Name a file from "
                "`fedplat inspect --save` here, on the server and on each edge."
            )
        wanted = deploy.min_clients or clients
        rules = secure.rules_of(experiment) if experiment.strategy.secure.is_on else None
        tally = combined(
            survey(asking.link, offered_job(experiment), clients, wanted, deploy.wait_s, asking.status_file, rules)
        )
        known = tally.preprocessing(reading.task == "regression", table)
    return stand_in(known, table.new_samples(test, known, True, True)[0] if test else None)
