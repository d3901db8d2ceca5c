"""Two Ray nodes on loopback, with their outbound calls off. The benchmarks use it too."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from fedplat.core.ray_cluster import quiet_environment

_NODES = """
import sys
from ray.cluster_utils import Cluster
small = {"num_cpus": 1, "object_store_memory": 200_000_000}
cluster = Cluster(True, head_node_args=small | {"include_dashboard": False})
second = cluster.add_node(**small)
print(cluster.address, second.node_id, flush=True)
sys.stdin.readline()
cluster.remove_node(second, allow_graceful=False)
cluster.wait_for_nodes(120)
print('dead', flush=True)
sys.stdin.readline()
"""


class Nodes:
    def __init__(self, process, environment):
        self._process, self.environment = process, environment
        self.address, self.second = process.stdout.readline().split()

    def kill_second(self):
        print(file=self._process.stdin, flush=True)

    def wait_until_noticed(self):
        """The head node counts a killed one as alive for some seconds."""
        assert "dead\n" in self._process.stdout


@contextmanager
def ray_cluster():
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        environment, pipe = os.environ | quiet_environment(Path(home)) | {"RAY_TMPDIR": home}, subprocess.PIPE
        command = [sys.executable, "-c", _NODES]
        with subprocess.Popen(command, env=environment, cwd=home, stdin=pipe, stdout=pipe, text=True) as process:
            try:
                yield Nodes(process, environment)
            finally:
                for member in (*psutil.Process(process.pid).children(recursive=True), process):
                    with suppress(psutil.Error):
                        member.kill()
