"""Sends an agent the files that its store lacks, in chunks, from where an earlier try stopped."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any

from tritune.common.digest import CHUNK_BYTES
from tritune.common.errors import RunError
from tritune.coordinator.plan.files import Bundle
from tritune.proto import agent_pb2 as pb


async def send(stub: Any, session: str, slot: int, bundle: Bundle, show: Callable[[str], None]) -> None:
    blobs = [pb.Blob(sha256=name, size=size) for name, (size, _) in bundle.blobs.items()]
    wanted = await stub.Offer(pb.OfferRequest(session=session, slot=slot, blobs=blobs))
    if not wanted.blobs:
        return
    total, sent = sum(blob.size - blob.offset for blob in wanted.blobs), 0
    call = stub.Upload()
    try:
        async for chunk in _chunks(session, wanted.blobs, bundle):
            await call.write(chunk)
            sent += len(chunk.data)
            show(f"receiving {sent / 1e6:.0f} of {total / 1e6:.0f} MB")
        await call.done_writing()
    except asyncio.InvalidStateError:  # The agent has ended the call. Awaiting it gives the reason.
        pass
    except BaseException:
        call.cancel()
        raise
    await call


async def _chunks(session: str, wanted: Sequence[pb.Blob], bundle: Bundle) -> AsyncIterator[pb.Chunk]:
    for blob in wanted:
        size, source = bundle.blobs[blob.sha256]
        for offset in range(blob.offset, size, CHUNK_BYTES) or [size]:  # Even an empty file needs one chunk.
            length = min(CHUNK_BYTES, size - offset)
            if isinstance(source, bytes):
                data = source[offset : offset + length]
            else:
                data = await asyncio.to_thread(_read, source, offset, length)
            yield pb.Chunk(session=session, blob=pb.Blob(sha256=blob.sha256, size=size, offset=offset), data=data)


def _read(path: Path, offset: int, length: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        data = file.read(length)
    if len(data) < length:
        raise RunError(f"{path} changed during the sweep. Run the same command again, and leave the model alone.")
    return data
