"""The process of perf_analyzer: its command line, and its output as it comes."""

import contextlib
import re
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tritune.agent.host import process
from tritune.agent.host.slot import Slot
from tritune.agent.host.toolchain import Program
from tritune.agent.servers.stages import Counters
from tritune.common.trial import Flag, Load

_SHORT_FLAGS = {"model-version": "-x", "http-header": "-H"}
_PASS = re.compile(r"Pass \[\d+\] (?:throughput: ([\d.e+]+) infer/sec\. (\w+) latency: (\d+) usec)?")
_STARTED = re.compile(r"Request (?:concurrency|Rate)|\s*Using a?synchronous calls", re.IGNORECASE)
_KEPT_LINES = 1000  # The usage text alone has 400.
_LONGEST_LINE = 2000


@dataclass
class Pass:
    """Describes one of perf_analyzer's windows, or the start of the load before the first."""

    ended: float
    throughput: float = 0.0
    latency_s: float = 0.0
    is_mean: bool = True  # With --percentile, the latency is that percentile.
    counters: Counters = field(default_factory=dict)
    is_start: bool = False


def arguments(load: Load, flags: Sequence[Flag], lead_in: bool) -> list[str]:
    """Returns perf_analyzer's arguments for a load.

    Each value is joined to its flag or follows one that needs it, so none can become an argument itself.
    """
    words = ["-m", load.model, "-b", str(load.batch_size), "-v", "--verbose-csv"]
    if load.concurrency:
        steps = f"{load.concurrency - 1}:{load.concurrency}" if lead_in else load.concurrency
        words.append(f"--concurrency-range={steps}")
    if load.request_rate:
        words.append(f"--request-rate-range={load.request_rate}")
    for flag in flags:
        if flag.name in _SHORT_FLAGS:
            words += [_SHORT_FLAGS[flag.name], flag.value]
        elif flag.name == "extra-verbose":
            words.append("-v")
        else:
            words.append(f"--{flag.name}={flag.value}" if flag.value else f"--{flag.name}")
    return words


class PerfRun:
    def __init__(self, child: process.Process) -> None:
        self.child = child
        self.lines: deque[str] = deque(maxlen=_KEPT_LINES)

    async def passes(self) -> AsyncIterator[Pass]:
        """Yields each pass as perf_analyzer prints it, until perf_analyzer ends.

        Before the first come one or more starts, of which the last is the load's. Request intervals have no line of
        their own for it, and a warm-up has one too.
        """
        assert self.child.stdout is not None
        has_passes = False
        while True:
            try:
                raw = await self.child.stdout.readline()
            except ValueError:  # A line longer than the buffer, which has been dropped.
                continue
            if not raw:
                break
            line = raw.decode(errors="replace").rstrip()
            self.lines.append(line[:_LONGEST_LINE])
            if match := _PASS.search(line):
                has_passes = True
                throughput, kind, microseconds = match.groups("0")
                yield Pass(time.monotonic(), float(throughput), int(microseconds) / 1e6, kind == "Avg")
            elif not has_passes and _STARTED.match(line):
                yield Pass(time.monotonic(), is_start=True)
        await self.child.wait()

    def client_busy(self) -> float:
        shares = re.findall(r"Avg client overhead: ([\d.]+)%", "\n".join(self.lines))
        return float(shares[-1]) / 100 if shares else 0.0


@contextlib.asynccontextmanager
async def running(program: Program, words: Sequence[str], slot: Slot) -> AsyncIterator[PerfRun]:
    # Neither curl nor gRPC may hand a request for loopback to a proxy.
    direct = dict.fromkeys(("no_proxy", "NO_PROXY", "no_grpc_proxy"), "127.0.0.1,localhost")
    environment = {**direct, **program.environment}
    command, folder = [program.path, *program.arguments, *words], Path(program.folder or slot.folder)
    child = await process.spawn(command, environment, folder, slot.cores)
    slot.clients.add(child.pid)
    try:
        yield PerfRun(child)
    finally:
        slot.clients.discard(child.pid)
        await process.end(child)
