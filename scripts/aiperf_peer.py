"""Runs AIPerf, and reads the figures of its requests."""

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


def requests_in(folder: Path, spans: Sequence[tuple[float, float]]) -> list[dict[str, float]]:
    """Returns the figures of the requests that began in one of the spans, each a time and a length."""
    return [
        {name: metric["value"] for name, metric in record["metrics"].items()}
        for record in map(json.loads, (folder / "aiperf/profile_export.jsonl").read_text().splitlines())
        if any(0 < record["metadata"]["request_start_ns"] / 1e9 - began < seconds for began, seconds in spans)
    ]
