"""What a server needs before perf_analyzer can hand it tensors in shared memory."""

import json
import re
from collections.abc import Collection

from msgspec.structs import replace

from tritune.common.trial import Flag, Server, flag_values

_ALLOW = Flag("allow-client-shm", "true")
_NEEDS_ALLOWING = (2, 69)  # An older Triton refuses the flag.


def server_flags(flags: tuple[Flag, ...], triton_version: str) -> tuple[Flag, ...]:
    version = tuple(map(int, re.findall(r"\d+", triton_version)[:2]))
    return (*flags, _ALLOW) if version >= _NEEDS_ALLOWING and not flag_values(flags, _ALLOW.name) else flags


def prepared(server: Server, kinds: Collection[str], triton_version: str) -> Server:
    """Returns the server for loads whose `shared-memory` flags have those values."""
    if not set(kinds) - {"none"} or server.launch_mode not in ("local", "docker"):
        return server
    server = replace(server, flags=server_flags(server.flags, triton_version))
    if server.docker is None:
        return server
    # perf_analyzer runs outside the container. CUDA's handles also name the process that made them.
    needed = {"ipc_mode": "host"} | ({"pid_mode": "host"} if "cuda" in kinds else {})
    arguments = json.dumps(needed | json.loads(server.docker.arguments_json), sort_keys=True)
    return replace(server, docker=replace(server.docker, arguments_json=arguments))
