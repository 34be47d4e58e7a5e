"""A host's slots, each with its own GPUs and cores, and the locks that keep other agents off those GPUs."""

import asyncio
import contextlib
import itertools
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout
from msgspec.structs import replace

from tritune.agent.failures import TrialFailed, within
from tritune.agent.host.nvml import Nvml
from tritune.agent.host.plain_path import plain_path
from tritune.agent.host.slot import Slot
from tritune.agent.host.store import Store
from tritune.agent.load import input_files
from tritune.agent.measure.trial_runner import TrialRunner
from tritune.agent.servers import launchers
from tritune.common import tasks
from tritune.common.about import cache_dir
from tritune.common.errors import InputError, RunError
from tritune.common.hardware import VISIBLE_GPUS, Gpu, Hardware
from tritune.common.trial import Server

_IDENTIFY_TIMEOUT_S = 300


class GpuBusy(RunError):
    pass


class Host:
    def __init__(self, name: str, state: Path | None, gpus: Sequence[str], slots: int, store_limit_gb: float) -> None:
        self.name = name
        self.nvml = Nvml()
        mine = self.nvml.select(gpus)
        self._cores = sorted(os.sched_getaffinity(0))
        if slots > len(self._cores) or (mine and len(mine) % slots):
            raise InputError(
                f"{len(mine)} GPUs and {len(self._cores)} cores cannot be shared evenly among {slots} slots, each "
                "with its own. Lower --slots, or choose GPUs with --gpus."
            )
        folder, self._state_lock = _claim_state(state)
        self.store = Store(folder / "store", round(store_limit_gb * 1e9))
        gpus_each, cores_each = len(mine) // slots, len(self._cores) // slots
        self.slots = [
            Slot(
                plain_path(folder) / f"slot-{index}",
                tuple(mine[index * gpus_each : (index + 1) * gpus_each]),
                tuple(self._cores[index * cores_each : (index + 1) * cores_each]) if slots > 1 else (),
                gpu_indices=self.nvml.indices(),
            )
            for index in range(slots)
        ]
        self.runners = [TrialRunner(slot, self.nvml, self.store) for slot in self.slots]
        self._gpu_locks: dict[str, BaseFileLock] = {}

    def hardware(self, slot: Slot, gpus: tuple[Gpu, ...]) -> Hardware:
        cores, without_reserve = len(slot.cores or self._cores), self.nvml.has_reserve(gpus)
        return Hardware(gpus, _cpu_model(), cores, driver=self.nvml.driver, without_reserve=without_reserve)

    async def prepare(
        self, server: Server, inputs: str = "", others: Sequence[Server] = ()
    ) -> tuple[dict[int, Hardware], list[str]]:
        """Returns the hardware class of each slot that can serve in this way, and what the user should know.

        The `others` are further engines that it must have. Their versions are a part of the class too.
        """
        usable = {index: slot.chosen_gpus(self.nvml, server) for index, slot in enumerate(self.slots)}
        visible = self.nvml.asked_for(server) if VISIBLE_GPUS in server.environment else None
        if foreign := [gpu.uuid for gpu in visible or () if not any(gpu in gpus for gpus in usable.values())]:
            raise InputError(
                f"{VISIBLE_GPUS} under triton_server_environment names {foreign[0]}, which this agent was not given. "
                "Mend that variable, or the agent's --gpus."
            )
        if (server.gpus or visible) and not server.is_remote:
            usable = {index: gpus for index, gpus in usable.items() if gpus}
            if not usable:
                self.nvml.select(server.gpus)
                raise InputError(f"The agent was not given any of the GPUs {', '.join(server.gpus)}. Mend --gpus.")
        first = next(iter(usable))
        slot = self.slots[first]
        await self.runners[first].stop_server()
        if inputs:
            await tasks.finish(asyncio.to_thread(self.store.lay_out, inputs, slot.inputs, set()))
        try:
            located = replace(server, client_flags=input_files.locate(server.client_flags, slot.inputs))
            launcher = await launchers.create(located, slot, usable[first])
            await launcher.fetch()
            identifying = launcher.identify(self.hardware(slot, usable[first]))
            known = await within(
                _IDENTIFY_TIMEOUT_S,
                identifying,
                "Reaching the server" if server.engine else "Starting Triton",
                "nothing: look at its host",
            )
            for other in others:
                found = await (await launchers.create(other, slot, usable[first])).identify(known)
                known = replace(known, engine=", ".join(dict.fromkeys(filter(None, [known.engine, found.engine]))))
        except TrialFailed as error:
            raise RunError(str(error)) from None
        if server.is_remote:
            return {first: known}, launcher.notes
        if not usable[first]:
            absence = self.nvml.absence or "none is visible"
            where = "on the CPU" if server.engine else "as CPU instances"
            launcher.notes.append(f"No GPU on {self.name} ({absence}), so models run {where} there.")
        versions = {"triton": known.triton, "perf_analyzer": known.perf_analyzer, "engine": known.engine}
        classes = {index: replace(self.hardware(self.slots[index], gpus), **versions) for index, gpus in usable.items()}
        return classes, launcher.notes

    def lock_gpus(self, server: Server, holder: str) -> None:
        """Locks the GPUs that the server will use, or raises GpuBusy.

        The locks hold across agents and users, so their files are in /tmp. An agent without GPUs takes no lock.
        """
        wanted = [gpu for slot in self.slots for gpu in slot.chosen_gpus(self.nvml, server) if not server.is_remote]
        for gpu in wanted:
            if gpu.uuid in self._gpu_locks:
                continue
            path = Path(os.environ.get("TRITUNE_LOCK_DIR", "/tmp"), f"tritune-{gpu.uuid.replace('/', '-')}.lock")
            note = path.with_suffix(".holder")
            lock = FileLock(path, mode=0o666)
            try:
                lock.acquire(blocking=False)
            except (Timeout, PermissionError):
                self._unlock_gpus()
                other = note.read_text(errors="replace")[:200] if note.is_file() else "another agent"
                raise GpuBusy(f"busy: {gpu.uuid} is held by {other}") from None
            self._gpu_locks[gpu.uuid] = lock
            with contextlib.suppress(OSError):
                note.unlink(missing_ok=True)
                with note.open("x") as file:
                    file.write(f"{holder} through the agent {self.name}")

    async def release(self) -> None:
        await asyncio.gather(*(runner.release() for runner in self.runners))
        self.store.release()
        self._unlock_gpus()

    def _unlock_gpus(self) -> None:
        while self._gpu_locks:
            self._gpu_locks.popitem()[1].release()


def _claim_state(given: Path | None) -> tuple[Path, BaseFileLock]:
    """Locks and returns a state folder: in the one given, or else in the user's first that no other agent has."""
    folders = [given] if given else (cache_dir() / "agents" / str(number) for number in itertools.count())
    for folder in folders:
        # One level down, so that nothing else in a folder that the user names is ever evicted or removed.
        own = folder.expanduser().absolute() / "tritune-state"
        own.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = FileLock(own / "lock")
        with contextlib.suppress(Timeout):
            lock.acquire(blocking=False)
            return own, lock
    raise InputError(f"Another agent is using {given}. Give each agent a --state-dir of its own.")


def _cpu_model() -> str:
    match = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return match[1].strip() if match else platform.machine()
