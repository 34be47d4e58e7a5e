"""All the agents of a sweep: a link for each address that a source has, and news of their slots."""

import asyncio
import getpass
import os
import socket
import time
import uuid
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritune.common import keys, tasks, wire
from tritune.common.errors import InputError, RunError
from tritune.common.hardware import VISIBLE_GPUS, Hardware
from tritune.coordinator.config.options.fleet import FleetOptions
from tritune.coordinator.fleet import sources
from tritune.coordinator.fleet.contact import Unusable
from tritune.coordinator.fleet.link import Link, Terms
from tritune.coordinator.plan.subject import Subject
from tritune.proto import agent_pb2 as pb

_RESTORE_PATIENCE_S = 310
_TIME_TO_BE_FOUND_S = 3.0
_GPU_VARIABLES = (VISIBLE_GPUS, "CUDA_DEVICE_ORDER")  # The local agent shares out the GPUs that these give.


@dataclass(frozen=True, eq=False)
class AgentSlot:
    """Stands for a slot of an agent, for as long as one connection lasts."""

    name: str
    link: Link
    index: int
    hardware: Hardware


@dataclass(frozen=True)
class SlotUp:
    slot: AgentSlot


@dataclass(frozen=True)
class SlotDown:
    slot: AgentSlot
    blame: bool = True


def read_key(options: FleetOptions) -> keys.Key | None:
    for address in options.agent:
        wire.split_address(address)
    return (
        keys.read(Path(options.key), keys.COORDINATOR) if options.key and (options.agent or options.discover) else None
    )


class Fleet:
    def __init__(
        self,
        options: FleetOptions,
        subject: Subject,
        post: Callable[[SlotUp | SlotDown | Exception], None],
        say: sources.Say,
    ) -> None:
        self._options, self._post, self._say = options, post, say
        self._ray_keys = keys.generate() if options.ray else {}
        server = subject.server()
        inputs = subject.inputs_tree if any(flag.is_file for flag in server.client_flags) else ""
        key = self._ray_keys.get(keys.COORDINATOR) or read_key(options)
        self._terms = Terms(uuid.uuid4().hex, _holder(), key, server, inputs, subject.bundle, subject.other_servers())
        self._addresses: dict[str, list[str]] = {}  # By source.
        self._links: dict[str, tuple[Link, asyncio.Task[Any]]] = {}
        self._claims: dict[Link, tuple[str, str]] = {}  # The instance and name of each agent that is held.
        self._slots: dict[Link, list[AgentSlot]] = {}
        self._told: dict[str, str] = {}
        self._sources: list[asyncio.Task[Any]] = []
        self._local: sources.LocalAgent | None = None
        self._started = time.monotonic()

    def start(self) -> None:
        options, found = self._options, self._found
        work: list[Coroutine[Any, Any, Any]] = [sources.named(address, found) for address in options.agent]
        if options.discover:
            work.append(sources.advertised(found))
        if options.ray:
            work.append(
                sources.placed_by_ray(options.ray, options.ray_max_agents, self._ray_keys[keys.AGENT], found, self._say)
            )
        if not work:
            remote = self._terms.server.is_remote
            self._local = sources.LocalAgent(
                1 if remote else options.slots,
                self._terms.server.gpus or ("all",),
                _RESTORE_PATIENCE_S if remote else 10,
                {name: value for name, value in self._terms.server.environment.items() if name in _GPU_VARIABLES},
            )
            work.append(self._local.run(found, self._say))
        self._sources = list(map(self._spawn, work))

    async def stop(self) -> None:
        """Stops all links and sources.

        Leases end first, so that agents are released before those that we started are stopped.
        """
        await tasks.cancel(*(task for _, task in self._links.values()))
        await tasks.cancel(*self._sources)
        await tasks.cancel(*(task for _, task in self._links.values()))  # Any that a source has just added.

    @property
    def is_preparing(self) -> bool:
        """Returns whether an agent is still starting or preparing.

        Installing a runtime or pulling an image takes long, and has deadlines of its own.
        """
        is_starting = self._local is not None and not self._addresses
        return is_starting or any(link.is_preparing for link in self._claims)

    @property
    def is_gathering(self) -> bool:
        """Returns whether an agent may be about to join for the first time."""
        is_early = not self._local and time.monotonic() - self._started < _TIME_TO_BE_FOUND_S
        return is_early or not all(link.is_up or link.trouble for link, _ in self._links.values())

    def hopeless(self) -> RunError | None:
        """Returns an error if every agent that there will ever be has refused for good, and otherwise None."""
        troubles = [link.trouble for link, _ in self._links.values()]
        if self._options.discover or len(self._addresses) < len(self._options.agent) or self._claims:
            return None
        for addresses in self._addresses.values():
            own = [self._links[address][0].trouble for address in addresses if address in self._links]
            if not all(own) or not any(trouble and trouble.lasting for trouble in own):
                return None
        if not troubles:
            return None
        kind = InputError if any(trouble and trouble.bad_input for trouble in troubles) else RunError
        return kind(self.reasons(only_lasting=True))

    def reasons(self, only_lasting: bool = False) -> str:
        lines = [
            f"{self._label(link)}: {link.trouble}."
            for link, _ in self._links.values()
            if link.trouble and (link.trouble.lasting or not only_lasting)
        ]
        lines += [
            f"{name}: the name has no address." for name in self._options.agent if self._addresses.get(name) == []
        ]
        nothing = (
            "No agent was found. Is `tritune-agent serve --listen 0.0.0.0:7710 --key ...` running on this network?"
        )
        return "\n".join(lines[:20]) or (nothing if self._options.discover else "No agent has come up.")

    def claim(self, link: Link, description: pb.Description) -> str | None:
        if any(instance == description.instance for instance, _ in self._claims.values()):
            return None
        name = description.name or link.address
        if any(name == taken for _, taken in self._claims.values()):
            name = f"{name}@{link.address}"
        self._claims[link] = (description.instance, name)
        return name

    def joined(self, link: Link, slots: dict[int, Hardware], notes: list[str]) -> None:
        if self._local is None:
            hardware = next(iter(slots.values()))
            self._say(
                f"{self._label(link)} joined: {len(slots)} x ({hardware.describe_gpus()}, {hardware.cores} cores)."
            )
        self._told.pop(link.address, None)
        for note in notes:
            self._tell_once(note, note)
        self._slots[link] = [
            AgentSlot(link.name if len(slots) == 1 else f"{link.name}/{index}", link, index, hardware)
            for index, hardware in slots.items()
        ]
        for slot in self._slots[link]:
            self._post(SlotUp(slot))

    def lost(self, link: Link, reason: Unusable) -> None:
        self._claims.pop(link, None)
        for slot in self._slots.pop(link, []):
            self._post(SlotDown(slot))
        is_news = not reason.silent or (link.address in self._options.agent and link.address not in self._told)
        if link.is_up:
            self._say(f"{self._label(link)} was lost: {reason}. Its points move, and it is used again if it returns.")
            self._told[link.address] = "lost"
        elif is_news and not self.hopeless():  # Or the error says it.
            self._tell_once(link.address, f"{self._label(link)}: {reason}.")
        if self._local and reason.silent:
            self._local.restart(link.address)

    def _found(self, source: str, addresses: list[str]) -> None:
        self._addresses[source] = addresses
        wanted = {address for some in self._addresses.values() for address in some}
        for address in [address for address in addresses if address not in self._links]:
            link = Link(address, self._terms, self)
            self._links[address] = (link, self._spawn(link.run()))
        for address, (link, task) in list(self._links.items()):
            if address not in wanted and link not in self._claims:
                task.cancel()
                del self._links[address]

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        def report(task: "asyncio.Task[Any]") -> None:
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self._post(error)

        task = asyncio.create_task(work)
        task.add_done_callback(report)
        return task

    def _label(self, link: Link) -> str:
        if self._local:
            return "The local agent"
        return f"Agent {link.name} ({link.address})" if link.name else f"The agent at {link.address}"

    def _tell_once(self, subject: str, text: str) -> None:
        if self._told.get(subject) != text:
            self._told[subject] = text
            self._say(text)


def _holder() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()} (process {os.getpid()}, since {time.strftime('%H:%M')})"
