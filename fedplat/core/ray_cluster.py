"""Joins a Ray cluster, or starts one on this machine that makes no outbound call."""

from __future__ import annotations

import logging
import os
import signal
import site
import socket
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fedplat.core import extras
from fedplat.core.errors import InputError, describe

LOCAL, AUTO = "local", "auto"
_CONNECT_S = 10


def host_and_port(address: str) -> tuple[str, int] | None:
    """Of HOST:PORT or ray://HOST:PORT; None for anything else."""
    try:
        parts = urlsplit(address if address.startswith("ray://") else f"//{address}")
        return (parts.hostname, parts.port) if parts.hostname and parts.port else None
    except ValueError:
        return None


def quiet_environment(home: Path) -> dict[str, str]:
    """The variables with which a head node stays on loopback and calls nobody. `home` is an empty folder for it."""
    # Without this file, Ray's head asks cloud metadata addresses where it is.
    (home / "ray_bootstrap_config.yaml").write_text("{}", encoding="utf-8")
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    return quiet | {"HOME": str(home), "USERPROFILE": str(home), "PYTHONUSERBASE": site.getuserbase()}


@contextmanager
def joined(address: str, key: str) -> Iterator[Any]:
    """The module `ray`, connected to the cluster at `address`. Errors name the setting `key`."""
    extras.require(key, "ray", "ray")
    _check_reachable(address, key)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with _connected(address, f"{key}: could not join the cluster at {address}") as ray:
        yield ray


@contextmanager
def started(key: str, cpus: int, gpus: int) -> Iterator[Any]:
    """The module `ray`, connected to a cluster of this machine alone, which ends with the block."""
    extras.require(key, "ray", "ray")
    from ray._private import ray_constants

    # Ray reads its variable for this once, when it is imported.
    was_open, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    options = {"num_cpus": cpus, "num_gpus": gpus, "include_dashboard": False}
    try:
        with tempfile.TemporaryDirectory(prefix="fedplat-ray-", ignore_cleanup_errors=True) as home:
            quiet = quiet_environment(Path(home))
            with _connected(LOCAL, f"{key}: could not start Ray on this machine", quiet, options) as ray:
                yield ray
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_open


def node_resources(ray: Any) -> list[tuple[float, float]]:
    """The CPUs and GPUs of each node that is alive."""
    nodes = (node["Resources"] for node in ray.nodes() if node["Alive"])
    return [(node.get("CPU", 0), node.get("GPU", 0)) for node in nodes]


@contextmanager
def _connected(
    address: str, failure: str, variables: Mapping[str, str] | None = None, options: Mapping[str, Any] | None = None
) -> Iterator[Any]:
    """A program that has called `ray.init` itself keeps that connection."""
    import ray
    from ray._private import worker

    if ray.is_initialized():
        yield ray
        return
    on_termination = signal.getsignal(signal.SIGTERM)
    # Ray would report each lost process on standard output, which is for a command's result.
    worker._worker_logs_enabled = False
    try:
        try:
            with (
                _termination_blocked(),
                _environment(variables or {}),
                warnings.catch_warnings(action="ignore", category=FutureWarning),
            ):
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options or {})
        except Exception as error:
            raise InputError(f"{failure}: {describe(error)}") from error
        finally:
            # Ray's own handler would end the process without saving the round.
            if on_termination is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_termination)
        yield ray
    finally:
        ray.shutdown()
        worker._worker_logs_enabled = True


@contextmanager
def _termination_blocked() -> Iterator[None]:
    """Processes that start meanwhile keep the block, and end with this one.

    A batch system sends SIGTERM to all of a job's processes, and Ray's must last until the round has been saved.
    """
    if sys.platform != "linux":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before:
            del os.environ[name]
        os.environ.update(before)


def _check_reachable(address: str, key: str) -> None:
    """Ray itself retries for minutes. It would also take the word "local" to start a cluster that calls out."""
    if address == AUTO:
        return
    if (place := host_and_port(address)) is None:
        raise InputError(f"{key}: found {address!r}, but it should be HOST:PORT, ray://HOST:PORT or auto.")
    try:
        socket.create_connection(place, _CONNECT_S).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f"{key}: nothing answers at {address}: {getattr(error, 'strerror', 0) or error}.") from error
