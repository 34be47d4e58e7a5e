"""Rewrites the free text in an agent's events, which is where a server's own words are."""

from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct, structs

Value = TypeVar("Value", bound=Struct)

# Other text is names and configs, which must stay as they are.
_FREE_TEXT = frozenset({"message", "log", "hint", "error", "error_message", "commands", "text"})


def rewritten(value: Value, rewrite: Callable[[str], str]) -> Value:
    """Returns an event, or a part of one, in which each free text has gone through `rewrite`."""

    def visit(part: Any, name: str) -> Any:
        if isinstance(part, Struct):
            return structs.replace(part, **{key: visit(one, key) for key, one in structs.asdict(part).items()})
        if isinstance(part, tuple):
            return tuple(visit(one, name) for one in part)
        return rewrite(part) if part and isinstance(part, str) and name in _FREE_TEXT else part

    result: Value = visit(value, "")
    return result
