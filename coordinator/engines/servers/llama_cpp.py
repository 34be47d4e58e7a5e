"""The settings of llama.cpp that only work together."""

from collections.abc import Collection, Mapping

from msgspec import structs

from tritune.common.settings import Change, Choice, Setting, Target

_FLASH, _KEYS, _VALUES = "flash-attn", "cache-type-k", "cache-type-v"


def attention(theirs: Collection[str], values: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """Returns the alternatives for flash attention and the cache's type, within what the user has left open.

    CUDA builds have flash attention only where keys and values have one type, and quantized values need it.
    `theirs` are the flags that the user has set or tuned, and `values` has the values of those that are not tuned.
    """
    quantized = {_KEYS: "q8_0", _VALUES: "q8_0"}
    flash = {"flash": {_FLASH: "on"}, "plain": {_FLASH: "off"}}
    if _KEYS in theirs or _VALUES in theirs:
        return {} if _FLASH in theirs or _VALUES in theirs else flash
    if _FLASH not in theirs:
        return flash | {"flash-q8_0": {_FLASH: "on"} | quantized}
    return {"f16": {_KEYS: "f16", _VALUES: "f16"}, "q8_0": quantized} if values.get(_FLASH) in ("on", "auto") else {}


def with_shared_context(setting: Setting) -> Setting:
    """Makes each number of slots share one context, as the default's slots do.

    llama.cpp would else divide it among them, and refuse long prompts that the default takes.
    """

    def shared(choice: Choice) -> Choice:
        if choice == setting.default or not any(one.keys == ("--parallel",) for one in choice.changes):
            return choice
        return structs.replace(choice, changes=(*choice.changes, Change(Target.FLAG, ("--kv-unified",), True)))

    return structs.replace(setting, choices=tuple(map(shared, setting.choices)))
