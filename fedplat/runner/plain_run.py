"""A run folder for what is no training, so that whatever opens a run's folder opens this one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from fedplat.config.experiment import Experiment
from fedplat.core import run_format
from fedplat.core.files import write_json
from fedplat.core.run_format import Mode, RoundRecord, Status, Tally
from fedplat.runner.folder import store_experiment
from fedplat.server.writer import RecordWriter


def write_plain_run(
    folder: Path, experiment: Experiment, mode: Mode, facts: Mapping[str, Any], records: Sequence[RoundRecord] = ()
) -> None:
    """`facts` are for setup.json, and have at least the clients and their samples. The summary comes last."""
    store_experiment(folder, experiment)
    with closing(RecordWriter(folder, 0)) as writer:
        writer.rewrite(records)
    setup = {"format": run_format.RUN_FORMAT, "mode": mode, "engine": "sequential", "fallback": None, "identity": {}}
    setup |= {"selectable_clients": facts["clients"], "class_names": [], "label_counts": {}}
    write_json(folder / run_format.SETUP, setup | dict(facts))
    tally = Tally()
    for record in records:
        tally.add(record)
    write_json(folder / run_format.SUMMARY, tally.summary(Status.FINISHED, mode, "sequential", None))
