"""How a load generator's process and the agent speak: by files in the worker's folder, and by lines that it prints."""

import asyncio
from pathlib import Path

ORDERS, REPORT = "orders", "report"
START = "start"  # It holds the moment at which all workers begin.
STOP = "stop"
STARTED, DONE = "started", "done"
POLL_S = 0.02


async def until_there(path: Path) -> None:
    while not path.exists():
        await asyncio.sleep(POLL_S)


async def wait_for_start(folder: Path) -> float:
    print(STARTED, flush=True)
    await until_there(folder / START)
    return float((folder / START).read_text())
