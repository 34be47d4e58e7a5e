"""Asks an agent the standard gRPC health question, for probes that cannot speak mutual TLS themselves."""

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tritune.common import keys
from tritune.common.channel import open_channel
from tritune.common.errors import RunError


async def ask(address: str, key: keys.Key | None) -> None:
    async with open_channel(address, key) as channel:
        try:
            answer = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=5)
        except grpc.aio.AioRpcError as error:
            raise RunError(f"No agent answers at {address} with this key ({error.code().name}).") from None
    if answer.status != health_pb2.HealthCheckResponse.SERVING:
        raise RunError(f"The agent at {address} is draining.")
    print("serving")
