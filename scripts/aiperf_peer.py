"""Runs AIPerf beside a sweep. A shared host's speed drifts by a fifth in minutes, so both count the same periods."""

import contextlib
import json
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import harness
from examples import llama_cpp
from tritune.coordinator.checkpoint import contents

_SETTING_OUT_S = 2.0  # From the start of one of tritune's readings to its first request that counts.


@contextlib.contextmanager
def running(url: str, folder: Path, flags: Sequence[str], is_busy: Callable[[str], bool]) -> Iterator[None]:
    """Sends requests for as long as the block runs."""
    command = [harness.peer_program("aiperf"), "profile", f"--tokenizer={llama_cpp.SMOLLM}", f"--url={url}", *flags]
    command += ["--endpoint-type=chat", "--streaming", "--use-server-token-count", "--benchmark-duration=900"]
    command += ["--header=Connection:close", "--ui-type=none", f"--artifact-dir={folder / 'aiperf'}"]
    command += ["--no-server-metrics", "--no-gpu-telemetry"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as peer:
        try:
            while peer.poll() is None and not is_busy(url):
                time.sleep(0.5)
            yield
            if peer.poll() is not None:
                sys.exit("error: AIPerf ended before tritune did.")
        finally:
            peer.send_signal(signal.SIGINT)  # It then writes what it has.


def counted(folder: Path) -> tuple[list[dict[str, float]], float]:
    """Returns the figures of AIPerf's requests in the periods that tritune's answer counts, and their seconds."""
    readings = (one for one in contents.read(folder / "checkpoints", print).measurements.values() if one.repeat)
    spans = [(one.time - one.outcome.seconds + _SETTING_OUT_S, one.outcome.loads[0].seconds - 1) for one in readings]
    rows = [
        {name: metric["value"] for name, metric in record["metrics"].items()}
        for record in map(json.loads, (folder / "aiperf/profile_export.jsonl").read_text().splitlines())
        if any(0 < record["metadata"]["request_start_ns"] / 1e9 - began < seconds for began, seconds in spans)
    ]
    return rows, sum(seconds for _, seconds in spans)
