"""What the rest of tritune may ask of any engine."""

import abc
from collections.abc import Mapping, Sequence
from pathlib import Path

from tritune.common.errors import InputError
from tritune.common.hardware import Hardware
from tritune.common.settings import Change
from tritune.common.trial import Server
from tritune.coordinator.config.options import Options
from tritune.coordinator.ranking.goal import ModelGoal


class Engine(abc.ABC):
    """A kind of server that runs models. `TritonEngine` is one, and all others derive from `ServerEngine`."""

    title = "the server"  # What to call it within a sentence.
    is_started = True  # An agent starts it, and nobody has to have it running.
    uses_perf_analyzer = False  # Or else only our own clients send it requests.
    counts_tokens = False  # Its users count tokens, and not requests.
    exports_repository = False  # A winner is a model repository, and not only a command.
    config_columns: tuple[str, ...] = ()  # The columns of the tables that describe a config, besides its settings.
    request_counter = ""  # The Prometheus counter of its successful requests, if it has one.
    model_label = ""  # The label of that counter which names the model.
    least_replay_s: float  # The shortest stretch of a request log that can overload it.

    def __init__(self, name: str) -> None:
        self.name = name  # As options and checkpoints give it.

    @abc.abstractmethod
    def check_options(self, name: str, model: Options, sweep: Options) -> None:
        """Raises InputError if a model's options, or those of the whole sweep, lack something or do not fit."""

    @abc.abstractmethod
    def why_unused(self, option: str, model: Options) -> str:
        """Returns why an option has no effect with this engine, or "" if it has one."""

    @abc.abstractmethod
    def default_goal(self, chooses_gpus: bool) -> ModelGoal:
        """Returns the goal of a user who gives none. `chooses_gpus` is whether settings decide the number of GPUs."""

    @abc.abstractmethod
    def command(self, server: Server, changes: Sequence[Change], repository: str) -> tuple[dict[str, str], list[str]]:
        """Returns the environment and the words with which a user starts a config."""

    @abc.abstractmethod
    def where_it_runs(self, launch_mode: str) -> str:
        """Returns the end of the sentence "Run it ...", for the script that starts a winner."""

    @abc.abstractmethod
    def versions(self, hardware: Hardware) -> list[str]:
        """Returns the name and version of each program that took part in measuring."""

    def export(
        self, folder: Path | None, config_file: str, config: str, changes: Sequence[Change]
    ) -> Mapping[str, bytes]:
        """Returns the files that a winner needs in place of the model's own. `config` is its stored text."""
        return {}

    def column_name(self, path: str) -> str:
        """Returns what a table calls a setting."""
        return path

    def _refuse(self, model: Options, mend: str, **given: object) -> None:
        for name, value in given.items():
            if value:
                raise InputError(f"{model.given[name]}: the engine {self.name} takes no {name}. {mend}")
