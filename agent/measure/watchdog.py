"""Notices when a trial's processes die or freeze, and finds the cause of a failure."""

import asyncio
import re
from typing import NoReturn

from msgspec.structs import replace

from tritune.agent.failures import MOST_LOG_LINES, TrialFailed, diagnose, failed, telling_lines
from tritune.agent.host import process
from tritune.agent.host.nvml import Nvml
from tritune.agent.host.slot import Slot
from tritune.agent.measure.starter import Starter
from tritune.agent.servers import engine_failures
from tritune.agent.servers.openai_server import OpenAiLauncher
from tritune.agent.servers.triton_client import TritonError
from tritune.common import outcome
from tritune.common.outcome import Cause

_WATCH_INTERVAL_S = 2.0
_DEATH = re.compile(r"is not healthy|stub died|Triton ended with")  # Triton may outlive a model's process.


async def watch(slot: Slot, starter: Starter) -> NoReturn:
    """Ends the trial when a process dies or is frozen, which would otherwise cost a whole deadline."""
    before = ""
    while True:
        clients = set(slot.clients)
        await asyncio.sleep(_WATCH_INTERVAL_S)
        watched = [child for pid in clients & slot.clients for child in process.descendants(pid)]
        trouble = (starter.launcher.trouble() or process.ailment(watched)) if starter.launcher else ""
        # It must be seen twice, as a stub that Triton has finished with is a zombie for a moment.
        if trouble and trouble == before:
            raise failed(outcome.CRASHED, f"The trial was cut short: {trouble}.")
        before = trouble


async def explain(error: Exception, starter: Starter, nvml: Nvml) -> outcome.Failure:
    if not isinstance(error, TrialFailed):
        if isinstance(error, TritonError):  # A server's words come after a colon, where quotes are looked for.
            error = diagnose(outcome.CRASHED, f"A call to Triton failed: {error}", [])
        else:
            error = diagnose(outcome.HOST, str(error), [])
    failure, launcher, served = error.failure, starter.launcher, starter.served
    has_worked = bool(served and served.has_worked)
    if launcher:
        if lost := [gpu.uuid for gpu in launcher.local_gpus if nvml.is_lost(gpu.uuid)]:
            return outcome.Failure(outcome.HOST, f"The driver has lost {lost[0]}.", hint="Reset that GPU.")
        # An engine that dies breaks its streams off, or answers with errors on its way down.
        if isinstance(launcher, OpenAiLauncher) and failure.kind == outcome.MODEL_ERROR and await launcher.has_died():
            failure = replace(failure, kind=outcome.CRASHED, cause=Cause.DIED)
        if failure.kind in (outcome.TIMEOUT, outcome.CRASHED):
            # Once the model has worked, the log's last lines are only those of its start.
            lines = telling_lines(await launcher.log(), or_last=not has_worked)
            failure = replace(failure, log=(*failure.log, *lines)[-MOST_LOG_LINES:])
        if failure.kind == outcome.CRASHED and (
            _DEATH.search(failure.explain()) or (served and await launcher.has_died())
        ):
            failure = replace(failure, cause=Cause.DIED)
        # An engine gets its first request before it counts as served.
        had_requests = served or (isinstance(launcher, OpenAiLauncher) and failure.cause != Cause.SLOW_START)
        if had_requests and failure.kind in (outcome.MODEL_ERROR, outcome.CRASHED, outcome.TIMEOUT):
            failure = engine_failures.with_logged_errors(launcher.server, failure, await launcher.logged_errors())
        is_answer = failure.kind in (outcome.MODEL_ERROR, outcome.OUT_OF_MEMORY)
        if is_answer and served and await served.has_stopped_working():
            hint = "The model had worked, and now fails even a lone request. Look for a resource that runs out."
            is_explained = failure.kind == outcome.OUT_OF_MEMORY and failure.hint
            failure = replace(failure, cause=Cause.STAYS_BROKEN, hint=failure.hint if is_explained else hint)
    # Until one inference has worked, nothing that went wrong can be the load's doing.
    return replace(failure, whole_variant=(failure.whole_variant or not has_worked) and not failure.worth_retrying)
