"""The settings of llama.cpp that only work together."""

from collections.abc import Collection, Mapping

from msgspec import structs

from tritune.common.settings import Change, Choice, Setting, Target

_SMALLEST_CONTEXT, _CONTEXT_TO_SPARE = 1024, 1.5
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


def with_context(setting: Setting, longest_request: int) -> Setting:
    """llama.cpp divides its context among its slots, so a number of slots brings the context that the requests need."""
    each = max(_SMALLEST_CONTEXT, 1 << round(_CONTEXT_TO_SPARE * longest_request).bit_length())

    def widened(choice: Choice) -> Choice:
        slots = [one.value for one in choice.changes if one.keys == ("--parallel",) and str(one.value).isdecimal()]
        context = [Change(Target.FLAG, ("--ctx-size",), str(each * int(count))) for count in slots]
        return choice if choice == setting.default else structs.replace(choice, changes=(*choice.changes, *context))

    return structs.replace(setting, choices=tuple(map(widened, setting.choices)))
