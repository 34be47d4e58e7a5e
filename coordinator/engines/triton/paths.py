"""What a path under `tune` means to Triton: a field of config.pbtxt, a flag, a variable, or a key in a file."""

import functools
from collections.abc import Sequence

from msgspec.structs import replace

from tritune.common import model_config
from tritune.common.errors import nearest, suggest
from tritune.common.settings import UNSET, Change, Choice, Target
from tritune.common.trial import Flag, Server, flag_values
from tritune.coordinator.config import kinds, tool_flags
from tritune.coordinator.config.nodes import Node, Warn
from tritune.coordinator.engines.paths import SettingPath, Variable, changed_environment, split_keys, typed
from tritune.coordinator.engines.triton import backends
from tritune.coordinator.engines.triton.config_fields import config_path
from tritune.coordinator.engines.triton.model import Model
from tritune.coordinator.engines.triton.model_files import FileKey
from tritune.coordinator.engines.triton.whole_engines import SPACES, is_whole_engine

# The launch modes that can apply each kind of path.
_MODES = {"env": ("local", "docker", "c_api"), "flag": ("local", "docker"), "file": ("local", "docker", "c_api")}
_WHOLE_NUMBER_FLAGS = ("-byte-size", "-count", "-secs", "-ms", "-pool-size", "-time", "-timeout")


class TritonPaths:
    def __init__(self, model: Model, warn: Warn) -> None:
        self._model, self._warn = model, warn

    def resolve(self, path: str, node: Node) -> SettingPath:
        model, mode = self._model, self._model.server.launch_mode
        if model.server.keep_loaded:
            raise node.error(f"'{path}' needs a reload, which reload_model_disable forbids. Remove one of the two.")
        if ":" not in path or path.startswith("parameters."):
            if path.partition(".")[0] in _MODES:
                raise node.error(f"unknown path '{path}'. Did you mean '{path.replace('.', ':', 1)}'?")
            return config_path(path, node, model, self._warn)
        kind, _, rest = (part.strip() for part in path.partition(":"))
        if kind not in _MODES:
            near = nearest(kind, [*_MODES, "parameters"], cutoff=0.4)
            mend = f"Did you mean '{near}{':' if near in _MODES else '.'}{rest}'?" if near else ""
            raise node.error(f"unknown path '{path}': only env, flag and file stand before a colon. {mend}".rstrip())
        if mode not in _MODES[kind]:
            modes = " or ".join(_MODES[kind])
            raise node.error(
                f"the launch mode {mode} cannot apply '{path}'. Remove it, or use triton_launch_mode {modes}."
            )
        if kind == "env":
            return Variable(rest, node, model.server)
        if kind == "flag":
            return ServerFlag(rest, node, model.server)
        assert model.folder is not None  # Only a remote server needs no repository.
        known = [*backends.backend_of(model).file_keys]
        if is_whole_engine(model):
            known += (key for space in SPACES.values() for key in space)
        return FileKey(rest, node, model.folder, known, self._warn)

    def join(self, path: str, node: Node) -> dict[str, Node] | None:
        items = node.mapping("a section")
        if path in _MODES and not any(isinstance(child.value, dict) for child in items.values()):
            return {f"{path}:{name}": child for name, child in items.items()}
        message = model_config.parse().DESCRIPTOR
        for name in (name for name in split_keys(path) if not name.isdecimal()):
            field = message.fields_by_name.get(name) if message else None
            if field is None or field.message_type is None:
                return None
            message = field.message_type
        if message.GetOptions().map_entry:
            is_nested = not any(isinstance(child.value, dict) for child in items.values())
        else:
            is_nested = all(name.partition(".")[0] in message.fields_by_name for name in items)
        return {f"{path}.{name}": child for name, child in items.items()} if is_nested else None


class ServerFlag(SettingPath):
    """`flag:NAME`, a flag of tritonserver."""

    def __init__(self, written: str, node: Node, server: Server) -> None:
        self._name, self._server = written.lstrip("-").replace("_", "-"), server
        if reason := tool_flags.SERVER_WITHOUT_EFFECT.get(self._name):
            raise node.error(f"Triton's '{self._name}' cannot be tuned: {reason}. Remove it.")
        if self._name == "model-config-name":
            raise node.error("each named config is a default of its own. Give one under triton_server_flags.")
        known = [*tool_flags.SERVER_KNOWN, *(flag.name for flag in server.flags)]
        if self._name not in known:
            raise node.error(
                f"Triton has no flag '{written}'. {suggest(self._name, known)} "
                "A flag that is newer than tritune must also stand under triton_server_flags."
            )

    def current(self) -> Choice:
        values = flag_values(self._server.flags, self._name)
        label = " ".join(value or "true" for value in values) or UNSET
        return Choice(label, typed(Node(label, ""), as_typed=True) if values else None)

    def is_current(self, choice: Choice) -> bool:
        return set(with_flags(self._server.flags, choice.changes)) == set(self._server.flags)

    def read(self, node: Node) -> Choice:
        if node.value is None:
            return Choice(UNSET, None, (Change(Target.FLAG, (self._name,), None),))
        label = node.text("one value")
        if self._name.endswith(_WHOLE_NUMBER_FLAGS) and ":" not in label:  # Some take `GPU:number`.
            node = Node(str(kinds.read_number(node, whole=True)), node.where)
        given = tool_flags.read_server_flags(Node({self._name: node}, node.where), lambda _: None)
        value = given[0].value if given else None  # A switch that is off is left out.
        # A flag such as backend-config is given once for each thing that it sets.
        keys = (self._name, value.partition("=")[0]) if value and "=" in value else (self._name,)
        return Choice(label, typed(Node(label, node.where), as_typed=True), (Change(Target.FLAG, keys, value),))


def with_flags(flags: tuple[Flag, ...], changes: Sequence[Change]) -> tuple[Flag, ...]:
    def apply(earlier: tuple[Flag, ...], change: Change) -> tuple[Flag, ...]:
        name, *topic = map(str, change.keys)
        kept = [one for one in earlier if one.name != name or (topic and [one.value.partition("=")[0]] != topic)]
        return (*kept, *([] if change.value is None else [Flag(name, change.value)]))

    return functools.reduce(apply, (change for change in changes if change.target == Target.FLAG), flags)


def changed_server(server: Server, changes: Sequence[Change]) -> Server:
    environment = changed_environment(server.environment, changes)
    return replace(server, flags=with_flags(server.flags, changes), environment=environment)
