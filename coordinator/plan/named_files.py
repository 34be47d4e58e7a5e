"""The files and folders that a command, a variable or a setting names. An edit must not find the old measurements.

Any word may be a path, whatever its suffix. What the server itself writes is left out, or no run would ever resume.
"""

import contextlib
import glob
import itertools
import json
import modulefinder
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec import structs

from tritune.common.digest import digest
from tritune.common.errors import InputError
from tritune.common.settings import Choice, Setting
from tritune.common.text import read_text
from tritune.coordinator.config import nodes
from tritune.coordinator.config.nodes import Node
from tritune.coordinator.plan import files
from tritune.coordinator.plan.server_writes import ServerWrites

Named = tuple[str, str]  # A value, after the name of its flag, variable or key.

_MOST_FILES = 5000  # A folder with more is no model's, but a data set or a whole disk.
_MOST_SETTINGS_BYTES = 1 << 16
_WORD = re.compile(r"""[^\s=,:;"'{}\[\]@]+""")  # As within `a=/x,b=/y`, JSON, or a shell's command.
_QUOTED = re.compile(
    r"""(?<![\w.-])([\w.-]*)["']?[:= ]{0,2}(?=(["'])([^"']* [^"']*)\2)"""
)  # With a space, after its name.
_FIRST_SHARD = re.compile(r"(.+-)0+1(-of-\d+\.\w+)")
_PLACE = r"[-_]?(file(name)?|dir(ectory)?|folder|path|root|prefix)?"
_NO_SWITCH = r"(?!-*(no|enable|disable)[-_])([\w-]*[-_])?"  # --disable-log is followed by something else.
_LOG = re.compile(rf"{_NO_SWITCH}(logs?|pid){_PLACE}", re.I)
# These name what a server may write. Other programs fill such a folder too, so it never counts.
_WRITTEN = re.compile(rf"{_NO_SWITCH}(logs?|cache|download|out|output|save|dump|trace|te?mp|pid){_PLACE}", re.I)
# These name where programs are looked for, or credentials, which decide no measurement.
_IRRELEVANT = re.compile(r"PATH|LD_LIBRARY_PATH|((HF|CUDA|TORCH|TRITON|XDG_\w+)_)?HOME|[\w-]*(\bssl-[\w-]+|key-file)")
_NOT_FILES = ("/dev", "/proc", "/sys")


def in_words(words: Sequence[str]) -> Iterator[Named]:
    """Yields each word of a command, with the flag before it if there is one."""
    for before, word in itertools.pairwise(["", *words]):
        yield (_last_word(before) if re.fullmatch(r"-[\w.-]+", before) else ""), word


def in_section(name: str, value: Any) -> Iterator[Named]:
    """Yields each text within nested sections and lists, with the key that is nearest to it."""
    if isinstance(value, Node):
        value = value.value
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, dict):
        for key, child in value.items():
            yield from in_section(name if key == "string_value" else _last_word(str(key)), child)
    elif isinstance(value, list | tuple):
        for child in value:
            yield from in_section(name, child)


def in_file(path: Path) -> Iterator[Named]:
    """Yields the values in a small JSON or YAML file, which may name further files."""
    with contextlib.suppress(InputError, OSError):
        if path.suffix.lower() in (".json", ".yaml", ".yml") and path.stat().st_size < _MOST_SETTINGS_BYTES:
            yield from in_section("", nodes.parse(read_text(path, 1), str(path), lambda _: None))


def imported_by(script: str) -> list[Path]:
    """Returns the modules in its own folder that a Python script imports."""
    finder = modulefinder.ModuleFinder([os.path.dirname(os.path.abspath(script))])
    with contextlib.suppress(OSError, SyntaxError, ValueError, ImportError):  # Running it will say what is wrong.
        if script.endswith(".py"):
            finder.run_script(script)
    paths = (vars(module)["__file__"] for name, module in finder.modules.items() if name != "__main__")
    return sorted(map(Path, filter(None, paths)))


class NamedFiles:
    """Hashes what values name. Each path is read once, so that one run has one view of it."""

    def __init__(
        self, writes: ServerWrites, bases: Sequence[Path], skipped: Collection[Path], mounts: Sequence[str]
    ) -> None:
        """Relative paths start at any of the `bases`. What is `skipped` is our own output, or is hashed elsewhere."""
        self._writes, self._bases = writes, bases
        self._skipped = {*(path.resolve() for path in skipped), *map(Path, _NOT_FILES)}
        self._mounts = [mount.split(":")[:2] for mount in mounts]
        self._hashes: dict[Path, str] = {}

    def hash_of(self, values: Iterable[Named], beside: Sequence[Path] = ()) -> str:
        """Returns one hash of all that the values name, or "" if that is nothing. `beside` are further bases."""
        paths = dict.fromkeys(path for value in values for path in self._paths_in(*value, [*self._bases, *beside]))
        hashes = list(filter(None, map(self._hash, paths)))
        return digest(hashes) if hashes else ""

    def stamped(self, setting: Setting) -> Setting:
        """Returns the setting with the hash of its files on each choice, so that an edit outdates only that choice."""

        def stamp(choice: Choice) -> Choice:
            values = (pair for one in choice.changes for pair in in_section(_name_of(one.keys), one.value))
            return structs.replace(choice, files=self.hash_of(values))

        return structs.replace(setting, choices=tuple(map(stamp, setting.choices)), default=stamp(setting.default))

    def steady(self, words: Sequence[str]) -> list[str]:
        """Returns a command that is the same whether or not the server's own files exist yet.

        A word that names an existing file has been given its whole path.
        """
        return [
            os.path.abspath(os.path.expanduser(word))
            if _WRITTEN.fullmatch(name) and re.search("[/.]", word)
            else self._writes.first_spelling(word)
            for name, word in in_words(words)
        ]

    def _paths_in(self, name: str, text: str, bases: Sequence[Path]) -> Iterator[Path]:
        for own_name, word in _possible_paths(name, text):
            for base in bases:
                path = Path(os.path.abspath(base / self._on_this_host(word)))
                if _WRITTEN.fullmatch(own_name):
                    if os.path.isdir(path):
                        continue
                    self._writes.suspect(path)
                if not os.path.lexists(path):
                    self._writes.expect(path, word)
                yield path
                if shard := _FIRST_SHARD.fullmatch(str(path)):
                    yield from map(Path, sorted(glob.glob(f"{glob.escape(shard[1])}[0-9]*{shard[2]}")))

    def _on_this_host(self, word: str) -> str:
        for outer, inner in self._mounts:
            if Path(word).is_relative_to(inner):
                return str(outer / Path(word).relative_to(inner))
        return os.path.expanduser(word)

    def _hash(self, path: Path) -> str:
        if path not in self._hashes:
            self._hashes[path] = ""  # A file of settings may name itself.
            found = self._files_at(path)
            if found is not None:
                self._writes.watch(path, self._files_at)
                hashes = {str(one.relative_to(path)): self._writes.hash_of(one) for one in found}
                inner = self.hash_of(in_file(path), [path.parent]) if hashes.get(".") else ""
                listing = sorted((name, sha256) for name, sha256 in hashes.items() if sha256)
                self._hashes[path] = digest(listing, inner) if listing else ""
        return self._hashes[path]

    def _files_at(self, path: Path) -> list[Path] | None:
        """Returns the file, or those in the folder. None for what is skipped, too large or unreadable."""
        found = []
        try:
            real = path.resolve()
            if any(real.is_relative_to(one) for one in self._skipped):
                return None
            if not path.is_dir():
                return [path] if path.is_file() and path.suffix != ".log" else []
            for count, (_, one) in enumerate(files.walk(path, is_strict=False)):
                if count > _MOST_FILES:
                    return None
                if (
                    one
                    and one.suffix != ".log"
                    and self._skipped.isdisjoint(_with_parents(real / one.relative_to(path)))
                ):
                    found.append(one)
        except (OSError, RuntimeError, InputError):  # Such as a word too long for a path, or a link to itself.
            return found or None
        return found


def _possible_paths(name: str, text: str) -> Iterator[Named]:
    """Yields a value, and each word within it, unless a name says that it is no input."""
    if _is_no_input(name):
        return
    if text.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            yield from [found for pair in in_section(name, json.loads(text)) for found in _possible_paths(*pair)]
            return
    if setting := re.fullmatch(r"([\w.-]+)=([^=]*)", text):
        yield from _possible_paths(name if _WRITTEN.fullmatch(name) else _last_word(setting[1]), setting[2])
        return
    words = [word for word in _WORD.findall(text) if word.strip("./")]
    inner = [*itertools.pairwise(["", *words]), *((one[1], one[3]) for one in _QUOTED.finditer(text))]
    for before, word in dict.fromkeys([(name, text), *inner]):
        word = re.sub(r"^-[A-Za-z](?=.*[/.])", "", word)  # As in -m/x.gguf.
        if word and not (_is_no_input(before) or word.startswith(("-", "$")) or word.isdecimal() or "\0" in word):
            yield (name if _WRITTEN.fullmatch(name) else before), word


def _is_no_input(name: str) -> bool:
    return bool(_LOG.fullmatch(name) or _IRRELEVANT.fullmatch(name))


def _with_parents(path: Path) -> tuple[Path, ...]:
    return (path, *path.parents)


def _name_of(keys: Sequence[str | int]) -> str:
    return next((_last_word(key) for key in reversed(keys) if isinstance(key, str) and key != "string_value"), "")


def _last_word(path: str) -> str:
    """`env:HF_HOME` gives HF_HOME, and `parameters.log_file` gives log_file."""
    return re.split("[:.]", path.removesuffix(".string_value"))[-1]
