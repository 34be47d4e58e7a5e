"""Starting an engine: its version, how long it may take, and what its log says of a failure."""

import asyncio
import sys
from types import SimpleNamespace

import pytest

from tests.support.plans import server_of
from tritune.agent.failures import TrialFailed
from tritune.agent.host.slot import Slot
from tritune.agent.measure import watchdog
from tritune.agent.servers import engine_failures, progress
from tritune.agent.servers.command import CommandLauncher
from tritune.common import outcome
from tritune.common.hardware import Hardware

HARMLESS = "[2026-02-12 17:24:21] Ignore import error when loading sglang.srt.models.x: No module named 'y'"
DIED = "RuntimeError: Rank 0 scheduler died (exit code: {}). If exit code is -9 (SIGKILL), it may be the OOM killer"


def launcher_of(folder, *command):
    return CommandLauncher(server_of("command", *map(str, command)), Slot(folder), ())


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ([HARMLESS], outcome.OUT_OF_MEMORY),
        ([HARMLESS, "Scheduler hit an exception: Traceback", "AssertionError: bad page size"], outcome.LOAD_REFUSED),
        ([HARMLESS, "ValueError: Loaded weights leave no GPU memory for the KV cache"], outcome.OUT_OF_MEMORY),
        ([HARMLESS, "ModuleNotFoundError: No module named 'flashinfer'"], outcome.NO_PROGRAM),
        ([DIED.format(-9)], outcome.OUT_OF_MEMORY),
        ([DIED.format(-11)], outcome.LOAD_REFUSED),
    ],
)
def test_status_137_means_no_memory_only_where_the_log_has_no_other_cause(log, kind):
    failure = engine_failures.ended_at_start(server_of("sglang"), 137, log).failure
    assert failure.kind == kind and HARMLESS not in failure.log


@pytest.mark.parametrize(
    ("command", "asked", "said", "version"),
    [
        ("llama-server", "--version", "version: 6789 (abc1234)", "6789 (abc1234)"),
        ("llama-server", "--version", "version: 0.4.1-dev (build 11026, commit b49650adb)", None),
        ("sglang serve", "version", "sglang version: 0.5.18\ngit revision: 1234567", "0.5.18"),
        ("env A=1 vllm serve", "--version", "INFO 1 Detected cuda\n0.32.0+cpu", "0.32.0+cpu"),
        ("python3 -u -m sglang.launch_server", "-u", "0.5.18", "0.5.18"),
    ],
)
def test_an_engines_version_is_found(tmp_path, monkeypatch, command, asked, said, version):
    program = tmp_path / command.removeprefix("env A=1 ").split()[0]
    program.write_text(f"#!/bin/sh\n[ \"$1\" = '{asked}' ] && echo '{said}'")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    found = asyncio.run(launcher_of(tmp_path, *command.split()).identify(Hardware()))
    assert found.engine == (version or said.removeprefix("version: "))


@pytest.mark.parametrize(
    ("step", "steps", "words"),
    [
        ("print(n)", 25, None),
        ("held.append(b'x' * (4 << 20))", 25, None),
        ("pass", 1000, "of the server's last sign of progress"),
        ("print('GET /health 503', n)", 1000, "of the server's last sign of progress"),
        pytest.param("print('Still waiting')", 1000, "loaded nothing", marks=pytest.mark.long),
    ],
)
def test_a_start_goes_on_for_as_long_as_it_makes_progress(tmp_path, step, steps, words):
    code = f"import time\nheld = []\nfor n in range({steps}):\n    {step}\n    time.sleep(0.1)\nprint('ready')"
    launcher = launcher_of(tmp_path, sys.executable, "-c", code)

    async def loading():
        while "ready" not in await launcher.log():
            await asyncio.sleep(0.05)

    async def start():
        await launcher.start(())
        try:
            await progress.while_it_advances(1.2, loading(), launcher)
        except TrialFailed as error:
            return error.failure
        finally:
            await launcher.stop()

    failure = asyncio.run(start())
    assert failure is None if words is None else failure.may_be_chance and words in failure.message


@pytest.mark.parametrize(
    ("cause", "kind"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory.", outcome.OUT_OF_MEMORY),
        ("RuntimeError: CUDA error: an illegal memory access", outcome.CRASHED),
    ],
)
def test_a_failed_request_gets_its_cause_from_the_log_however_much_follows_it(tmp_path, cause, kind):
    vague = "EngineCore encountered an issue. See stack trace (above) for the root cause."
    code = f"print({cause!r}); print('EngineDeadError: {vague}\\n' * 3000, end='done')"
    launcher = launcher_of(tmp_path, sys.executable, "-c", code)

    async def explained():
        await launcher.start(())
        while "done" not in await launcher.log():
            await asyncio.sleep(0.05)
        error = TrialFailed(engine_failures.refusal(launcher.server, "", 500, vague))
        try:
            return await watchdog.explain(error, SimpleNamespace(launcher=launcher, served=None), None)
        finally:
            await launcher.stop()

    failure = asyncio.run(explained())
    assert (failure.kind, failure.log[0]) == (kind, cause)
