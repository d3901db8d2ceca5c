"""`fedplat.status`: a running server's status, read from its run folder."""

from __future__ import annotations

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from pydantic import ValidationError

from fedplat.core import run_format, units
from fedplat.core.errors import InputError, RunError, unreadable
from fedplat.core.files import PathLike, user_path
from fedplat.core.status import ServerStatus
from fedplat.reports.run import load_run

# A server writes twice a second. One in another container has a process number that means nothing here.
_FRESH_S, _STALE_S = 2.0, 30.0


def status(folder: PathLike | None = None) -> dict[str, Any]:
    """The round and the clients of the server that is writing to `folder`; by default the only one under `runs/`.

    Raises:
        InputError: If there is no such folder, or several servers to choose from.
        RunError: If no server is running there.
    """
    return read_status(folder).model_dump()


def read_status(folder: PathLike | None) -> ServerStatus:
    if folder is not None:
        return _running(user_path(folder))
    found = {}
    for path in sorted(Path("runs").glob(f"*/{run_format.STATUS}")):
        with suppress(InputError, RunError):
            found[str(path.parent)] = _running(path.parent)
    if len(found) > 1:
        raise InputError(f"several servers are running. Name one's folder: {', '.join(found)}.")
    if not found:
        raise RunError("no server is writing to a folder under runs/. Name the folder that its --out named.")
    return found.popitem()[1]


def _running(folder: Path) -> ServerStatus:
    path = folder / run_format.STATUS
    try:
        found = ServerStatus.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        if not folder.is_dir():
            raise InputError(f"there is no folder {folder}. Name a running server's run folder.") from None
        summary = load_run(folder).summary
        raise RunError(
            f"no server is running in {folder}. Its status is {summary['status']}, after round {summary['rounds']}."
        ) from None
    except OSError as error:
        raise unreadable(path, error) from error
    except ValidationError:
        raise InputError(f"{path} is damaged, or is from another release of fedplat.") from None
    run_format.check_format(found.format, path)
    age_s = time.time() - found.written_at
    if age_s > _STALE_S or (age_s > _FRESH_S and not psutil.pid_exists(found.pid)):
        raise RunError(
            f"the server in {folder} was last heard of {units.duration(age_s)} ago, after round {found.round}. "
            "It has died or is frozen. Start it again with --resume."
        )
    return found
