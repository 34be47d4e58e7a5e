"""Finds the builds in a `tune` section: named alternatives that set the engine, the weights or the command."""

from collections.abc import Callable
from dataclasses import replace

from tritune.common.engines import COMMAND, MODEL_PATH, OPENAI, TRITON
from tritune.coordinator.config.nodes import Node
from tritune.coordinator.config.options import Options
from tritune.coordinator.config.options.engine import Builds

KEYS = ("engine", "model_path", "command")
Apply = Callable[[Options, dict[str, Node]], Options]  # Lays a section over options.


def with_builds(model: Options, apply: Apply) -> Options:
    """Returns a model's options with its builds apart from the rest of `tune`.

    Where the model's own section names no whole server, the first build is its default.
    """
    groups = model.tune.value if model.tune and isinstance(model.tune.value, dict) else {}
    found = {name: node for name, node in groups.items() if _has_builds(name, node)}
    if not (found and model.tune):
        return model
    (name, group), *others = found.items()
    if others:
        raise others[0][1].error(f"'{name}' sets the engine, the weights or the command too. Make one group of them.")
    rest = {key: node for key, node in groups.items() if key != name}
    model = replace(model, tune=Node(rest, model.tune.where) if rest else None)
    alternatives = group.mapping("named alternatives")
    sections = {label: node.mapping(f"what makes up '{label}'") for label, node in alternatives.items()}
    builds: dict[str, Options] = {}
    for label, section in sections.items():
        own = {_plain(key): node for key, node in section.items() if _plain(key) in KEYS}
        # Where the model names no engine, a command in its section is for the first build's.
        first = next(iter(builds.values()), None)
        base = replace(model, engine=first.engine, given=first.given) if first and model.engine == TRITON else model
        builds[label] = build = apply(base, own)
        if build.engine != base.engine != TRITON and "command" not in own:
            builds[label] = replace(build, command=())
        if build.engine in (TRITON, OPENAI):
            raise alternatives[label].error(f"'{label}' needs an engine that agents start, such as `engine: vllm`.")
    changes = {
        label: Node({key: node for key, node in section.items() if _plain(key) not in KEYS}, alternatives[label].where)
        for label, section in sections.items()
    }
    first_label, first = next(iter(builds.items()))
    is_whole = _is_whole(model, first)
    return replace(model if is_whole else first, builds=Builds(name, builds, changes, "" if is_whole else first_label))


def _has_builds(name: str, node: Node) -> bool:
    alternatives = node.value.values() if isinstance(node.value, dict) and ":" not in name else ()
    return any(isinstance(one.value, dict) and any(_plain(key) in KEYS for key in one.value) for one in alternatives)


def _is_whole(model: Options, first: Options) -> bool:
    if model.engine == COMMAND:
        return bool(model.command) and (bool(model.model_path) or MODEL_PATH not in " ".join(model.command))
    return model.engine != TRITON and (bool(model.model_path) or not first.model_path)


def _plain(key: str) -> str:
    return key.strip().replace("-", "_")
