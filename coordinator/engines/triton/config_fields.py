"""Paths into config.pbtxt: its fields, and the parameters that it hands to the backend."""

from collections.abc import Iterator
from typing import Any

from google.protobuf import json_format

from tritune.common import model_config
from tritune.common.errors import nearest, suggest
from tritune.common.settings import Change, Choice, Role, Target
from tritune.coordinator.config.config_sweep import NOT_SWEPT, read_field
from tritune.coordinator.config.nodes import Node, Warn
from tritune.coordinator.engines.paths import SettingPath, as_number, label_of, put, split_keys, text_choice
from tritune.coordinator.engines.triton import backends
from tritune.coordinator.engines.triton.configs import as_plain, from_plain
from tritune.coordinator.engines.triton.model import Model
from tritune.coordinator.engines.triton.model_files import MISSPELT

Keys = tuple[str | int, ...]

ROLES: dict[Keys, Role] = {
    ("instance_group", 0, "count"): Role.INSTANCES,
    ("max_batch_size",): Role.BATCH,
    ("dynamic_batching", "max_queue_delay_microseconds"): Role.DELAY,
}
_SCHEDULERS = ("dynamic_batching", "sequence_batching")  # Even an empty one changes how the model is served.
_MOST_SOURCE_BYTES = 1 << 20


def config_path(path: str, node: Node, model: Model, warn: Warn) -> SettingPath:
    parts, message = split_keys(path), model_config.parse().DESCRIPTOR
    if parts[0] in NOT_SWEPT:
        raise node.error(f"'{parts[0]}' cannot be tuned. Remove it.")
    keys: Keys = ()
    while True:
        name = parts.pop(0)
        if message is None or name not in message.fields_by_name:
            raise node.error(f"unknown path '{path}'. {_mend(path, model)}")
        field, keys = message.fields_by_name[name], (*keys, name)
        message = field.message_type
        if not parts:
            return ConfigField(keys, field, model)
        if message is not None and message.GetOptions().map_entry:
            entry = ".".join(parts).removesuffix(".string_value").removesuffix(".value")
            if keys == ("parameters",):
                return Parameter(entry, node, model, warn)
            return ConfigField((*keys, entry), message.fields_by_name["value"], model)
        if message is not None and field.is_repeated:
            keys += (_index(path, node, parts, len(_get(as_plain(model.config), keys) or ())),)
            if not parts:
                raise node.error(f"'{path}' names a whole entry. Name one of its fields, or the whole list.")


class ConfigField(SettingPath):
    def __init__(self, keys: Keys, field: Any, model: Model) -> None:
        self._keys, self._field, self._model = keys, field, model
        self.role = ROLES.get(keys)

    def current(self) -> Choice:
        value = _get(as_plain(self._model.served), self._keys)
        if value is None and self._field.message_type is None and not self._field.is_repeated and self._is_reachable:
            # Protobuf leaves out a field that has its type's own default.
            value = self._field.enum_type.values[0].name if self._field.enum_type else self._field.default_value
        is_long = self._field.cpp_type in (self._field.CPPTYPE_INT64, self._field.CPPTYPE_UINT64)
        value = int(value) if is_long and isinstance(value, str) else None if value == "" else value
        return Choice(label_of(value), value)

    def is_current(self, choice: Choice) -> bool:
        served = as_plain(self._model.served)
        put(served, self._keys, choice.value)
        return bool(from_plain(served) == self._model.served or choice.value == self.current().value)

    def read(self, node: Node) -> Choice:
        is_off = self._field.message_type is not None and str(node.value).lower() == "false"
        values = [None] if node.value is None or is_off else read_field(node, self._field)
        if len(values) != 1:
            raise node.unexpected(f"one value of '{self._field.name}' for each item of the list")
        trial: dict[str, Any] = {}
        put(trial, tuple(0 if isinstance(key, int) else key for key in self._keys), values[0])
        try:
            from_plain(trial)
        except json_format.Error as error:
            raise node.error(f"Triton would not take this value: {str(error)[:200]}") from None
        if self._keys == ("default_model_filename",) and values[0]:
            self._check_file(values[0], node)
        return Choice(label_of(values[0]), values[0], (Change(Target.CONFIG, self._keys, values[0]),))

    @property
    def _is_reachable(self) -> bool:
        return self._keys[0] not in _SCHEDULERS or bool(self._model.served.HasField(self._keys[0]))

    def _check_file(self, name: str, node: Node) -> None:
        folder = self._model.folder
        versions = [one for one in folder.iterdir() if one.is_dir() and one.name.isdecimal()] if folder else []
        if name.startswith("/") or ".." in name.split("/"):
            raise node.error(f"{name} is outside the model. Name a file in its version folder.")
        if versions and not any((version / name).exists() for version in versions):
            files = {file.name for version in versions for file in version.iterdir()}
            raise node.error(f"no version of '{self._model.name}' has a file {name}. {suggest(name, files)}")


class Parameter(SettingPath):
    """A backend parameter. Triton takes any name and any text, so a slip would silently change nothing."""

    def __init__(self, name: str, node: Node, model: Model, warn: Warn) -> None:
        self._name, given = name, model.served.parameters
        known = backends.backend_of(model).parameters
        self._now = given[name].string_value if name in given else None
        self._is_number = known.get(name, as_number(self._now or "") is not None)
        if model_config.is_ensemble(model.served):
            raise node.error(
                f"the ensemble '{model.name}' has no backend to read '{name}'. Move the setting into its member's "
                "section under ensemble_composing_models."
            )
        if name not in given and name not in known and not _is_in_source(name, model):
            if near := nearest(name, [*given, *known], MISSPELT):
                raise node.error(
                    f"'{model.name}' has no parameter '{name}'. Did you mean 'parameters.{near}'? "
                    "If not, add it to config.pbtxt first."
                )
            if model.served.ListFields():  # A remote server's config is known only later.
                warn(f"{node.where}: '{model.name}' is not known to read a parameter '{name}'. Check its name.")

    def current(self) -> Choice:
        return self._choice(Node(self._now, ""))

    def read(self, node: Node) -> Choice:
        if isinstance(node.value, dict) and list(node.value) == ["string_value"]:
            node = node.value["string_value"]
        if node.value is not None:
            text = node.text("a number or text")
            if self._is_number and not node.is_quoted and as_number(text) is None:
                raise node.error(f"'{self._name}' takes a number, and '{text[:60]}' is none. To pass text, quote it.")
        return self._choice(node)

    def _choice(self, node: Node) -> Choice:
        value = None if node.value is None else {"string_value": node.value}
        return text_choice(node, Change(Target.CONFIG, ("parameters", self._name), value))


def _get(document: Any, keys: Keys) -> Any:
    for key in keys:
        if document is None or not (key < len(document) if isinstance(key, int) else key in document):
            return None
        document = document[key]
    return document


def _index(path: str, node: Node, parts: list[str], length: int) -> int:
    """Takes the index off the front of `parts`. A list of one entry needs none."""
    if not parts[0].isdecimal():
        if length > 1:
            raise node.error(
                f"'{path}' could mean any of {length} entries. Give an index, as in `instance_group[0].count`."
            )
        return 0
    index = int(parts.pop(0))
    if index >= max(1, length):
        raise node.error(f"'{path}' is beyond the end of its list, whose last index is {max(0, length - 1)}.")
    return index


def _mend(path: str, model: Model) -> str:
    names = [*model.served.parameters, *backends.backend_of(model).parameters]
    known = [*_field_paths(model_config.parse().DESCRIPTOR, ""), *(f"parameters.{name}" for name in names)]
    # People often leave out the start of a path.
    by_end = {one.rpartition(".")[2]: one for one in reversed(known)}
    end = nearest(path, by_end, MISSPELT)
    near = nearest(path, known, MISSPELT) or (by_end[end] if end else nearest(path, known))
    if near:
        return f"Did you mean '{near}'?"
    return "A path is a field of config.pbtxt, parameters.NAME, env:NAME, flag:NAME or file:PATH:KEY."


def _field_paths(message: Any, prefix: str) -> Iterator[str]:
    for field in message.fields:
        yield prefix + field.name
        if field.message_type is not None and not field.message_type.GetOptions().map_entry:
            yield from _field_paths(field.message_type, f"{prefix}{field.name}.")


def _is_in_source(name: str, model: Model) -> bool:
    """Whether the model's own Python has the name in quotes."""
    paths = model.folder.glob("*/*.py") if model.folder else ()
    sources = (path.read_bytes() for path in paths if path.is_file() and path.stat().st_size < _MOST_SOURCE_BYTES)
    return any(f"{quote}{name}{quote}".encode() in source for source in sources for quote in "\"'")
