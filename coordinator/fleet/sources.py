"""Where agents come from: a child of ours, names, adverts, or Ray. Each source runs until it is cancelled."""

import asyncio
import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from typing import NoReturn

from tritune.common import keys, tasks
from tritune.common.errors import InputError, RunError
from tritune.coordinator.fleet import contact, ray_errors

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

    def __init__(self, slots: int, gpus: tuple[str, ...], patience_s: float, variables: dict[str, str]) -> None:
        self._arguments = [f"--slots={slots}", f"--gpus={','.join(gpus)}"]
        self._patience_s, self._environment = patience_s, os.environ | variables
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
                async with _child(arguments, self._patience_s, self._environment) as child:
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
    environment = dict(os.environ)
    if token_path := environment.get("RAY_AUTH_TOKEN_PATH"):
        environment["RAY_AUTH_TOKEN_PATH"] = os.path.abspath(token_path)  # The child runs in another folder.
    async with _child(["tritune.coordinator.fleet.ray_driver"], 15, environment) as child:
        assert child.stdin is not None
        child.stdin.write(json.dumps({"address": address, "most": most, "key": key.encode().decode()}).encode() + b"\n")
        lines = _lines(child)
        try:
            error = await tasks.wait_for(_ray_failure(address, lines), RAY_TIMEOUT_S)
        except asyncio.TimeoutError:
            error = ray_errors.unusable(address, f"nothing answered within {RAY_TIMEOUT_S} s")
        if error:
            with contextlib.suppress(ProcessLookupError):
                child.kill()
            raise error
        async for message in (message async for line in lines if (message := _ray_message(line))):
            if "note" in message:
                say(message["note"])
            else:
                found(message["actor"], [message["address"]])
    raise RunError(f"The Ray cluster at {address} has gone. All is saved: run the same command to go on.")


async def _ray_failure(address: str, lines: AsyncIterator[str]) -> RunError | None:
    """Reads the driver's output until it has connected, or returns why it cannot.

    Ray's log is read too, as some releases go on trying a refused token.
    """
    sends_token, last = False, ""
    async for line in lines:
        message = _ray_message(line)
        if "connected" in message:
            return None
        sends_token = sends_token or bool(message.get("authentication"))
        if error := ray_errors.about_token(address, message.get("error", line), sends_token):
            return error
        if "error" in message:
            return ray_errors.unusable(address, message["error"])
        if line and not message and not line[0].isspace():  # The lines of a stack are indented.
            last = line
    return ray_errors.ended(address, last, sends_token)


def _ray_message(line: str) -> dict[str, str]:
    return json.loads(line.removeprefix("tritune ")) if line.startswith("tritune {") else {}


@contextlib.asynccontextmanager
async def _child(
    arguments: list[str], patience_s: float, environment: dict[str, str] | None = None
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Runs a Python module as a child that ends when its standard input closes, as it does even if we are killed."""
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", *arguments),
        stdin=pipe,
        stdout=pipe,
        stderr=asyncio.subprocess.STDOUT,
        env=environment,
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
