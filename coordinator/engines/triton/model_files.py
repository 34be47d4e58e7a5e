"""`file:PATH:KEY`, a key in one of a model's JSON or YAML files: reading it, and writing the file with it changed."""

import io
import json
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tritune.common import json_tokens
from tritune.common.errors import InputError, nearest, suggest
from tritune.common.settings import Change, Choice, Target
from tritune.common.text import read_text
from tritune.coordinator.config import kinds
from tritune.coordinator.config.nodes import Node, Warn
from tritune.coordinator.engines.paths import SettingPath, as_number, label_of, put, split_keys, typed

MOST_FILE_MB = 4
MISSPELT = 0.8  # A new name that is this similar to one that exists is taken for a slip.
_SUFFIXES = (".json", ".yaml", ".yml")
_NEVER_FOLDED = 10_000  # A line width.


class FileKey(SettingPath):
    def __init__(self, path: str, node: Node, folder: Path, known_keys: Collection[str], warn: Warn) -> None:
        """`known_keys` are those that the model's backend reads, whether or not the file has them."""
        name, _, key = path.partition(":")
        self._file = _find(name.strip(), node, folder)
        if not key.strip():
            raise node.error(f"no key of {name} is named. Write `file:{name}:KEY: [1, 2]`.")
        self._keys: tuple[str | int, ...] = ()
        self._value: Any = _Document(folder / self._file).content
        parts, is_new = split_keys(key.strip()), False
        while parts:
            holder = self._value
            if isinstance(holder, list):
                if not parts[0].isdecimal() or int(parts[0]) >= len(holder):
                    raise node.error(f"'{key}' goes into a list of {len(holder)} in {name}. Give an index, as in [0].")
                step: str | int = int(parts.pop(0))
                self._value = holder[int(step)]
            elif holder is None or isinstance(holder, dict):
                names = [one for one in holder or () if isinstance(one, str)]
                # A key may have dots of its own.
                length = next((n for n in range(len(parts), 1, -1) if ".".join(parts[:n]) in names), 1)
                step, parts = ".".join(parts[:length]), parts[length:]
                if step not in names and key.strip() not in known_keys:
                    is_new = True
                    deeper = (path for path in _paths(holder) if path.endswith(f".{step}"))
                    if near := nearest(step, [*names, *known_keys], MISSPELT) or next(deeper, None):
                        raise node.error(
                            f"{name} has no key '{step}'. Did you mean '{near}'? If not, add it to the file first."
                        )
                self._value = (holder or {}).get(step)
            else:
                raise node.error(
                    f"'{key}' is not in {name}, which has a value where '{parts[0]}' would be. Shorten it."
                )
            self._keys += (step,)
        if is_new:
            warn(f"{node.where}: {name} has no key '{key}', so tritune adds it. Check that the model reads it.")
        self._value = json.loads(json.dumps(self._value, default=str))

    def current(self) -> Choice:
        return self._choice(self._value)

    def is_current(self, choice: Choice) -> bool:
        return bool(choice.value == self._value) and isinstance(choice.value, bool) == isinstance(self._value, bool)

    def read(self, node: Node) -> Choice:
        """The value must have the type of the one in the file. Quotes make text of it, unless it is a number."""
        now, value = self._value, typed(node)
        if now is None or value is None:
            return self._choice(value)
        if isinstance(now, list | dict):
            if type(value) is not type(now):
                raise node.unexpected(f"{'a list' if isinstance(now, list) else 'a section'}, as {self._file} has")
            return self._choice(value)
        text = node.text(f"one value like {label_of(now)}, which {self._file} has")
        if isinstance(now, str):
            return self._choice(text)
        value = kinds.truth(text) if isinstance(now, bool) else as_number(text.strip())
        is_count = type(now) is int and now > 1  # A share may be written as 0 or 1.
        if value is None and node.is_quoted:
            return self._choice(text)
        if value is None or (is_count and value != int(value)):
            kind = "true or false" if isinstance(now, bool) else "a whole number" if is_count else "a number"
            raise node.unexpected(f"{kind}, as {self._file} has {label_of(now)} there")
        return self._choice(int(value) if is_count else value)

    def _choice(self, value: Any) -> Choice:
        return Choice(label_of(value), value, (Change(Target.FILE, self._keys, value, self._file),))


def edited_files(folder: Path, changes: Sequence[Change]) -> dict[str, bytes]:
    """Returns each file that the changes touch, by its path within the model."""
    documents: dict[str, _Document] = {}
    for change in (change for change in changes if change.target == Target.FILE):
        if change.file not in documents:
            documents[change.file] = _Document(folder / change.file)
        documents[change.file].put(change.keys, change.value)
    return {name: document.text().encode() for name, document in documents.items()}


def content_of(path: Path) -> dict[str, Any]:
    content = _Document(path).content
    return content if isinstance(content, dict) else {}


def _paths(section: Any) -> Iterator[str]:
    for key, value in section.items() if isinstance(section, dict) else ():
        yield str(key)
        yield from (f"{key}.{path}" for path in _paths(value))


def _find(name: str, node: Node, folder: Path) -> str:
    plain = posixpath.normpath(name.replace("\\", "/"))
    files = [str(path.relative_to(folder)) for suffix in _SUFFIXES for path in folder.rglob(f"*{suffix}")]
    mend = suggest(name, files) or f"It has no {' or '.join(_SUFFIXES)} file."
    if plain.startswith(("/", "~")) or plain.split("/")[0] == "..":
        raise node.error(f"{name} is outside the model. Give a path within {folder}. {mend}")
    if not (folder / plain).is_file():
        raise node.error(f"the model has no file {name} in {folder}. {mend}")
    if not plain.lower().endswith(_SUFFIXES):
        raise node.error(f"{name} is not a JSON or YAML file. A field of config.pbtxt needs no `file:`. {mend}")
    return plain


class _Document:
    """A file that is written back with its order, its indentation and its comments."""

    def __init__(self, path: Path) -> None:
        import ruamel.yaml.error

        self._source = read_text(path, MOST_FILE_MB)
        self._yaml: Any = None
        try:
            if path.suffix.lower() == ".json":
                self.content = json_tokens.parse(self._source)
            else:
                self._yaml = ruamel.yaml.YAML()
                self._yaml.preserve_quotes, self._yaml.width = True, _NEVER_FOLDED
                self.content = self._yaml.load(self._source) or {}
        except (ValueError, RecursionError, ruamel.yaml.error.YAMLError) as error:
            reason = " ".join(str(error).split())[:200]
            raise InputError(f"{path} cannot be read, so none of its keys can be tuned: {reason}. Mend it.") from None
        if not isinstance(self.content, dict | list):
            raise InputError(f"{path} has no keys to tune. Name another file.")

    def put(self, keys: tuple[str | int, ...], value: Any) -> None:
        if self._yaml and isinstance(value, str | float):
            # Older YAML readers take a bare `no` for false, and `1e-05` for text.
            spelt = json.dumps(value) if isinstance(value, str) else np.format_float_positional(value, trim="0")
            value = self._yaml.load(spelt)
        put(self.content, keys, value)

    def text(self) -> str:
        indent = re.search(r"^[ \t]+(?=[^\s#-])", self._source, re.MULTILINE)
        if self._yaml is None:
            return json.dumps(self.content, indent=indent[0] if indent else None, ensure_ascii=False) + "\n"
        dash = re.search(r"^( *)\S.*:\n\1( *)- ", self._source, re.MULTILINE)
        offset = len(dash[2]) if dash else 0
        self._yaml.indent(mapping=len(indent[0]) if indent else 2, sequence=offset + 2, offset=offset)
        self._yaml.dump(self.content, stream := io.StringIO())
        return stream.getvalue()
