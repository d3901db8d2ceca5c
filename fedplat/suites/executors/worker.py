"""Sets up a local worker process. It imports little, so that a worker ignores Ctrl-C almost from its start."""

import os
import signal
import sys
import threading
from multiprocessing.connection import Connection


def set_up(lifeline: Connection) -> None:
    # Ctrl-C is for the parent, which then ends its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(lifeline,), daemon=True).start()
    # What a user's code prints must not mix with the output of --json.
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    import fedplat.runner.run  # noqa: F401


def _exit_with_parent(lifeline: Connection) -> None:
    """A suite that is started again will want this run's folder at once."""
    lifeline.poll(None)
    os._exit(1)
