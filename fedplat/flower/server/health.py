"""The standard gRPC health service, with reflection so that grpcurl needs no .proto file."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from fedplat.core.errors import InputError
from fedplat.deployment.address import Address
from fedplat.deployment.listener import bind

#: The service that is SERVING only while rounds run. The server as a whole, "", is SERVING while it is up.
TRAINING = "training"


@dataclass(frozen=True)
class Health:
    address: Address
    set_training: Callable[[bool], None]


@contextmanager
def health_service(address: Address) -> Iterator[Health]:
    # gRPC would not say why a port cannot be had.
    bind(address, "--health").close()
    servicer, states = health.HealthServicer(), health_pb2.HealthCheckResponse

    def set_training(training: bool) -> None:
        servicer.set(TRAINING, states.SERVING if training else states.NOT_SERVING)

    with ThreadPoolExecutor(4) as pool:
        server = grpc.server(pool, options=[("grpc.so_reuseport", 0)])
        health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
        reflection.enable_server_reflection([health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        try:
            port = server.add_insecure_port(str(address))
        except RuntimeError as error:
            raise InputError(f"--health: cannot listen on {address}. Choose another port.") from error
        set_training(False)
        server.start()
        try:
            yield Health(Address(address.host, port), set_training)
        finally:
            servicer.enter_graceful_shutdown()
            server.stop(0).wait()
