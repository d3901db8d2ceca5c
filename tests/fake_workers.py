"""Workers in this process that stand in for Ray's. What they are sent is pickled, and its arrays are read-only."""

import pickle
from contextlib import contextmanager
from dataclasses import dataclass, replace

import cloudpickle

from fedplat.clients.spread import ray_links
from fedplat.clients.spread.links import Answered, Parcel, WorkerLost
from fedplat.clients.spread.worker import Worker


def travelled(value):
    buffers = []
    content = pickle.dumps(value, 5, buffer_callback=buffers.append)
    return cloudpickle.loads(content, buffers=[bytes(buffer) for buffer in buffers])


@dataclass
class NoAnswer:
    cluster: "FakeCluster"
    is_lost: bool

    def has_come(self, within_s=0.0):
        self.cluster.waited_s += 0 if self.is_lost else within_s
        return self.is_lost

    def get(self):
        assert self.is_lost, "it would wait for ever"
        raise WorkerLost("it was killed")


class FakeLink:
    def __init__(self, cluster, number, budget_bytes):
        self.cluster, self.number, self.worker = cluster, number, Worker(budget_bytes)

    def ask(self, method, *arguments):
        cluster = self.cluster
        if self.number >= cluster.room:
            return NoAnswer(cluster, is_lost=False)
        cluster.calls.append((self.number, method, arguments))
        if self.worker is None or cluster.dies(self.number, method, len(cluster.calls_of(method, self.number))):
            self.worker = None
            return NoAnswer(cluster, is_lost=True)
        outcome = self.worker.call(method, *travelled([a.value if isinstance(a, Parcel) else a for a in arguments]))
        if method == "train" and outcome.value:
            busy_s = sum(work.seen for work in outcome.value.work) * cluster.slowness.get(self.number, 1)
            outcome = replace(outcome, value=replace(outcome.value, busy_s=busy_s))
        return Answered(travelled(outcome))

    def close(self):
        self.cluster.closed.append(self.number)


class FakeCluster:
    def __init__(self, monkeypatch):
        self.links, self.calls, self.closed = [], [], []
        #: Given a worker's number, a method and how often it has been called there, whether the worker dies in it.
        self.dies = lambda number, method, count: False
        #: The seconds that a worker says that it took for a sample.
        self.slowness = {}
        #: Workers from this number on never start.
        self.room = 1000
        #: How long the driver would have waited for those.
        self.waited_s = 0.0
        monkeypatch.setattr(ray_links, "ray_cluster_for", self._open)

    @contextmanager
    def _open(self, settings, most_workers):
        def start():
            self.links.append(FakeLink(self, len(self.links), settings.feedback_mb * 1e6))
            return self.links[-1]

        yield ray_links.Cluster(start, settings.ray_workers or 2, has_gpus=False)

    def calls_of(self, method, worker=None):
        return [arguments for number, name, arguments in self.calls if name == method and worker in (None, number)]

    def jobs(self, worker=None):
        return [job for job, _ in self.calls_of("train", worker)]
