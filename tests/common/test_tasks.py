import asyncio

import pytest

from tritune.common import tasks


def test_a_cancellation_that_comes_as_the_work_ends_is_not_lost():
    async def cancel_at_the_end():
        answer = asyncio.get_running_loop().create_future()
        waiting = asyncio.create_task(tasks.wait_for(answer, 60))
        await asyncio.sleep(0)
        answer.set_result(1)
        waiting.cancel()
        await asyncio.wait([waiting])
        return waiting.cancelled()

    assert asyncio.run(cancel_at_the_end())


def test_waiting_gives_the_result_or_times_out():
    assert asyncio.run(tasks.wait_for(asyncio.sleep(0, "done"), 60)) == "done"
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(tasks.wait_for(asyncio.sleep(60), 0.01))
