"""Runs a command's measuring, shows its progress, and lets a signal end it cleanly."""

import asyncio
import threading

from tritune.common import signals
from tritune.common.errors import RunError
from tritune.coordinator.checkpoint.contents import Checkpoint
from tritune.coordinator.config.options import Options
from tritune.coordinator.plan import server_writes
from tritune.coordinator.report.render.formats import load_renderers
from tritune.coordinator.sweep.progress import Progress
from tritune.coordinator.sweep.rounds import Rounds
from tritune.coordinator.sweep.runner import Runner
from tritune.coordinator.sweep.state import SweepState
from tritune.coordinator.terminal import Terminal

INTERRUPTED = "Interrupted. Everything measured is saved: run the same command to go on."
_STOP_CHECK_S = 0.1


def measure(
    options: Options, rounds: Rounds, checkpoint: Checkpoint, terminal: Terminal, stop: threading.Event
) -> tuple[SweepState, BaseException | None]:
    """Measures until all is done or `stop` is set. Returns the last state, and what cut it short, if anything did."""
    with server_writes.watching([study.subject.server_writes for study in rounds.first]):
        return asyncio.run(_measure(options, rounds, checkpoint, terminal, stop))


async def _measure(
    options: Options, rounds: Rounds, checkpoint: Checkpoint, terminal: Terminal, stop: threading.Event
) -> tuple[SweepState, BaseException | None]:
    progress = Progress(options, terminal)
    runner = Runner(options, rounds, checkpoint, progress)
    running = asyncio.create_task(runner.run())
    loop = asyncio.get_running_loop()
    if not (options.skip_summary_reports and options.skip_detailed_reports):
        loop.run_in_executor(None, load_renderers)  # While the agents start.
    with signals.handling(lambda: loop.call_soon_threadsafe(running.cancel)), progress.showing():
        while not (stop.is_set() or running.done()):
            await asyncio.wait([running], timeout=_STOP_CHECK_S)
        running.cancel()
        try:
            await running
        except asyncio.CancelledError:
            return runner.state, KeyboardInterrupt()
        except RunError as error:
            return runner.state, error
    return runner.state, None
