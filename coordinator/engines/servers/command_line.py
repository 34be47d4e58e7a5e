"""An engine's command as a list of words: what its flags are, and how settings change them."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence

from tritune.common.engines import MODEL_PATH, PORT
from tritune.common.errors import InputError
from tritune.common.settings import Change, Target
from tritune.coordinator.config.options import Options
from tritune.coordinator.engines.servers import config_file
from tritune.coordinator.engines.servers.program import Program, opposite_of

_FLAG = re.compile(r"--?[A-Za-z]")
ON_A_HUB = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?")  # OWNER/MODEL, perhaps with a quantization.


def default_command(program: Program, options: Options) -> tuple[str, ...]:
    """Returns the command of the default config. A named engine gets what the user has left out."""
    words = options.command
    if not program.words:
        return words
    if not words or words[0].startswith("-"):
        words = (*program.words, *words)
    elif _names_only_the_program(program, words):
        start = program.other_words if os.path.basename(words[0]) in program.other_words[:1] else program.words
        words = (words[0], *start[1:], *words[1:])
    words = _with_config_apart(program, words)
    given = values_in(program, words)
    if "port" in given and given["port"] != PORT:
        raise InputError(
            f"{options.given['command']}: each slot has a port of its own. Take --port out of the command."
        )
    if options.model_path:
        words = _with_placeholder(program, words, options.model_path)
    if options.model_path and not any(MODEL_PATH in word for word in words):
        is_on_a_hub = ON_A_HUB.fullmatch(options.model_path) and not os.path.exists(options.model_path)
        model_words = program.hub_words if is_on_a_hub and program.hub_words else program.model_words
        # A model that has no flag of its own must come before any flag.
        place = words.index("serve") + 1 if "serve" in words else len(words)
        words = (*words[:place], *model_words, *words[place:])
    switches = filter(None, (*program.fixed, program.endpoint_switches.get(options.endpoint)))
    ours = [("--host", "127.0.0.1"), ("--port", PORT), *((switch,) for switch in switches)]
    return (*words, *(word for flag in ours if program.name_of(flag[0]) not in given for word in flag))


def _with_placeholder(program: Program, words: tuple[str, ...], model_path: str) -> tuple[str, ...]:
    """Returns the command with the placeholder where it names the model itself, so that it is not given twice."""
    for place, (before, word) in enumerate(itertools.pairwise(words), 1):
        takes_a_model = not _FLAG.match(before) or program.name_of(before) == program.name_of(program.model_words[0])
        if word == model_path and takes_a_model:
            return (*words[:place], MODEL_PATH, *words[place + 1 :])
    return words


def _names_only_the_program(program: Program, words: Sequence[str]) -> bool:
    """Returns whether a command says where the engine is, and at most adds flags. A wrapper's flags are its own."""
    if len(words) == 1:
        return True
    name = re.sub(r"^python[\d.]*$", "python3", os.path.basename(words[0]))
    is_engine = name in (program.words[0], *program.other_words[:1])
    return is_engine and words[1].startswith("--") and not {"serve", "-m"} & set(words)


def values_in(program: Program, words: Sequence[str]) -> dict[str, str]:
    """Returns the last value of each flag. A switch has the empty one."""
    return {name: value for name, value, _ in _flags(program, words)}


def config_of(program: Program, words: Sequence[str]) -> str:
    """Returns the file from which the engine takes further flags, if there is one."""
    return values_in(program, words).get(config_file.FLAG, "") if program.reads_config else ""


def values_in_config(program: Program, words: Sequence[str]) -> dict[str, str]:
    """Returns the values in the command's config file. There are none to be had if only the agents have that."""
    name = config_of(program, words)
    return config_file.values_in(program, name) if os.path.isfile(name) else {}


def all_values(program: Program, words: Sequence[str]) -> dict[str, str]:
    """Returns the values that the engine gets: those in the command, and the rest from its config file."""
    given, filed = values_in(program, words), values_in_config(program, words)
    return {name: value for name, value in filed.items() if opposite_of(name) not in given} | given


def changed(program: Program, words: Sequence[str], changes: Sequence[Change]) -> tuple[str, ...]:
    """A setting takes the place of the command's own flag, at the end. A change's key is the flag as it is written."""
    for change in (change for change in changes if change.target == Target.FLAG):
        flag = str(change.keys[0])
        names = (program.name_of(flag), opposite_of(program.name_of(flag)))
        old = {place for own, _, places in _flags(program, words) if own in names for place in places}
        words = [word for place, word in enumerate(words) if place not in old]
        words += program.words_for(flag, change.value)
    return tuple(words)


def _with_config_apart(program: Program, words: tuple[str, ...]) -> tuple[str, ...]:
    """Spells `--config=FILE` as two words, as the engines pass over the other spelling in silence."""
    for name, value, places in _flags(program, words):
        if name == config_file.FLAG and program.reads_config and value:
            path = os.path.expanduser(value)
            path = os.path.abspath(path) if os.path.exists(path) else value
            return (*words[: places.start], program.flag_of(name), path, *words[places.stop :])
    return words


def _flags(program: Program, words: Sequence[str]) -> Iterator[tuple[str, str, range]]:
    """Yields each flag's name, its value, and the places of both."""
    # Before the engine stand a wrapper's flags, and srun's --mem is not short for one of the engine's.
    start = words.index(program.words[-1]) if program.abbreviates and program.words[-1] in words else 0
    for place, (word, following) in enumerate(zip(words, (*words[1:], "--x"), strict=False)):
        is_pythons = place == 1 and word in ("-m", "-u")
        if place > start and _FLAG.match(word) and not is_pythons:
            is_apart = "=" not in word and not _FLAG.match(following)
            value = following if is_apart else word.partition("=")[2]
            yield program.name_of(word), value, range(place, place + 1 + is_apart)
