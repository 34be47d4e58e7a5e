"""The gRPC service of a real agent, spoken to directly."""

import asyncio
import hashlib
import os
import socket
import sys
import tempfile

import grpc
import pytest

from tests.support.processes import Child
from tritune.common import keys
from tritune.common.about import PROTOCOL, version
from tritune.common.channel import open_channel
from tritune.coordinator.fleet import transfer
from tritune.coordinator.plan.files import Bundle
from tritune.proto import agent_pb2 as pb
from tritune.proto import agent_pb2_grpc

# Another user may be unable to read this Python's files, so all is imported first.
AS_ANOTHER_USER = """
import asyncio, encodings.idna, concurrent.futures.thread, os, sys, grpc
import tritune.coordinator.commands.agents
from tritune.common.about import version
from tritune.coordinator.cli import main
from tritune.proto import agent_pb2 as pb, agent_pb2_grpc

version(), os.setgid(54321), os.setuid(54321)
with grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)]) as channel:
    stub = agent_pb2_grpc.AgentStub(channel)
    for call in (
        lambda: stub.Describe(pb.DescribeRequest()),
        lambda: next(stub.Lease(iter([pb.Ping(session="one")]))),
        lambda: stub.Prepare(pb.PrepareRequest(session="one")),
        lambda: stub.Offer(pb.OfferRequest(session="one")),
        lambda: stub.Upload(iter([pb.Chunk(session="one")])),
        lambda: next(stub.Measure(pb.MeasureRequest(session="one"))),
    ):
        try:
            call()
        except grpc.RpcError as error:
            print(error.code().name)
sys.exit(0 if sys.argv[1].startswith("unix:") else main(["agents", "--agent", sys.argv[1]]))
"""
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


def talk(address, key, conversation):
    async def run():
        async with open_channel(address, key) as channel:
            return await conversation(agent_pb2_grpc.AgentStub(channel))

    return asyncio.run(run())


def refusal(address, key, conversation):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        talk(address, key, conversation)
    return caught.value.code()


async def lease(stub, session="one", protocol=PROTOCOL):
    call = stub.Lease()
    await call.write(pb.Ping(session=session, holder=session, protocol=protocol))
    await call.read()
    return call


def test_the_agent_itself_refuses_an_agents_key_a_call_without_a_lease_and_another_protocol(user):
    pair = keys.generate()
    keys.write(pair["agent"], user.folder / "agent.key")
    address = user.agent("a", "--key", user.folder / "agent.key").address
    ours = pair["coordinator"]
    assert (
        refusal(address, pair["agent"], lambda stub: stub.Describe(pb.DescribeRequest()))
        == grpc.StatusCode.PERMISSION_DENIED
    )
    assert refusal(address, ours, lambda stub: stub.Offer(pb.OfferRequest(session="none"))) == grpc.StatusCode.ABORTED
    assert refusal(address, ours, lambda stub: lease(stub, protocol=1)) == grpc.StatusCode.UNIMPLEMENTED
    stranger = keys.generate()["coordinator"]
    trusting = keys.Key(stranger.private_key, stranger.certificate, ours.authority)
    assert refusal(address, trusting, lambda stub: stub.Describe(pb.DescribeRequest())) == grpc.StatusCode.UNAVAILABLE


@needs_root
@pytest.mark.parametrize("listen", ["127.0.0.1:0", "[::1]:0"])
def test_without_a_key_it_serves_only_its_own_user(user, listen):
    try:
        socket.create_server((host := listen[:-2].strip("[]"), 0), family=socket.getaddrinfo(host, 0)[0][0]).close()
    except OSError:
        pytest.skip(f"this host has no {listen}")
    address = user.agent(listen=listen).address
    output = Child([sys.executable, "-c", AS_ANOTHER_USER, address], user.environment, "/").finish(1)
    assert output.count("PERMISSION_DENIED") == 6 and output.count("error:") == 1
    assert "serves only its own user (uid 0), and not uid 54321" in output
    assert talk(address, None, lambda stub: stub.Describe(pb.DescribeRequest())).version == version()


@needs_root
def test_a_unix_socket_is_its_users_alone_even_in_an_open_folder(user):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        usual = os.umask(0)
        try:
            address = user.agent(listen=f"unix:{folder}/agent").address
        finally:
            os.umask(usual)
        output = Child([sys.executable, "-c", AS_ANOTHER_USER, address], user.environment, "/").finish()
        assert output.count("UNAVAILABLE") == 6
        assert talk(address, None, lambda stub: stub.Describe(pb.DescribeRequest())).protocol == PROTOCOL


def test_a_transfer_goes_on_from_where_it_broke(user):
    data = os.urandom(5_500_000)
    (user.folder / "weights").write_bytes(data)
    bundle = Bundle()
    bundle.add_tree({"weights": user.folder / "weights", "empty": b""})
    blob = pb.Blob(sha256=hashlib.sha256(data).hexdigest(), size=len(data))

    async def conversation(stub):
        held = await lease(stub)
        await stub.Offer(pb.OfferRequest(session="one", blobs=[blob]))
        await stub.Upload(iter([pb.Chunk(session="one", blob=blob, data=data[:2_500_000])]))
        first, second = [], []
        for shown in (first, second):
            await transfer.send(stub, "one", 0, bundle, shown.append)
        held.cancel()
        return first[-1], second

    assert talk(user.agent().address, None, conversation) == ("receiving 3 of 3 MB", [])
