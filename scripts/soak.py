"""A seeded storm of faults on a real sweep. No finished point may be lost or doubled, and no process be left.

With the right to make network namespaces and mounts (root), links are cut and disks filled too.
"""

import argparse
import contextlib
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

import harness
from tests.support import network
from tests.support.checkpoints import records_in, scan_file
from tests.support.processes import Agent, Marked, wait_for
from tritune.coordinator.checkpoint import log, records

AGENTS, LOADS = 2, (1, 2, 4, 8)
VICTIMS = {"triton": "tritonserver", "stub": "triton_python_b", "perf_analyzer": "perf_analyzer"}


class Soak:
    def __init__(self, folder: Path, chance: random.Random, hosts: list[Any], disks: bool) -> None:
        self.folder, self.chance, self.hosts, self.disks = folder, chance, hosts, disks
        self.marked = Marked()
        self.repository = harness.models.sleeper(folder / "models", own_ms=4, own_ms_per_item=0.5)
        self.checkpoint = folder / "disk/checkpoints" / log.FILE_NAME
        subprocess.run([*harness.TRITUNE, "keygen", folder / "keys"], check=True, capture_output=True)
        self.agents = [self.start_agent(index) for index in range(AGENTS)]
        self.variants, self.coordinator = 5, None
        self.finished, self.undoing = {}, []

    def start_agent(self, index: int) -> Agent:
        host = self.hosts[index + 1] if self.hosts else None
        listen = (
            f"{host.address}:7710" if host else self.agents[index].address if hasattr(self, "agents") else "127.0.0.1:0"
        )
        arguments = ("--key", self.folder / "keys/agent.key")
        state = self.folder / f"state-{index}"
        return Agent(state, f"agent-{index}", *arguments, listen=listen, host=host, environment=self.marked.environment)

    def keep_sweeping(self, grow: bool = True) -> None:
        """Starts the coordinator again if it has ended. A sweep that has finished gets more variants."""
        if self.coordinator and self.coordinator.poll() is None:
            return
        if self.coordinator:
            assert self.coordinator.returncode in (0, 1, -signal.SIGKILL), self.output()[-2000:]
            self.variants += 5 * (grow and self.coordinator.returncode == 0)
        sweep = {"m": {"model_config_parameters": {"max_batch_size": f"1:{self.variants}", "dynamic_batching": {}}}}
        with contextlib.suppress(OSError):
            (self.folder / "config.yaml").write_text(f"profile_models: {sweep}\nconcurrency: {list(LOADS)}")
        command = [
            *harness.TRITUNE,
            "profile",
            "-f",
            "config.yaml",
            "-m",
            self.repository,
            "-s",
            self.checkpoint.parent,
        ]
        command += ["--key", "keys/coordinator.key", "--agent", ",".join(agent.address for agent in self.agents)]
        # Faults slow hosts down at random, which would take finished points back on purpose.
        command += ["--confirm=0", "--slow-host-tolerance=0", "--skip-detailed-reports"]
        with (self.folder / "log.txt").open("a") as output:
            prefix = self.hosts[0].prefix if self.hosts else []
            self.coordinator = subprocess.Popen(
                [*prefix, *command], cwd=self.folder, stdout=output, stderr=output, env=self.marked.environment
            )

    def output(self) -> str:
        return (self.folder / "log.txt").read_text()

    def audit(self) -> None:
        """Every point that was ever in the checkpoint is still there, once, with the same figures."""
        found = []
        if self.checkpoint.exists():
            scan, found = records_in(self.checkpoint)
            assert not scan.damaged_bytes
        good = [one for one in found if isinstance(one, records.Measurement) and not one.outcome.failure]
        assert max(Counter(one.key for one in good).values(), default=1) == 1, "A point was doubled."
        now = {one.key: one.outcome for one in good}
        assert all(now.get(key) == outcome for key, outcome in self.finished.items()), "A finished point was lost."
        self.finished = now

    def later(self, undo: Callable[[], object]) -> None:
        # Most faults pass before anybody gives up; some outlast every heartbeat.
        self.undoing.append(threading.Timer(self.chance.choice([0.5, 1, 2, 3, 6, 13, 23]), undo))
        self.undoing[-1].start()

    def strike(self, fault: str) -> bool:
        """False if there was nothing to strike."""
        action, _, target = fault.partition(" ")
        index = self.chance.randrange(AGENTS)
        if action == "cut":
            self.hosts[index + 1].link(False)
            self.later(lambda: self.hosts[index + 1].link(True))
        elif action == "fill":
            filler = (
                self.folder / ("disk" if target == "checkpoint" else f"state-{index}") / f"filler-{len(self.undoing)}"
            )
            with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
                while file.write(bytes(4096)):
                    pass
            self.later(lambda: filler.unlink(missing_ok=True))
        elif action == "tear":
            self.coordinator.kill()
            self.coordinator.wait()
            if not self.checkpoint.exists():
                return False
            with contextlib.suppress(OSError), self.checkpoint.open("ab", buffering=0) as file:
                if not scan_file(self.checkpoint)[0].torn_bytes:
                    file.write(log.frame(bytes(500))[: self.chance.randrange(1, 500)])
        else:
            return self.signal(action, target, index)
        return True

    def signal(self, action: str, target: str, index: int) -> bool:
        pids = {"coordinator": [self.coordinator.pid], "agent": [self.agents[index].pid]}.get(target)
        pids = pids or [one.pid for one in self.marked.alive() if one.info["name"].startswith(VICTIMS[target])]
        try:
            victim = psutil.Process(self.chance.choice(sorted(pids)))
            victim.kill() if action == "kill" else victim.suspend()
        except (IndexError, psutil.Error):
            return False

        def thaw() -> None:
            with contextlib.suppress(psutil.Error):
                victim.resume()

        if action == "freeze":
            self.later(thaw)
        elif target == "agent":
            self.agents[index].stop()
            self.agents[index] = self.start_agent(index)
        return True

    def run(self, count: int) -> Counter[str]:
        faults = [
            f"{action} {target}" for action in ("kill", "freeze") for target in ("coordinator", "agent", *VICTIMS)
        ]
        faults += ["tear tail", *["cut link"] * bool(self.hosts), *["fill checkpoint", "fill agent"] * self.disks]
        struck = Counter()
        while struck.total() < count:
            # Each kind in turn, so that even a short storm has them all.
            for fault in self.chance.sample(faults, len(faults))[: count - struck.total()]:
                for _ in range(40):
                    self.keep_sweeping()
                    time.sleep(self.chance.uniform(0.2, 1.0))
                    if self.strike(fault):
                        struck[fault] += 1
                        break
                self.keep_sweeping()
                time.sleep(self.chance.uniform(0, 4))
                self.audit()
        for timer in self.undoing:
            timer.join()
        self.coordinator.wait(600)
        self.keep_sweeping(grow=False)  # Points that were given up after three faults are tried again.
        assert self.coordinator.wait(600) == 0, self.output()[-2000:]
        self.audit()
        assert "Traceback" not in self.output() + "".join(agent.output() for agent in self.agents)
        assert len(harness.inference_rows(self.folder)) == len(self.finished) == (self.variants + 1) * len(LOADS), (
            self.output()[-3000:]
        )
        wait_for(lambda: {one.pid for one in self.marked.alive()} == {agent.pid for agent in self.agents}, 40)
        return struck

    def close(self) -> None:
        for timer in self.undoing:
            timer.cancel()
        self.marked.kill_all()


@contextlib.contextmanager
def small_disk(path: Path) -> Iterator[bool]:
    path.mkdir()
    is_mounted = (
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", path], capture_output=True).returncode == 0
    )
    try:
        yield is_mounted
    finally:
        if is_mounted:
            subprocess.run(["umount", "--lazy", path], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        disks = [
            stack.enter_context(small_disk(folder / name)) for name in ("disk", *(f"state-{i}" for i in range(AGENTS)))
        ]
        hosts = stack.enter_context(network.hosts(AGENTS + 1)) if network.is_allowed() else []
        soak = stack.enter_context(contextlib.closing(Soak(folder, random.Random(given.seed), hosts, all(disks))))
        struck = soak.run(given.faults)
    print(", ".join(f"{count} x {fault}" for fault, count in sorted(struck.items())))
    print(
        f"{struck.total()} faults in {time.monotonic() - started:.0f} s: {len(soak.finished)} points, none lost "
        "or doubled, and no process left."
    )


if __name__ == "__main__":
    sys.exit(main())
