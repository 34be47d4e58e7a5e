"""How a sweep was started. Its checkpoint keeps that, so that a report can give the command that goes on with it."""

import json
import os
import re

from msgspec import Struct

from tritune.common.secrets import Secrets
from tritune.common.trial import Server
from tritune.coordinator.config import kinds
from tritune.coordinator.config.nodes import Node

# A flag that may hold a secret is never stored, and without it there is no command to give.
_PRIVATE_OPTIONS = ("triton_server_environment", "triton_docker_args")
_MAY_BE_SECRET = re.compile(r"token(?!izer|s)|secret|pass|credential|key|auth|header|\benv\b|://[^/]*@", re.IGNORECASE)


class Invocation(Struct, frozen=True):
    folder: str  # The working directory.
    flags: dict[str, str]  # The text of each option, but for the limits. A switch's is "true".
    bounds: tuple[tuple[str, bool, float | None], ...]  # The limits among the flags, with None where one was lifted.
    checkpoint_directory: str
    export_path: str
    in_section: tuple[str, ...] = ()  # The options that the model's own section sets, which win over a flag.


def as_flag(name: str, node: Node, kind: kinds.Kind) -> str | None:
    """Returns an option's value as a flag would have it, or None if no flag can, or it may hold a secret."""
    if kind.is_section:
        text = json.dumps(_plain(node), ensure_ascii=False)
    elif kind is kinds.SWITCH:
        return "true" if kinds.read_switch(node) else None
    elif isinstance(node.value, str):
        text = node.value
    elif isinstance(node.value, list) and all(isinstance(item.value, str) for item in node.value):
        text = ",".join(str(item.value) for item in node.value)
    else:
        return None
    is_free_text = kind is not kinds.PATH and name not in ("objectives", "profile_models")
    is_secret = name in _PRIVATE_OPTIONS or (is_free_text and _MAY_BE_SECRET.search(text))
    is_secret = is_secret or Secrets.around(Server(), os.environ).scrub(text) != text
    return None if is_secret or not text.isprintable() else text


def working_folder() -> str:
    """Returns the working directory, or nothing if its name cannot be stored and typed."""
    folder = os.getcwd()
    return folder if folder.isprintable() else ""


def _plain(node: Node) -> object:
    if isinstance(node.value, dict):
        return {key: _plain(child) for key, child in node.value.items()}
    return list(map(_plain, node.value)) if isinstance(node.value, list) else node.value
