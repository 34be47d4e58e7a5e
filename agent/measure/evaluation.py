"""Runs the user's own evaluation against a server, and reads the number that it prints last."""

import math
import os
import tempfile
from pathlib import Path

from tritune.agent.failures import TrialFailed, within
from tritune.agent.host import process
from tritune.agent.servers.openai_request import Api
from tritune.agent.servers.openai_server import OpenAiLauncher
from tritune.common import engines, outcome
from tritune.common.outcome import Failure
from tritune.common.trial import Trial

_KEPT_BYTES, _SHOWN_LINES, _LONGEST_LINE = 1 << 14, 4, 300
# An evaluation logs to its errors, and a progress bar there may well come after the number. A proxy cannot reach us.
_WITH_ERRORS_APART = ("sh", "-c", 'errors=$1; shift; exec "$@" 2>"$errors"', "sh")
_DIRECT = "127.0.0.1,localhost"


async def evaluate(launcher: OpenAiLauncher, api: Api, trial: Trial) -> float:
    words = (launcher.sent_or_same(word) for word in trial.evaluation)
    command = [word.replace(engines.URL, api.base).replace(engines.MODEL, api.model) for word in words]
    variables = {name: f"{_DIRECT},{os.environ.get(name, '')}".rstrip(",") for name in ("NO_PROXY", "no_proxy")}
    folder = Path(trial.server.local_folder or launcher.slot.folder)
    with tempfile.TemporaryDirectory(dir=launcher.slot.folder) as scratch:
        output, errors = Path(scratch, "output"), Path(scratch, "errors")
        errors.touch()
        with output.open("wb") as file:
            whole = [*_WITH_ERRORS_APART, str(errors), *command]
            child = await process.spawn(whole, variables, folder, launcher.slot.cores, file.fileno())
        try:
            status = await within(
                trial.settings.perf_timeout_s, child.wait(), "quality_command", "perf_analyzer_timeout"
            )
        finally:
            await process.end(child)
        printed, logged = _last_lines(output), _last_lines(errors)
    if status:
        raise _failed(f"quality_command ended with status {status}.", logged or printed, "Mend it, and run this again.")
    try:
        quality = float(printed[-1])
    except (ValueError, IndexError):
        quality = math.nan
    if not math.isfinite(quality):
        hint = "Have it print only the number on its last line, such as 0.83."
        raise _failed("The last line that quality_command printed is no number.", printed[-1:], hint)
    return quality


def _last_lines(path: Path) -> list[str]:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _KEPT_BYTES))
        lines = file.read().decode(errors="replace").splitlines()
    return [line[:_LONGEST_LINE] for line in lines if line.strip()][-_SHOWN_LINES:]


def _failed(message: str, lines: list[str], hint: str) -> TrialFailed:
    return TrialFailed(Failure(outcome.NO_QUALITY, message, tuple(lines), hint))
