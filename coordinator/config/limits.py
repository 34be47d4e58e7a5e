"""How limits combine. One that is given later replaces only the same bound on the same metric, and null lifts it."""

from collections.abc import Mapping
from dataclasses import replace

from tritune.common.metrics import P99, THROUGHPUT
from tritune.coordinator.config import goals
from tritune.coordinator.config.goals import Bounds
from tritune.coordinator.config.nodes import Node, Warn
from tritune.coordinator.config.options import DECLARED, Options

SHORTHANDS = {"latency_budget": (P99, True), "min_throughput": (THROUGHPUT, False)}
OPTIONS = ("constraints", *SHORTHANDS)


def bounds_in(section: Mapping[str, Node], warn: Warn) -> Bounds:
    """Returns the bounds that one place sets or lifts: the flags, the file's top level, or a model's section."""
    bounds = goals.read_constraints(section["constraints"], warn) if "constraints" in section else {}
    for name, key in SHORTHANDS.items():
        node = section.get(name)
        if node is None or node.is_blank:
            continue
        if node.value is None:
            bounds.setdefault(key, None)
        else:
            bounds[key] = DECLARED[name].kind.read(node, warn)
    return bounds


def overlaid(options: Options, bounds: Bounds) -> Options:
    """Returns the options with `bounds` laid over the limits that they have."""
    merged = options.bounds | bounds
    return replace(
        options,
        constraints=tuple((tag, bound, is_max) for (tag, is_max), bound in merged.items() if bound is not None),
        lifted=tuple(key for key, bound in merged.items() if bound is None),
    )
