"""Appends a run's records, and winds them back to a checkpoint."""

from __future__ import annotations

import functools
import itertools
import json
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from types import NoneType

from fedplat.core import run_format
from fedplat.core.errors import InputError
from fedplat.core.files import write_atomically
from fedplat.core.run_format import RoundRecord, TaskRecord
from fedplat.core.text import as_cell
from fedplat.server.tensorboard import TensorBoardWriter

_FLOAT, _EMPTY = "%.7g", "%.0s"


def read_until(folder: Path, round: int, tasks_bytes: int) -> list[RoundRecord]:
    """The rounds up to a checkpoint. Refuses records that have lost some of what the checkpoint saw."""
    rounds_path, tasks_path = folder / run_format.ROUNDS, folder / run_format.TASKS
    rounds = list(itertools.islice(run_format.read_rounds(rounds_path), round)) if rounds_path.is_file() else []
    for path, whole in (
        (rounds_path, [record.round for record in rounds] == list(range(1, round + 1))),
        (tasks_path, tasks_path.is_file() and tasks_path.stat().st_size >= tasks_bytes),
    ):
        if not whole:
            raise InputError(
                f"{path} does not reach the checkpoint's round {round}. Restore it, or delete "
                f"{run_format.CHECKPOINT} to start over."
            )
    _columns_of(tasks_path)
    return rounds


def _line(record: RoundRecord) -> str:
    return json.dumps(record.as_dict()) + "\n"


@functools.lru_cache(1024)
def _row_format(kinds: tuple[type, ...]) -> str:
    """For a row whose values have these types. It is quicker than a format for each cell."""
    return (
        ",".join(_FLOAT if issubclass(kind, float) else _EMPTY if kind is NoneType else "%s" for kind in kinds) + "\n"
    )


@functools.lru_cache(1024)
def _text_cell(text: str) -> str:
    cell = as_cell(text)
    return '"' + cell.replace('"', '""') + '"' if any(mark in cell for mark in ',"\r\n') else cell


def _columns_of(path: Path) -> tuple[str, ...]:
    """A tasks.csv from an earlier release keeps its own columns, since a checkpoint has its length."""
    with path.open("rb") as file:
        columns = tuple(file.readline().decode(errors="replace").strip().split(","))
    if (
        not set(run_format.TASK_COLUMNS) - set(run_format.ADDED_TASK_COLUMNS)
        <= set(columns)
        <= {*run_format.TASK_COLUMNS}
    ):
        raise InputError(f"{path} has a damaged header. Restore it, or delete {run_format.CHECKPOINT} to start over.")
    return columns


class RecordWriter:
    """rounds.jsonl and tasks.csv, open for more. The latter is first cut back to `tasks_bytes`."""

    def __init__(self, folder: Path, tasks_bytes: int, tensorboard: bool = False) -> None:
        self._tensorboard_folder = folder / run_format.TENSORBOARD if tensorboard else None
        self._tensorboard: TensorBoardWriter | None = None
        self._rounds_path = folder / run_format.ROUNDS
        columns = _columns_of(folder / run_format.TASKS) if tasks_bytes else run_format.TASK_COLUMNS
        self._values, self._texts = operator.attrgetter(*columns), (columns.index("device"), columns.index("cause"))
        self._tasks = (folder / run_format.TASKS).open("a", encoding="utf-8", newline="")
        self._tasks.truncate(tasks_bytes)
        if not tasks_bytes:
            self._tasks.write(",".join(columns) + "\n")

    def _row(self, task: TaskRecord) -> str:
        cells = list(self._values(task))
        for place in self._texts:
            cells[place] = _text_cell(cells[place])
        return _row_format(tuple(map(type, cells))) % tuple(cells)

    def rewrite(self, rounds: Sequence[RoundRecord]) -> None:
        write_atomically(self._rounds_path, "".join(map(_line, rounds)))
        if self._tensorboard_folder:
            self._close_tensorboard()
            self._tensorboard = TensorBoardWriter(self._tensorboard_folder, rounds)

    def append(self, record: RoundRecord, tasks: Sequence[TaskRecord]) -> None:
        self._tasks.write("".join(map(self._row, tasks)))
        self._tasks.flush()
        with self._rounds_path.open("ab") as rounds:
            rounds.write(_line(record).encode())
        if self._tensorboard:
            self._tensorboard.add(record)

    def sync(self) -> int:
        """Put the records on the disk, as a checkpoint that follows will count on. Returns the length of tasks.csv."""
        with self._rounds_path.open("ab") as rounds:
            os.fsync(rounds.fileno())
        os.fsync(self._tasks.fileno())
        return os.fstat(self._tasks.fileno()).st_size

    def close(self) -> None:
        self._tasks.close()
        self._close_tensorboard()

    def _close_tensorboard(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()
