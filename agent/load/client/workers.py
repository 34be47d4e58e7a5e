"""The processes of one run of our own load generators."""

import asyncio
import contextlib
import shutil
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from tritune.agent.failures import diagnose
from tritune.agent.host import process
from tritune.agent.host.slot import Slot
from tritune.agent.load.client import worker_files
from tritune.common import outcome, tasks

Report = TypeVar("Report")
_NOTICE_S = 0.1  # For every worker to learn when a run begins.


class Workers:
    def __init__(self) -> None:
        self.by_folder: dict[Path, process.Process] = {}

    def begin(self) -> float:
        """Returns the moment at which they all begin."""
        origin = time.monotonic() + _NOTICE_S
        for folder in self.by_folder:
            (folder / "written").write_text(repr(origin))
            (folder / "written").rename(folder / worker_files.START)  # So that no worker reads half of it.
        return origin

    def stop(self) -> None:
        for folder in self.by_folder:
            (folder / worker_files.STOP).touch()

    async def until_all_say(self, word: str) -> None:
        for worker in self.by_folder.values():
            assert worker.stdout is not None
            lines: list[str] = []
            async for line in worker.stdout:
                if line.strip() == word.encode():
                    break
                lines.append(line.decode(errors="replace"))
            else:
                raise diagnose(outcome.HOST, "The load generator ended too early.", lines)

    async def reports(self, kind: type[Report]) -> list[Report]:
        for worker in self.by_folder.values():
            output, _ = await worker.communicate()
            if worker.returncode:
                message = f"The load generator ended with status {worker.returncode}."
                raise diagnose(outcome.CRASHED, message, output.decode(errors="replace").splitlines())
        return [msgspec.msgpack.decode((one / worker_files.REPORT).read_bytes(), type=kind) for one in self.by_folder]


class Crew:
    """Decides how many workers send one load. It grows when they turn out to be too few."""

    def __init__(self, slot: Slot) -> None:
        self._cores = len(slot.usable_cores)
        self._fewest = self._last = 1

    def size(self, likely_need: int, most_useful: int) -> int:
        """Returns how many workers to start. Half of the slot's cores stay with the server until they are needed."""
        self._last = max(1, min(max(self._fewest, min(likely_need, self._cores // 2)), most_useful))
        return self._last

    def grow(self) -> bool:
        """Doubles the workers of later runs, up to one for each core. Returns False if there can be no more."""
        wanted = min(2 * self._last, self._cores)
        has_grown, self._fewest = wanted > max(self._last, self._fewest), wanted
        return has_grown


@contextlib.asynccontextmanager
async def running(module: str, slot: Slot, orders: Sequence[msgspec.Struct]) -> AsyncIterator[Workers]:
    """Starts a worker for each of the orders. The block begins when all are ready, and none outlives it."""
    root, workers = Path(tempfile.mkdtemp(dir=slot.folder)), Workers()
    try:
        for number, own in enumerate(orders):
            await tasks.finish(asyncio.to_thread(_write, folder := root / str(number), own))
            child = await process.spawn([sys.executable, "-m", module, str(folder)], {}, slot.folder, slot.cores)
            workers.by_folder[folder] = child
            slot.clients.add(child.pid)
        await workers.until_all_say(worker_files.STARTED)
        yield workers
    finally:
        for child in workers.by_folder.values():
            slot.clients.discard(child.pid)
            await process.end(child)
        await tasks.finish(asyncio.to_thread(shutil.rmtree, root, ignore_errors=True))


def _write(folder: Path, orders: msgspec.Struct) -> None:
    folder.mkdir()
    (folder / worker_files.ORDERS).write_bytes(msgspec.msgpack.encode(orders))
