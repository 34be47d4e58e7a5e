"""A model's input files: read, and named for sending to agents."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tritune.common.input_data import given_shapes
from tritune.common.language import PromptRow
from tritune.common.trial import Flag
from tritune.coordinator.checkpoint.records import SentInputs
from tritune.coordinator.config.kinds import LogColumns
from tritune.coordinator.config.nodes import Warn
from tritune.coordinator.config.options import Options
from tritune.coordinator.plan.files import Source
from tritune.coordinator.plan.prompt_sets import PromptSet, prompts_in_log, read_prompts
from tritune.coordinator.traffic.request_log import RequestLog
from tritune.coordinator.words import plural

ROWS_THAT_ANY_RUN_SENDS = 8


@dataclass
class Inputs:
    flags: tuple[Flag, ...] = ()
    prompts_file: str = ""
    prompt_set: PromptSet = field(default_factory=PromptSet)  # What that file holds.
    sources: dict[str, Source | None] = field(default_factory=dict)
    has_many_rows: bool = False
    cycle_s: float = 0.0  # What a file of request intervals adds up to.
    log: RequestLog | None = None
    takes_text: bool = True  # A model that takes only token ids gets made-up ones, whatever the prompts say.
    notes: list[str] = field(default_factory=list)  # Sentences on how the log and the prompts were read.

    def __post_init__(self) -> None:
        if self.log:
            self.notes.append(f"Read as the time: {self.log.time_key}.")

    @property
    def prompts(self) -> list[PromptRow]:
        return list(self.prompt_set.rows.values())

    @property
    def is_private(self) -> bool:
        """Returns whether the requests are those of a log, which holds users' data."""
        return bool(self.log and self.log.inputs)

    @property
    def unequal_shapes(self) -> str:
        """Names two rows that cannot share a client's batch. Prompts are never batched by a client."""
        return ""

    @property
    def other_sources(self) -> dict[str, Source | None]:
        """Returns the files that travel as they are."""
        return self.sources

    def sent(self, options: Options, are_prompts: bool) -> SentInputs:
        """Says what the model is sent, once the data has been encoded."""
        files = self._data_files()
        own_text = ""
        if are_prompts and (rows := self.prompts):
            files = [options.traffic if self.is_private else options.prompts_file]
            if not self.takes_text or not any(row.text for row in rows):
                own_text = "none"
            else:
                own_text = "all" if all(row.text and not row.padding for row in rows) else "some"
        given = SentInputs.of(files, given_shapes(self.flags))
        return SentInputs(given.files, self._sizes() or given.sizes, are_prompts, own_text)

    def _data_files(self) -> list[str]:
        return []

    def _sizes(self) -> dict[str, tuple[tuple[int, int], ...]]:
        """Returns, for each tensor in those files, the least and the most size of each dimension."""
        return {}


def gather_prompts(options: Options, folder: str, log: RequestLog | None, warn: Warn) -> Inputs:
    """Returns the inputs of a model that takes nothing but prompts."""
    inputs = Inputs(log=log)
    if log:
        add_log_prompts(options, folder, log, inputs)
    add_prompts_file(options, folder, inputs, warn)
    return inputs


def add_log_prompts(options: Options, folder: str, log: RequestLog, inputs: Inputs) -> bool:
    """Takes the prompts and lengths in a log's rows, and returns whether there are any."""
    found = prompts_in_log(Path(options.traffic), log.rows, options.traffic_columns or LogColumns())
    inputs.notes += found.describe()
    if found.rows:
        inputs.log = log.with_inputs(found.rows, are_lengths=not any(row.text for row in found.rows.values()))
        _add_prompts(found, folder, inputs)
    return bool(found.rows)


def add_prompts_file(options: Options, folder: str, inputs: Inputs, warn: Warn) -> None:
    if not options.prompts_file:
        return
    if inputs.is_private:
        warn(f"{options.given['prompts_file']}: 'prompts_file' has no effect here: the log has requests of its own.")
        return
    found = read_prompts(path := Path(options.prompts_file))
    inputs.notes += [f"{path.name} has {plural(len(found.rows), 'request')}.", *found.describe()]
    _add_prompts(found, folder, inputs)


def _add_prompts(found: PromptSet, folder: str, inputs: Inputs) -> None:
    inputs.prompt_set, inputs.prompts_file = found, f"{folder}/prompts.json"
    # Text alone stays a plain string, as the names of stored measurements rest on that form.
    plain = [row.text if row == PromptRow(row.text) else msgspec.to_builtins(row) for row in inputs.prompts]
    inputs.sources[inputs.prompts_file] = json.dumps(plain).encode()
    inputs.has_many_rows |= len(plain) > ROWS_THAT_ANY_RUN_SENDS


def warn_of_overruled_lengths(name: str, options: Options, inputs: Inputs, warn: Warn) -> None:
    rows = inputs.prompts
    for option, is_overruled in (
        ("input_length", all(row.text or row.input_length for row in rows)),
        ("output_length", all(row.output_length for row in rows)),
    ):
        if rows and is_overruled and option in options.given:
            warn(f"'{option}' has no effect on '{name}': each of its requests has a length of its own.")
