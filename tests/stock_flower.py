"""Flower's own SuperLink and SuperNodes on loopback, with their outbound calls off. The benchmarks use it too."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

import fedplat
from tests.processes import free_port, until


@dataclass
class StockFlower:
    address: str
    home: Path
    environment: dict

    def run(self, app, out, timeout_s=300):
        command = ["flwr", "run", str(app), "lab", "--run-config", f'out="{out}"', "--stream"]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=timeout_s)
        logs = [done.stdout, done.stderr, *(path.read_text() for path in self.home.glob("*.log"))]
        assert (out / "summary.json").exists(), "\n".join(logs)
        return fedplat.load_run(out)


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def stock_flower(home, nodes):
    port = free_port()
    address = f"127.0.0.1:{port}"
    home.mkdir()
    (home / "config.toml").write_text(
        f'[superlink]\ndefault = "lab"\n[superlink.lab]\naddress = "{address}"\ninsecure = true\n'
    )
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "FLWR_HOME": str(home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    }
    started = []

    def start(name, *command):
        with (home / f"{name}.log").open("w") as log:
            arguments = [*command, "--insecure", "--host", "127.0.0.1"]
            started.append(psutil.Popen(arguments, env=environment, cwd=home, stdout=log, stderr=log))

    try:
        start("link", "flower-superlink", "--port", str(port), "--disable-runtime-dependency-installation")
        until(lambda: _is_listening(port), (home / "link.log").read_text)
        for node in nodes:
            options = ("--superlink", address, "--port", str(free_port()), "--node-config", f"partition-id={node}")
            start(f"node-{node}", "flower-supernode", *options)
        yield StockFlower(address, home, environment)
    finally:
        for process in started:
            with suppress(psutil.Error):
                for member in [process, *process.children(recursive=True)]:
                    with suppress(psutil.Error):
                        member.kill()
            process.wait()
