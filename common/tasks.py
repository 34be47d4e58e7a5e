"""Small asyncio helpers that Python 3.10 lacks."""

import asyncio
import contextlib
from collections.abc import Awaitable
from typing import Any, TypeVar

import async_timeout

Result = TypeVar("Result")


async def cancel(*tasks: "asyncio.Future[Any]") -> None:
    """Cancels tasks, and waits until they have cleaned up."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def race(*work: Awaitable[Result]) -> Result:
    """Returns the result or the error of whichever ends first. The others are cancelled."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await finish(cancel(*tasks))


async def finish(work: Awaitable[Result]) -> Result:
    """Runs a clean-up to its end, even if the caller is cancelled meanwhile."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        while not task.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([task])
        raise


async def wait_for(work: Awaitable[Result], seconds: float) -> Result:
    """Awaits `work` for at most `seconds`.

    Use this and not asyncio's, which before Python 3.12 swallows a cancellation that comes as the work ends.
    """
    async with async_timeout.timeout(seconds):
        return await work
