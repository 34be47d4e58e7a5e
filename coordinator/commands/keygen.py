"""`tritune keygen`: one pair of keys for a fleet."""

import argparse

from tritune.common import keys
from tritune.common.errors import InputError
from tritune.coordinator.terminal import Terminal


def run(given: argparse.Namespace) -> int:
    paths = {role: given.folder / f"{role}.key" for role in (keys.AGENT, keys.COORDINATOR)}
    if taken := next((path for path in paths.values() if path.exists()), None):
        raise InputError(f"{taken} exists, and agents may depend on it. Give another folder, or remove both keys.")
    if given.folder.is_file():
        raise InputError(f"{given.folder} is a file. Give a folder for the two keys.")
    given.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for role, key in keys.generate().items():
        keys.write(key, paths[role])
    terminal = Terminal()
    terminal.say(f"Copy {paths[keys.AGENT]} to each host, and run there:")
    terminal.say("  tritune-agent serve --listen 0.0.0.0:7710 --key agent.key")
    terminal.say(f"Keep {paths[keys.COORDINATOR]} to yourself: whoever has it can run code on those hosts.")
    return 0
