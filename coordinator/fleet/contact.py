"""The first contact with an agent, and one clear reason when it fails."""

import asyncio
import os
import socket
import ssl

import grpc

from tritune.common import keys, tasks, wire
from tritune.common.about import PROTOCOL, mismatch, version
from tritune.proto import agent_pb2 as pb
from tritune.proto import agent_pb2_grpc

CONTACT_TIMEOUT_S = 3.0


class Unusable(Exception):
    """Says why an agent cannot be used.

    `lasting` is for what waiting will not mend, and `silent` for an address where nothing answers.
    """

    def __init__(self, reason: str, lasting: bool = False, silent: bool = False, bad_input: bool = False) -> None:
        super().__init__(reason)
        self.lasting, self.silent, self.bad_input = lasting or bad_input, silent, bad_input


async def describe(channel: grpc.aio.Channel, address: str, key: keys.Key | None, timeout: float) -> pb.Description:
    try:
        answer: pb.Description = await agent_pb2_grpc.AgentStub(channel).Describe(pb.DescribeRequest(), timeout=timeout)
    except grpc.aio.AioRpcError as error:
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            raise Unusable(f"no answer within {timeout:g} s", silent=True) from None
        if error.code() == grpc.StatusCode.UNAVAILABLE:
            raise await _why_unavailable(address, key) from None
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            raise Unusable("a gRPC server, but no agent. Check the port", True) from None
        raise refusal(error) from None
    if answer.protocol != PROTOCOL:
        raise Unusable(mismatch(answer.version, version(), agent_is_older=answer.protocol < PROTOCOL), lasting=True)
    return answer


def refusal(error: grpc.aio.AioRpcError) -> Unusable:
    code, reason = error.code(), (error.details() or error.code().name).rstrip(".")
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return Unusable("the connection broke")
    lasting = code in (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNIMPLEMENTED)
    return Unusable(
        reason, lasting, bad_input=code in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.PERMISSION_DENIED)
    )


async def resolve(address: str) -> list[str]:
    """Returns every address of a name, or an empty list if it has none for now."""
    host, port = wire.split_address(address)
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return list(dict.fromkeys(wire.join_address(str(entry[4][0]), port) for entry in found))


async def _why_unavailable(address: str, key: keys.Key | None) -> Unusable:
    """Returns the reason why an address is unavailable.

    gRPC says the same for a closed port and for a wrong key, so we look at the handshake ourselves.
    """
    if address.startswith("unix:"):
        return Unusable("not running", silent=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.set_alpn_protocols(["h2"])
    if key:
        context.load_verify_locations(cadata=key.authority.decode())
    try:
        _, writer = await tasks.wait_for(
            asyncio.open_connection(*wire.split_address(address), ssl=context), CONTACT_TIMEOUT_S
        )
    except ssl.SSLCertVerificationError:
        if key:
            return Unusable(
                "wrong key: its key is from another `tritune keygen`. Use one pair everywhere", bad_input=True
            )
        return Unusable("it needs a key. Add --key DIR/coordinator.key", bad_input=True)
    except ssl.SSLError as error:
        if key and error.reason == "WRONG_VERSION_NUMBER":
            return Unusable("it has no key. Start it with --key DIR/agent.key, or leave out ours", bad_input=True)
    except asyncio.TimeoutError:
        pass
    except OSError as error:
        return Unusable(f"no answer ({os.strerror(error.errno) if error.errno else 'connection closed'})", silent=True)
    else:
        writer.close()
    return Unusable("no answer", silent=True)
