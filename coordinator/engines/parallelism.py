"""How many GPUs an engine's settings take."""

import math
import re
from collections.abc import Mapping
from typing import Any

_KINDS = (
    r"tensor-parallel(-size)?|tp(-size)?",
    r"pipeline-parallel(-size)?|pp(-size)?",
    r"data-parallel(-size)?|dp(-size)?",
    r"prefill-context-parallel(-size)?|pcp(-size)?",  # Decode context parallelism shares the tensor-parallel GPUs.
)


def is_parallelism(name: str) -> bool:
    return any(re.fullmatch(kind, name.lstrip("-").replace("_", "-")) for kind in _KINDS)


def is_about_gpus(path: str) -> bool:
    """Returns whether a setting shares out GPUs or their memory, so that it means nothing on a host without any."""
    name = path.rpartition(":")[2]
    return is_parallelism(name) or bool(re.search(r"gpu.mem|mem.fraction", name))


def gpus_for(values: Mapping[str, Any]) -> int:
    """`values` are an engine's arguments by name, with dashes or with underscores."""
    sizes = [int(value) for name, value in values.items() if is_parallelism(name) and str(value).isdecimal()]
    # With this, SGLang's data-parallel ranks share the GPUs of its tensor-parallel ones.
    return max(1, max(sizes, default=1) if "enable-dp-attention" in values else math.prod(sizes))
