"""Pickles a run's data, module and parts for workers that have fedplat and its libraries, but no file of the user's."""

from __future__ import annotations

import functools
import hashlib
import io
import marshal
import pickle
import random
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle  # type: ignore[import-untyped]
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fedplat.clients.engines.batched.client_tensor import PerClient
from fedplat.clients.spread.messages import RawTensor
from fedplat.core.errors import describe
from fedplat.data.federated import Samples
from fedplat.models.frozen import Shared

_STANDARD = tuple({sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib")})
_INSTALLED = {"site-packages", "dist-packages"}
_CACHED_FUNCTION = type(functools.cache(len))
#: cloudpickle has one list, for the whole process, of the modules that it pickles by value.
_LOCK = threading.RLock()
#: Each task seeds those of its own process. Code holds one after `from random import uniform`, for example.
_GLOBAL_GENERATORS = (vars(random)["_inst"], vars(np.random.mtrand)["_rand"], torch.default_generator)


class Unpicklable(Exception):
    """The text says why."""


class Packed(NamedTuple):
    code: bytes
    #: The samples and a pretrained model's frozen weights. Nothing changes them, so a node's workers share one copy.
    bulk: list[NDArray[np.uint8]]


class Packer:
    """The user's classes and functions go by value, together with the variables that they read."""

    def __init__(self) -> None:
        self._modules = [module for name, module in list(sys.modules.items()) if _is_users(name, module)]

    def pack(self, value: object, without: Sequence[object] = ()) -> Packed:
        """Each of the objects `without` becomes None."""
        with io.BytesIO() as file, self._by_value():
            (pickler := _Pickler(file, without)).dump(value)
            return Packed(file.getvalue(), pickler.bulk)

    def fingerprint(self, value: object) -> bytes:
        """It differs once `value` has changed, or any variable that its code reads. No tensor's values are read."""
        digest = hashlib.sha256()
        with self._by_value():
            _Fingerprinter(SimpleNamespace(write=digest.update), ()).dump(value)
        return digest.digest()

    def digest(self, value: object) -> bytes:
        """As `fingerprint`, but by the values of tensors, so it is the same once they are put back or made again."""
        digest = hashlib.sha256()
        with self._by_value():
            _Digester(SimpleNamespace(write=digest.update), ()).dump(value)
        return digest.digest()

    @contextmanager
    def _by_value(self) -> Iterator[None]:
        with _LOCK:
            known = cloudpickle.list_registry_pickle_by_value()
            added = [own for own in self._modules if own.__name__ not in known and own.__name__ in sys.modules]
            for module in added:
                cloudpickle.register_pickle_by_value(module)
            try:
                yield
            except Exception as error:
                raise Unpicklable(describe(error)) from error
            finally:
                for module in added:
                    cloudpickle.unregister_pickle_by_value(module)


def unpack(packed: Packed) -> Any:
    return cloudpickle.loads(packed.code, buffers=packed.bulk)


def _is_users(name: str, module: object) -> bool:
    # A library made with cffi only claims to be a module.
    if not issubclass(type(module), ModuleType) or name.partition(".")[0] == "fedplat":
        return False
    # Reading an attribute could make a lazy module load.
    own = object.__getattribute__(module, "__dict__")
    file = own.get("__file__")
    if own.get("__name__") != name or not (isinstance(file, str) and file.endswith(".py")):
        return False
    return not file.startswith(_STANDARD) and _INSTALLED.isdisjoint(path := Path(file).parts) and len(path) > 1


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: object, without: Sequence[object]) -> None:
        self.bulk: list[NDArray[np.uint8]] = []
        self._without = without
        #: The tensors and buffers that are bulk, by their ids.
        self._marked: dict[int, object] = {}
        super().__init__(file, pickle.HIGHEST_PROTOCOL, self._is_in_band)

    def _is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if id(buffer) in self._marked:
            self.bulk.append(np.frombuffer(buffer.raw(), np.uint8))
        return id(buffer) not in self._marked

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if any(value is other for other in self._without):
            return type(None), ()
        for number, generator in enumerate(_GLOBAL_GENERATORS):
            if value is generator:
                return _global_generator, (number,)
        if issubclass(kind, Samples):
            self._marked |= {id(tensor): tensor for tensor in (value.inputs, value.labels)}
        elif kind is Shared:
            plain = value.as_subclass(Tensor)
            self._marked[id(plain)] = plain
            return Shared.of, (plain, value.digest)
        elif kind is Tensor and value.layout is torch.strided and not (value.is_quantized or vars(value)):
            # PyTorch would pickle all of the memory that a slice is a view of.
            raw = RawTensor.of(value)
            buffer = pickle.PickleBuffer(raw.content.data)
            if id(value) in self._marked:
                self._marked[id(buffer)] = buffer
            return _tensor, (buffer, raw.dtype, raw.shape, value.requires_grad and value.is_leaf)
        elif kind is CodeType:
            # cloudpickle leaves out the file's name, which an error on a worker is to give.
            return marshal.loads, (marshal.dumps(value),)
        elif kind is _CACHED_FUNCTION and not _is_importable(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        elif issubclass(kind, nn.Module) and parametrize.is_parametrized(value):
            # Its own method refuses, since plain pickle could not find its class.
            return _blank, (kind,), vars(value)
        return super().reducer_override(value)


class _Fingerprinter(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), Tensor):
            return tuple, ((id(value), 0 if value.is_inference() else value._version),)
        if type(value) is CodeType:
            return int, (id(value),)
        return super().reducer_override(value)


class _Digester(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is CodeType:
            return int, (hash(value),)
        # A stand-in that the batched engine has left in a variable has no values of its own.
        if issubclass(kind, Shared | PerClient) or (kind is np.memmap and not value.flags.writeable):
            return int, (id(value),)
        if issubclass(kind, Tensor) and value.layout is torch.strided and not value.is_quantized:
            raw = RawTensor.of(value.as_subclass(Tensor))
            return tuple, ((hashlib.sha256(raw.content.data).digest(), raw.dtype, raw.shape),)
        return super().reducer_override(value)


def _is_importable(function: Any) -> bool:
    module = sys.modules.get(name := function.__module__)
    is_found = getattr(module, function.__name__, None) is function
    return is_found and name != "__main__" and not _is_users(name, module)


def _tensor(content: Any, dtype: torch.dtype, shape: tuple[int, ...], requires_grad: bool) -> Tensor:
    return RawTensor(np.frombuffer(content, np.uint8), dtype, shape).view().detach().requires_grad_(requires_grad)


def _global_generator(number: int) -> object:
    return _GLOBAL_GENERATORS[number]


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    cached: Callable[..., Any] = functools.lru_cache(**parameters)(function)
    return cached


def _blank(kind: type) -> object:
    return object.__new__(kind)
