"""Lists of models, as names or as sections; and Model Analyzer's `analysis_models`, which holds their goals."""

from tritune.coordinator.config import kinds
from tritune.coordinator.config.nodes import Node, Warn

ANALYSED, PROFILED = "analysis_models", "profile_models"


def sections(node: Node, warn: Warn) -> dict[str, Node]:
    """Returns each model's section by its name."""
    found: dict[str, Node] = {}
    for item in kinds.items(node):
        named = {item.text("a name"): Node(None, item.where)} if isinstance(item.value, str) else item.mapping("models")
        for name, child in named.items():
            name = name.rstrip("/")
            found[name] = _merged(name, found[name], child, warn) if name in found else child
    return found


def with_analysed(profiled: Node | None, analysed: Node, adds_models: bool, warn: Warn) -> Node:
    """Returns one list that has the sections of both. Unless it `adds_models`, only the profiled ones are kept."""
    warn(f"'{ANALYSED}' is an old name. It works, but write its sections under '{PROFILED}'.")
    if profiled is None or not profiled.value:
        return analysed
    models = sections(profiled, warn)
    for name, section in sections(analysed, warn).items():
        if name in models:
            models[name] = _merged(name, models[name], section, warn)
        elif adds_models:
            models[name] = section
        else:
            warn(f"{section.where}: the section of '{name}' has no effect here: {profiled.where} does not name it.")
    return Node(models, profiled.where)


def _merged(name: str, first: Node, second: Node, warn: Warn) -> Node:
    """The constraints of both sections hold. Of any other option that both have, the second counts."""
    if first.value is None or second.value is None:
        return second if first.value is None else first
    merged = dict(first.mapping(f"the options of '{name}'"))
    for key, node in second.mapping(f"the options of '{name}'").items():
        if key == "constraints" and key in merged:
            node = Node([*kinds.items(merged[key]), *kinds.items(node)], node.where)
        elif key in merged:
            warn(f"{node.where}: '{key}' of '{name}' was already given at {merged[key].where}. This one counts.")
        merged[key] = node
    return Node(merged, first.where)
