"""The arguments of a Triton that we start, in a process or in a container; and the wait for it to answer."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

from tritune.agent.servers.triton_client import TritonClient, TritonError
from tritune.common import completion, model_config, tasks
from tritune.common.trial import ModelSetup, Server

_POLL_S = 0.01


def arguments(server: Server, name: str, repository: Path, address: str, ports: Sequence[int]) -> list[str]:
    """Returns tritonserver's arguments. `ports` are for HTTP, gRPC and metrics."""
    words = [f"--{flag.name}={flag.value}" if flag.value else f"--{flag.name}" for flag in server.flags]
    words += [f"--id={name}", f"--model-repository={repository}", "--model-control-mode=explicit"]
    for service, port in zip(("http", "grpc", "metrics"), ports, strict=True):
        words += [f"--{service}-address={address}", f"--{service}-port={port}"]
    return words


def endpoint(server: Server, ports: Sequence[int]) -> str:
    # A certificate for this host names it "localhost".
    host = "localhost" if any(flag.name == "ssl-grpc-use-ssl" for flag in server.client_flags) else "127.0.0.1"
    return f"{host}:{ports[server.protocol == 'grpc']}"


def needs_completion(models: Sequence[ModelSetup], repository: Path) -> bool:
    """Returns whether Triton may have to complete any of the models' configs.

    The Python backend spends over a second to ask a model for its config, even when the model has nothing to add.
    """
    return not all(completion.is_whole(model_config.parse(one.config), repository / one.name) for one in models)


async def connect(server: Server, address: str, name: str, gone: Callable[[], bool]) -> TritonClient | None:
    """Returns a client of the server called `name`, or None if that server ends first or another has its port."""
    host, _, port = address.rpartition(":")
    while not gone():
        try:  # Plain TCP first: gRPC would back off for a second after one refusal.
            (await asyncio.open_connection(host, int(port)))[1].close()
        except OSError:
            await asyncio.sleep(_POLL_S)
            continue
        client = TritonClient(address, server.protocol, server.client_flags)
        answered = None
        try:
            answered = (await tasks.wait_for(client.metadata(), 5))["name"]
        except (TritonError, asyncio.TimeoutError):
            await asyncio.sleep(5 * _POLL_S)
        finally:
            if answered != name:
                await client.close()
        if answered is not None:
            return client if answered == name else None
    return None
