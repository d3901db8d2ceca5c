"""A `Grid` on the virtual clock, for unmodified Flower apps. It keeps a run's records as the app goes."""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace

from flwr.app import Message

from fedplat.core.errors import InputError
from fedplat.core.messages import Account
from fedplat.core.run_format import Outcome, RoundRecord, TaskRecord
from fedplat.flower import internals
from fedplat.flower.hosting.client_apps import FIRST_NODE, HostedClients, HostedTask
from fedplat.flower.hosting.single_run import SingleRunGrid
from fedplat.server.round_records import RoundResult, mean_by_samples

#: A strategy that asks for the nodes this often, a second apart and with nothing sent, is waiting for more.
_MOST_NODE_QUERIES = 3


def _too_few(nodes: int) -> InputError:
    return InputError(
        f"the strategy is waiting for more than the {nodes} nodes that there are. "
        "Raise data.clients, or lower its minimum."
    )


def no_endless_wait(nodes: int) -> AbstractContextManager[None]:
    """Flower's older strategies wait for nodes on a lock, for a day, where the grid cannot see them."""

    def check(wanted: int) -> None:
        if wanted > nodes:
            raise _too_few(nodes)

    return internals.before_waiting_for_nodes(check)


class VirtualGrid(SingleRunGrid):
    """A round is one batch of training messages, and whatever follows until the next."""

    def __init__(self, clients: HostedClients, on_round: Callable[[RoundRecord, list[TaskRecord]], None]) -> None:
        super().__init__(internals.Run.create_empty(1))
        self.context.run_config = dict(clients.run_config)
        #: Seconds on the simulated clock so far.
        self.clock_s = 0.0
        self._clients, self._on_round = clients, on_round
        self._round = 0
        self._began_s = time.perf_counter()
        self._up_bytes = self._down_bytes = 0
        self._last: RoundRecord | None = None
        self._uncollected: dict[str, HostedTask] = {}
        self._this_round: list[HostedTask] = []
        self._trained_s = 0.0
        self._ids = itertools.count()
        self._owner = threading.current_thread()
        self._lock = threading.RLock()
        #: The group and type of the latest messages, and when they left.
        self._batch: tuple[str, str] | None = None
        self._sent_s = 0.0
        self._node_queries_s: list[float] = []

    def get_node_ids(self) -> Iterable[int]:
        if threading.current_thread() is self._owner:
            now = time.monotonic()
            if self._node_queries_s and now - self._node_queries_s[-1] <= 0.9:
                self._node_queries_s.clear()
            self._node_queries_s.append(now)
            if len(self._node_queries_s) > _MOST_NODE_QUERIES:
                raise _too_few(self._clients.count)
        return list(range(FIRST_NODE, FIRST_NODE + self._clients.count))

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        with self._lock:
            return self._push(list(messages))[0]

    def _push(self, messages: list[Message]) -> tuple[list[str], float]:
        if not messages:
            return [], self.clock_s
        # Flower's older strategies send a round's messages from many threads. They all leave at the same moment.
        batch = (messages[0].metadata.group_id, messages[0].metadata.message_type)
        if threading.current_thread() is self._owner or batch != self._batch:
            if any(message.metadata.message_type.startswith("train") for message in messages):
                self.close_round()
                self._round += 1
            self._batch, self._sent_s = batch, self.clock_s
        self._node_queries_s = []
        ids = []
        for message in messages:
            node = message.metadata.dst_node_id
            if not 0 <= node - FIRST_NODE < self._clients.count:
                raise InputError(f"the ServerApp sent a message to node {node}, which does not exist.")
            ids.append(str(next(self._ids)))
            internals.set_message_id(message, ids[-1])
            task = self._uncollected[ids[-1]] = self._clients.run(message, max(self._round, 1), self._sent_s)
            self._down_bytes += task.record.down_bytes
            self._this_round.append(task)
        return ids, self._sent_s

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """The answers that have arrived. If none has, the clock moves on to the first."""
        with self._lock:
            ids = [name for name in message_ids if name in self._uncollected]
            return self._collect(ids, min((self._uncollected[name].at_s for name in ids), default=0.0))

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        with self._lock:
            ids, sent_s = self._push(list(messages))
            last_s = max((self._uncollected[name].at_s for name in ids), default=0.0)
            until_s = min(last_s, math.inf if timeout is None else sent_s + timeout)
            answers = self._collect(ids, until_s, by_s=until_s)
            for name in ids:
                self._uncollected.pop(name, None)
            return answers

    def _collect(self, ids: list[str], until_s: float, by_s: float = math.inf) -> list[Message]:
        self.clock_s = max(self.clock_s, until_s)
        if any(self._uncollected[name].is_training for name in ids):
            self._trained_s = self.clock_s
        latest_s = min(self.clock_s, by_s)
        arrived = [self._uncollected.pop(name) for name in ids if self._uncollected[name].at_s <= latest_s]
        for task in arrived:
            task.collected = True
            if not task.answer.has_error():
                self._up_bytes += task.record.up_bytes
        return [task.answer for task in sorted(arrived, key=lambda task: task.at_s)]

    def close_round(self) -> None:
        sent, self._this_round = self._this_round, []
        training = sorted((task for task in sent if task.is_training), key=lambda task: task.record.client)
        if not training:
            return
        length_s = max(self._trained_s - training[0].sent_s, 0.0)
        late = {"outcome": Outcome.LATE, "busy_s": length_s, "up_bytes": 0, "cause": ""}
        late |= dict.fromkeys(("download_s", "probe_s", "compute_s", "upload_s", "loss"))
        tasks = [f.record if f.collected else replace(f.record, **late) for f in training]  # type: ignore[arg-type]
        scores = [f for f in sent if f.collected and f.answer.metadata.message_type.startswith("evaluate")]
        result = RoundResult(self._round, None, 0.0, length_s, Account(tasks))
        self._last = replace(
            result.record(self._last),
            clock_s=self.clock_s,
            wall_s=time.perf_counter() - self._began_s,
            # These count the app's evaluations and queries too.
            up_bytes=self._up_bytes,
            down_bytes=self._down_bytes,
            accuracy=mean_by_samples((task.accuracy, task.record.samples) for task in scores),
            loss=mean_by_samples((task.record.loss, task.record.samples) for task in scores),
        )
        self._on_round(self._last, tasks)
