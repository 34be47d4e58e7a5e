"""The names that a model's own files mention. They tell which of the things around it the model uses."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

_MOST_BYTES = 1 << 20  # A larger file is data.
_MOST_SETTINGS_BYTES = 1 << 14  # A larger JSON or YAML file is a vocabulary or the like, which has every word.
_SETTING = re.compile(r"""[:\[,-]\s*["']?([\w./*-]+)(?![\w./*-]|["']?\s*:)""")  # A value, and not a key.
_QUOTED = re.compile(r"""["']([^"'\n]{1,300})(?=["'])""")
_IMPORTED = re.compile(r"^\s*(?:from\s+([\w.]+)\s+)?import\s+([\w., ]*)", re.MULTILINE)
_LEAVES_ITS_FOLDER = re.compile(r"""\.\.["'/]|\.parent|pardir|dirname|model_repository|get_model_dir""")
# Two steps up from its code, or one from its folder.
_REACHES_THE_REPOSITORY = re.compile(
    r"""\.\./\.\.|["']\.\.["'],\s*["']\.\.|(\.parent){3}|parents\[[2-9]|(dirname\((os\.path\.)?){3}"""
    r"""|model_repository.*(\.\.["'/]|\.parent)|dirname\([^()]*model_repository"""
)


@dataclass
class Mentions:
    texts: set[str] = field(default_factory=set)  # All that stands in quotes.
    modules: set[str] = field(default_factory=set)
    leaves_its_folder: bool = False  # It may.
    reaches_the_repository: bool = False  # It surely does.
    calls_models: bool = False

    def add(self, other: "Mentions") -> None:
        self.texts |= other.texts
        self.modules |= other.modules
        self.leaves_its_folder |= other.leaves_its_folder
        self.reaches_the_repository |= other.reaches_the_repository

    def read_files(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path.suffix in (".py", ".json", ".yaml", ".yml") and path.stat().st_size < _MOST_BYTES:
                text = path.read_text(encoding="utf-8", errors="replace")
                if path.suffix == ".py":
                    self.read_code(text)
                elif len(text) < _MOST_SETTINGS_BYTES:
                    self.texts |= set(_SETTING.findall(text))
                    self.leaves_its_folder |= "../" in text

    def read_code(self, text: str) -> None:
        self.texts |= set(_QUOTED.findall(text))
        self.modules |= {name for found in _IMPORTED.findall(text) for name in re.findall(r"\w+", " ".join(found))}
        self.leaves_its_folder |= bool(_LEAVES_ITS_FOLDER.search(text))
        self.reaches_the_repository |= bool(_REACHES_THE_REPOSITORY.search(text))
        self.modules |= set(re.findall(r"""(?:import_module|__import__)\(\s*f?["'](\w+)""", text))
        self.calls_models |= "InferenceRequest(" in text

    def among(self, names: Iterable[str]) -> set[str]:
        """Returns those of the files and folders that are imported, are a part of a path, or match one's `*`."""
        words = self.modules | {part for text in self.texts for part in text.split("/")}
        patterns = [word for word in words if re.fullmatch(r"[\w-]*\*[\w-]*\.\w+", word)]
        return {
            name
            for name in names
            if name in words or _module_name(name) in words or any(fnmatchcase(name, one) for one in patterns)
        }


def _module_name(name: str) -> str | None:
    return name.partition(".")[0] if name.endswith((".py", ".so")) else None
