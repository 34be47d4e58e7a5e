"""`tritune agents`: which agents answer, and why the others are of no use."""

import argparse
import asyncio
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tritune.common import keys, wire
from tritune.common.channel import open_channel
from tritune.common.errors import RunError
from tritune.common.hardware import Gpu, Hardware
from tritune.coordinator.fleet import contact
from tritune.coordinator.terminal import Terminal

_BROWSE_S = 1.5  # A responder may hold its answer back for a second.
_ANSWER_S = 2.0
_HEADER = ("Name", "Address", "GPUs", "Slots", "Triton", "perf_analyzer", "tritune", "State")


@dataclass(frozen=True)
class _Agent:
    """Holds what is known of the agent at one address. `--format json` prints these fields."""

    address: str
    state: str  # free, busy, draining or unusable
    problem: str | None = None
    holder: str | None = None
    name: str | None = None
    gpus: tuple[Gpu, ...] | None = None
    slots: int | None = None
    triton: str | None = None
    perf_analyzer: str | None = None
    tritune: str | None = None

    def cells(self) -> tuple[str, ...]:
        state = {"busy": f"busy, held by {self.holder}", "unusable": f"unusable: {self.problem}"}
        facts: tuple[str, ...] = ("-",) * 5
        if self.gpus is not None:
            versions = (version or "?" for version in (self.triton, self.perf_analyzer, self.tritune))
            facts = (Hardware(self.gpus).describe_gpus(), str(self.slots), *versions)
        return (self.name or "?", self.address, *facts, state.get(self.state, self.state))


def run(given: argparse.Namespace) -> int:
    named = [address.strip() for address in getattr(given, "agent", "").split(",") if address.strip()]
    for address in named:
        wire.split_address(address)
    key = keys.read(Path(given.key), keys.COORDINATOR) if "key" in given else None
    agents = sorted(asyncio.run(_survey(named, "discover" in given or not named, key)), key=_Agent.cells)
    if given.format == "json":
        Terminal().json({"agents": msgspec.to_builtins(agents)})
    elif agents:
        Terminal().table([_HEADER, *(agent.cells() for agent in agents)])
    if not agents:
        raise RunError("No agent was found on this network. Where multicast does not pass, name one with --agent.")
    if not any(agent.state in ("free", "busy") for agent in agents):
        causes = (f"{agent.address}: {(agent.problem or 'it is shutting down').rstrip('.')}." for agent in agents)
        raise RunError("\n".join(["No agent is usable.", *causes]))
    return 0


async def _survey(named: list[str], discover: bool, key: keys.Key | None) -> list[_Agent]:
    visits = [asyncio.create_task(_visit(name, await contact.resolve(name), key)) for name in named]
    if discover:
        from tritune.coordinator.fleet.discovery import browsing

        adverts: dict[str, asyncio.Task[dict[str, _Agent]]] = {}

        def found(advert: str, addresses: list[str]) -> None:
            if addresses and advert not in adverts:
                adverts[advert] = asyncio.create_task(_visit(advert, addresses, key))

        async with browsing(found):
            await asyncio.sleep(_BROWSE_S)
        visits += adverts.values()
    return list({identity: row for rows in await asyncio.gather(*visits) for identity, row in rows.items()}.values())


async def _visit(source: str, addresses: list[str], key: keys.Key | None) -> dict[str, _Agent]:
    """Contacts a source's addresses and returns a row for each agent, so that one with several is listed once."""

    async def ask(address: str) -> tuple[str, _Agent, bool]:
        try:
            async with open_channel(address, key) as channel:
                agent = await contact.describe(channel, address, key, _ANSWER_S)
        except contact.Unusable as error:
            return address, _Agent(address, "unusable", str(error)), error.silent
        slots = [wire.from_wire(slot.hardware, Hardware) for slot in agent.slots] or [Hardware()]
        found = _Agent(
            address,
            state="draining" if agent.draining else "busy" if agent.holder else "unusable" if agent.problem else "free",
            problem=agent.problem or None,
            holder=agent.holder or None,
            name=agent.name,
            gpus=tuple(gpu for slot in slots for gpu in slot.gpus),
            slots=len(slots),
            triton=slots[0].triton or None,
            perf_analyzer=slots[0].perf_analyzer or None,
            tritune=agent.version,
        )
        return agent.instance, found, False

    if not addresses:
        return {source: _Agent(source, "unusable", "the name has no address")}
    answers = await asyncio.gather(*map(ask, addresses))
    is_advert, heard = source.endswith(wire.SERVICE_TYPE), [answer for answer in answers if not answer[2]]
    shown = heard or answers if is_advert or source.startswith("localhost") else answers
    return {identity: row for identity, row, _ in (shown[:1] if is_advert else shown)}
