"""The file of flags that some engines take as `--config FILE`."""

import json
from pathlib import Path

from tritune.common.text import read_text
from tritune.coordinator.config import kinds, nodes
from tritune.coordinator.engines.paths import typed
from tritune.coordinator.engines.servers.program import Program

FLAG = "config"
_MOST_MB = 1
_TRUTHS = ("true", "false", "yes", "no", "on", "off")  # As the engines read YAML.


def values_in(program: Program, name: str) -> dict[str, str]:
    """Returns the value of each flag in a YAML or JSON file, as if the command had it. A switch has the empty one."""
    text = read_text(Path(name), _MOST_MB)
    values: dict[str, str] = {}
    for key, node in nodes.parse(text, name, lambda _: None).mapping("flags, each written `name: value`").items():
        flag = program.name_of(key)
        if isinstance(node.value, dict | list):
            values |= dict.fromkeys((flag, *program.config_sections.get(flag, ())), json.dumps(typed(node)))
        elif not node.is_quoted and str(node.value).lower() in _TRUTHS:
            values[flag if kinds.truth(str(node.value)) else f"no-{flag}"] = ""
        elif node.value is not None:
            values[flag] = node.value
    return values
