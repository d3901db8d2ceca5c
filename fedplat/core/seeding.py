"""Every random number derives from (seed, purpose, round, client). Only users' code meets a global generator."""

from __future__ import annotations

import random
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    import torch

#: Global generators and PyTorch's flags are shared by all threads. Whoever sets or relies on them holds this, so that
#: runs in several threads take turns.
TURN = threading.RLock()
_inside = threading.local()


def _sequence(seed: int, purpose: str, *place: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *place))


def generator(seed: int, purpose: str, round: int = 0, client: int = 0) -> np.random.Generator:
    return np.random.default_rng(_sequence(seed, purpose, round, client))


def split(key: NDArray[np.uint64], index: ArrayLike) -> NDArray[np.uint64]:
    """Output number `index` of the SplitMix64 generator that starts at `key`."""
    z = key + (np.asarray(index).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: NDArray[np.uint64] = z ^ (z >> np.uint64(31))
    return mixed


def keys(seed: int, purpose: str, round: int, clients: ArrayLike) -> NDArray[np.uint64]:
    """Where each client's stream starts, for `split`."""
    key = _sequence(seed, purpose, round).generate_state(1, np.uint64).astype(np.uint64)
    return split(key, np.atleast_1d(clients))


def uniform(seed: int, purpose: str, round: int, clients: ArrayLike, draw: ArrayLike = 0) -> NDArray[np.float64]:
    """Draw number `draw` of each client's stream, in (0, 1). `clients` and `draw` broadcast.

    A generator for each client would cost more than the client's training. Here a whole cohort takes a few
    array operations, and a client's numbers still do not depend on who else is asked for.
    """
    return uniform_from(keys(seed, purpose, round, clients), draw)


def uniform_from(starts: NDArray[np.uint64], draw: ArrayLike) -> NDArray[np.float64]:
    """As `uniform`, from the streams' `keys`."""
    return ((split(starts, np.atleast_1d(draw)) >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52


def normal(seed: int, purpose: str, round: int, clients: ArrayLike, count: int = 1) -> NDArray[np.float64]:
    """`count` standard normal draws for each client, as (count, clients)."""
    draws = uniform(seed, purpose, round, np.asarray(clients)[None, :], np.arange(2 * count)[:, None])
    normals: NDArray[np.float64] = np.sqrt(-2 * np.log(draws[0::2])) * np.cos(2 * np.pi * draws[1::2])
    return normals


def _generator_states(device: torch.device | None) -> Callable[[], None]:
    """Gives the function that puts the global generators back as they are now."""
    import torch

    gpu = torch.get_device_module(device) if device is not None and device.type != "cpu" else None
    on_cpu, on_gpu = torch.get_rng_state(), gpu and gpu.get_rng_state(device)
    pythons, numpys = random.getstate(), np.random.get_state()  # noqa: NPY002

    def restore() -> None:
        torch.set_rng_state(on_cpu)
        random.setstate(pythons)
        np.random.set_state(numpys)  # noqa: NPY002
        if gpu:
            gpu.set_rng_state(on_gpu, device)

    return restore


@contextmanager
def seeded_torch(
    seed: int, purpose: str, round: int = 0, client: int = 0, device: torch.device | None = None
) -> Iterator[None]:
    """Seed torch's global generator around a user's code, and put it back afterwards. Other threads' runs wait."""
    import torch

    value = int(_sequence(seed, purpose, round, client).generate_state(1, np.uint64)[0])
    with TURN:
        outer, _inside.block = getattr(_inside, "block", None), (restore := _generator_states(device), device)
        try:
            torch.default_generator.manual_seed(value)
            if device is not None and device.type == "mps":
                torch.mps.manual_seed(value)
            elif device is not None and device.type == "cuda":
                with torch.cuda.device(device):
                    torch.cuda.manual_seed(value)
            yield
        finally:
            _inside.block = outer
            restore()


@contextmanager
def seeded_module(seed: int, purpose: str, round: int, client: int, device: torch.device) -> Iterator[None]:
    """As `seeded_torch`, for a forward pass or a loss, which may draw from Python's or NumPy's generator too."""
    import torch

    with seeded_torch(seed, purpose, round, client, device):
        random.seed(torch.initial_seed())
        np.random.seed(torch.initial_seed() % 2**32)  # noqa: NPY002
        yield


def states() -> bytes:
    """Differs once a global generator has been drawn from."""
    import torch

    numpys: Any = np.random.get_state()  # noqa: NPY002
    places = repr((numpys[2:], hash(random.getstate()[1]))).encode()
    return torch.get_rng_state().numpy().tobytes() + bytes(numpys[1]) + places


@contextmanager
def paused() -> Iterator[None]:
    """Within a seeded block, let other threads have their turn while this one only waits."""
    if (block := getattr(_inside, "block", None)) is None:
        yield
        return
    restore_outer, device = block
    restore_own = _generator_states(device)
    restore_outer()
    TURN.release()
    try:
        yield
    finally:
        TURN.acquire()
        restore_own()
