"""The gRPC service of a real agent, spoken to directly."""

import asyncio
import hashlib
import os

import grpc
import pytest

from tritune.common import keys
from tritune.common.channel import open_channel
from tritune.coordinator.fleet import transfer
from tritune.coordinator.plan.files import Bundle
from tritune.proto import agent_pb2 as pb
from tritune.proto import agent_pb2_grpc


def talk(address, key, conversation):
    async def run():
        async with open_channel(address, key) as channel:
            return await conversation(agent_pb2_grpc.AgentStub(channel))

    return asyncio.run(run())


def refusal(address, key, conversation):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        talk(address, key, conversation)
    return caught.value.code()


async def lease(stub, session="one", protocol=1):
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
    assert refusal(address, ours, lambda stub: lease(stub, protocol=2)) == grpc.StatusCode.UNIMPLEMENTED
    stranger = keys.generate()["coordinator"]
    trusting = keys.Key(stranger.private_key, stranger.certificate, ours.authority)
    assert refusal(address, trusting, lambda stub: stub.Describe(pb.DescribeRequest())) == grpc.StatusCode.UNAVAILABLE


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
