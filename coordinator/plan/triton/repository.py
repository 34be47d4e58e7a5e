"""The user's model repository. It is only ever read."""

import re
from collections.abc import Collection
from pathlib import Path

from google.protobuf import text_format

from tritune.common import model_config
from tritune.common.engines import CONFIG_FILE
from tritune.common.errors import InputError, suggest
from tritune.common.model_config import MOST_CONFIG_MB, ModelConfig
from tritune.common.text import read_text
from tritune.common.tree import is_plain_name
from tritune.coordinator.plan.files import Source, walk


class Repository:
    def __init__(self, path: str, where: str, outputs: Collection[Path]) -> None:
        """`outputs` are the paths that the sweep writes, which may lie inside it and are no part of any model."""
        self.path = Path(path)
        if not self.path.is_dir():
            raise InputError(f"{where}: the model repository {path} is not a folder. Check the path.")
        real = self.path.resolve()
        ours = {output.relative_to(real).parts[0] for output in outputs if real in output.parents}
        self.entries = {entry.name for entry in self.path.iterdir()} - ours
        self.names = {name for name in self.entries if (self.path / name).is_dir() and name[0] != "."}

    def config_file(self, name: str, config_name: str) -> str:
        """Returns the config that Triton reads under `model-config-name`, by its path within the model."""
        named = f"configs/{config_name}.pbtxt"
        return named if config_name and (self.path / name / named).is_file() else CONFIG_FILE

    def config(self, name: str, where: str, config_name: str = "") -> ModelConfig:
        """Returns a model's config, which is empty if the model has none."""
        if name not in self.names or not is_plain_name(name):
            is_a_model = (self.path / CONFIG_FILE).exists()
            mend = (
                f"That is a model's own folder: give {self.path.parent}." if is_a_model else suggest(name, self.names)
            )
            raise InputError(f"{where}: there is no model '{name}' in {self.path}. {mend or 'It holds no models.'}")
        path = self.path / name / self.config_file(name, config_name)
        config = self._read(path, name) if path.exists() else model_config.parse()
        is_python = config.backend == "python" if config.backend else any((self.path / name).glob("*/model.py"))
        if is_python and model_config.upsets_a_shell(name):
            raise InputError(
                f"{where}: Triton's Python backend cannot start '{name}', as it hands the name to a shell. "
                "Rename the model's folder, without spaces, quotes or any of \\$`;&|<>()."
            )
        return config

    @staticmethod
    def _read(path: Path, name: str) -> ModelConfig:
        try:
            config = model_config.parse(read_text(path, MOST_CONFIG_MB).replace("\u00a0", " "))
        except (text_format.ParseError, ValueError, RecursionError) as error:
            line = error.GetLine() if isinstance(error, text_format.ParseError) else None
            reason = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error))[:200].rstrip(".")
            unknown = re.search(r'has no field named "(\w+)"', reason)
            fields = _field_names(model_config.parse().DESCRIPTOR)
            mend = suggest(unknown[1], fields) if unknown else "Mend the file there."
            raise InputError(f"{path}{f', line {line}' if line else ''}: {reason}. {mend}") from None
        if config.name not in ("", name):
            raise InputError(f"{path} calls the model '{config.name}', and Triton wants the folder's name: '{name}'.")
        return config


def _field_names(message: ModelConfig) -> set[str]:
    nested = (_field_names(field.message_type) for field in message.fields if field.message_type)
    return set(message.fields_by_name).union(*nested)


def model_files(folder: Path, config_file: str) -> dict[str, Source | None]:
    """Returns a model's files without its config.

    The config is part of the variant, and a new comment in it must not cost a sweep. Where a named config
    is missing, Triton reads config.pbtxt, so that is where an agent puts any variant.
    """
    return {path: source for path, source in walk(folder) if path not in (CONFIG_FILE, config_file)}
