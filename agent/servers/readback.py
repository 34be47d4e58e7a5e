"""Checks that Triton serves the config that was asked for: a failed override leaves the old one serving."""

from typing import Any

from google.protobuf import json_format

from tritune.common import model_config
from tritune.common.model_config import ModelConfig

# Triton fills these in or rewrites them, whatever was asked.
_REWRITTEN = {"name", "platform", "backend", "default_model_filename", "input", "output", "instance_group"}


def difference(asked: ModelConfig, served: ModelConfig) -> str:
    """Describes the first field in which the served config departs from the one asked for.

    The text is empty if there is none.
    """
    if asked.instance_group:
        for index, (wanted, got) in enumerate(zip(asked.instance_group, served.instance_group, strict=False)):
            if wanted.count and wanted.count != got.count:
                return f"instance_group[{index}].count is {got.count}, not {wanted.count}"
            if wanted.kind not in (model_config.KIND_AUTO, got.kind):
                return f"instance_group[{index}] has another kind"
        if len(asked.instance_group) != len(served.instance_group):
            return "instance_group has another length"
    wanted, got = (json_format.MessageToDict(c, preserving_proto_field_name=True) for c in (asked, served))
    wanted.get("parameters", {}).pop("EXECUTION_ENV_PATH", None)  # Triton spells this path out.
    return _first_difference({key: value for key, value in wanted.items() if key not in _REWRITTEN}, got, "")


def _first_difference(wanted: Any, got: Any, path: str) -> str:
    if isinstance(wanted, dict) and isinstance(got, dict):
        found = (_first_difference(value, got.get(key), f"{path}.{key}") for key, value in wanted.items())
    elif isinstance(wanted, list) and isinstance(got, list) and len(wanted) == len(got):
        if not any(isinstance(item, dict) for item in wanted):
            wanted, got = sorted(wanted), sorted(got)
        found = (_first_difference(a, b, path) for a, b in zip(wanted, got, strict=True))
    else:
        return "" if wanted == got else f"{path[1:]} is {'unset' if got is None else got}, not {wanted}"
    return next(filter(None, found), "")
