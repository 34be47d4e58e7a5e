"""Where agents come from: a child of ours, names, adverts, or Ray. Each source runs until it is cancelled."""

import asyncio
import contextlib
import json
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from typing import NoReturn

from tritune.common import keys, tasks
from tritune.common.errors import InputError, RunError
from tritune.coordinator.fleet import contact

Found = Callable[[str, list[str]], None]  # A source's name, and all the addresses that it now has.
Say = Callable[[str], None]
RAY_TIMEOUT_S = 25
_RESOLVE_INTERVAL_S = 5.0
_LONGEST_SOCKET_FOLDER = 80
_FAILED_STARTS = 3


async def named(address: str, found: Found) -> NoReturn:
    """Resolves a name again and again, as the pods behind a headless Service come and go."""
    while True:
        found(address, await contact.resolve(address))
        await asyncio.sleep(_RESOLVE_INTERVAL_S)


async def advertised(found: Found) -> None:
    from tritune.coordinator.fleet.discovery import browsing

    async with browsing(found):
        await asyncio.Future()


class LocalAgent:
    """Runs an ordinary agent on this host, on a socket in a private folder. It is started again if it dies."""

    def __init__(self, slots: int, gpus: tuple[str, ...], patience_s: float) -> None:
        self._arguments = [f"--slots={slots}", f"--gpus={','.join(gpus)}"]
        self._patience_s = patience_s
        self._child: asyncio.subprocess.Process | None = None
        self._address = ""

    async def run(self, found: Found, say: Say) -> NoReturn:
        failed_starts = 0
        while True:
            short = len(tempfile.gettempdir()) < _LONGEST_SOCKET_FOLDER
            folder = tempfile.mkdtemp(prefix="tritune-", dir=None if short else "/tmp")
            address = f"unix:{folder}/agent"
            arguments = ["tritune.agent", "serve", "--child", f"--listen={address}", *self._arguments]
            lines, listening = [], False
            try:
                async with _child(arguments, self._patience_s) as child:
                    self._child, self._address = child, address
                    async for line in _lines(child):
                        if " is listening on unix:" in line:
                            listening = True
                            found("local", [address])
                        elif not listening:
                            lines.append(line.removeprefix("error: "))
                        elif not line.startswith(("Held by", "Released by")):
                            say(line)
            finally:
                shutil.rmtree(folder, ignore_errors=True)
            failed_starts = 0 if listening else failed_starts + 1
            if child.returncode == InputError.exit_status:
                raise InputError("\n".join(lines))
            if failed_starts >= _FAILED_STARTS:
                raise RunError(f"The local agent does not start: {lines[-1] if lines else 'it gave no reason'}")

    def restart(self, address: str) -> None:
        """Ends the agent at that address, but not a successor that is still starting."""
        if self._child and self._child.returncode is None and address == self._address:
            self._child.kill()


async def placed_by_ray(address: str, most: int, key: keys.Key, found: Found, say: Say) -> NoReturn:
    """Has Ray place agents, and reports their addresses to `found`.

    Ray's driver runs as a child process, as it can hang on a dead address. Its actors end when it does.
    """
    async with _child(["tritune.coordinator.fleet.ray_driver"], 15) as child:
        assert child.stdin is not None
        child.stdin.write(json.dumps({"address": address, "most": most, "key": key.encode().decode()}).encode() + b"\n")
        messages = (json.loads(line[8:]) async for line in _lines(child) if line.startswith("tritune "))
        try:
            first = await tasks.wait_for(anext(messages), RAY_TIMEOUT_S)
        except (asyncio.TimeoutError, StopAsyncIteration):
            first = {"error": f"nothing answered within {RAY_TIMEOUT_S} s"}
        if "error" in first:
            with contextlib.suppress(ProcessLookupError):
                child.kill()
            raise RunError(f"No Ray cluster can be used at {address}: {first['error']}. Check it with `ray status`.")
        async for message in messages:
            if "note" in message:
                say(message["note"])
            else:
                found(message["actor"], [message["address"]])
    raise RunError(f"The Ray cluster at {address} has gone. All is saved: run the same command to go on.")


@contextlib.asynccontextmanager
async def _child(arguments: list[str], patience_s: float) -> AsyncIterator[asyncio.subprocess.Process]:
    """Runs a Python module as a child that ends when its standard input closes, as it does even if we are killed."""
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", *arguments),
        stdin=pipe,
        stdout=pipe,
        stderr=asyncio.subprocess.STDOUT,
        cwd="/",  # Or files in the user's folder could shadow modules.
        start_new_session=True,  # Ctrl-C is ours to handle.
        limit=1 << 20,
    )

    async def end() -> None:
        assert child.stdin is not None
        child.stdin.close()
        try:
            await tasks.wait_for(child.wait(), patience_s)
        except asyncio.TimeoutError:
            child.kill()
            await child.wait()

    try:
        yield child
    finally:
        await tasks.finish(end())


async def _lines(child: asyncio.subprocess.Process) -> AsyncIterator[str]:
    assert child.stdout is not None
    async for line in child.stdout:
        yield line.decode(errors="replace").rstrip()
