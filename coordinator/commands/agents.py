"""`tritune agents`: which agents answer, and why the others are of no use."""

import argparse
import asyncio
from pathlib import Path

from tritune.common import keys, wire
from tritune.common.channel import open_channel
from tritune.common.errors import RunError
from tritune.common.hardware import Hardware
from tritune.coordinator.fleet import contact
from tritune.coordinator.terminal import Terminal

_BROWSE_S = 1.5  # A responder may hold its answer back for a second.
_ANSWER_S = 2.0
_HEADER = ("Name", "Address", "GPUs", "Slots", "Triton", "perf_analyzer", "tritune", "State")


def run(given: argparse.Namespace) -> int:
    named = [address.strip() for address in getattr(given, "agent", "").split(",") if address.strip()]
    for address in named:
        wire.split_address(address)
    key = keys.read(Path(given.key), keys.COORDINATOR) if "key" in given else None
    rows = asyncio.run(_survey(named, "discover" in given or not named, key))
    if not rows:
        raise RunError("No agent was found on this network. Where multicast does not pass, name one with --agent.")
    Terminal().table([_HEADER, *sorted(rows)])
    return 0


async def _survey(named: list[str], discover: bool, key: keys.Key | None) -> list[tuple[str, ...]]:
    visits = [asyncio.create_task(_visit(name, await contact.resolve(name), key)) for name in named]
    if discover:
        from tritune.coordinator.fleet.discovery import browsing

        adverts: dict[str, asyncio.Task[dict[str, tuple[str, ...]]]] = {}

        def found(advert: str, addresses: list[str]) -> None:
            if addresses and advert not in adverts:
                adverts[advert] = asyncio.create_task(_visit(advert, addresses, key))

        async with browsing(found):
            await asyncio.sleep(_BROWSE_S)
        visits += adverts.values()
    return list({identity: row for rows in await asyncio.gather(*visits) for identity, row in rows.items()}.values())


async def _visit(source: str, addresses: list[str], key: keys.Key | None) -> dict[str, tuple[str, ...]]:
    """Contacts a source's addresses and returns a row for each agent, so that one with several is listed once."""

    def unusable(address: str, reason: object) -> tuple[str, ...]:
        return ("?", address, *"-" * (len(_HEADER) - 3), f"unusable: {reason}")

    async def ask(address: str) -> tuple[str, tuple[str, ...], bool]:
        try:
            async with open_channel(address, key) as channel:
                agent = await contact.describe(channel, address, key, _ANSWER_S)
        except contact.Unusable as error:
            return address, unusable(address, error), error.silent
        slots = [wire.from_wire(slot.hardware, Hardware) for slot in agent.slots] or [Hardware()]
        gpus = Hardware(tuple(gpu for slot in slots for gpu in slot.gpus)).describe_gpus()
        state = (
            f"busy, held by {agent.holder}"
            if agent.holder
            else f"unusable: {agent.problem}"
            if agent.problem
            else "free"
        )
        versions = (slots[0].triton or "?", slots[0].perf_analyzer or "?", agent.version)
        return (
            agent.instance,
            (agent.name, address, gpus, str(len(slots)), *versions, "draining" if agent.draining else state),
            False,
        )

    if not addresses:
        return {source: unusable(source, "the name has no address")}
    answers = await asyncio.gather(*map(ask, addresses))
    is_advert, heard = source.endswith(wire.SERVICE_TYPE), [answer for answer in answers if not answer[2]]
    shown = heard or answers if is_advert or source.startswith("localhost") else answers
    return {identity: row for identity, row, _ in (shown[:1] if is_advert else shown)}
