"""Nothing that a program has started outlives its guard."""

import asyncio
import os
import signal

import psutil

from tests.support.processes import wait_for
from tritune.agent.host import process

# One child is plain, one has a session of its own, and one has no variables. The last two have lost their parent.
FAMILY = "sleep 300 & echo $!; (setsid sleep 300 & echo $!); (env -i sleep 300 & echo $!); wait"


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_programs_children_end_when_its_guard_is_killed_and_another_programs_do_not(user):
    async def start():
        guard = await process.spawn(["sh", "-c", FAMILY], user.environment, user.folder)
        return guard, [int(await guard.stdout.readline()) for _ in range(3)]

    async def run():
        (guard, children), (other, others) = await start(), await start()
        os.kill(guard.pid, signal.SIGKILL)
        await asyncio.to_thread(wait_for, lambda: not any(map(is_alive, children)), 10)
        assert all(map(is_alive, others))
        await process.end(guard)
        await process.end(other)
        assert not any(map(is_alive, others))

    asyncio.run(run())
