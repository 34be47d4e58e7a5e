"""An engine's command as a list of words: what its flags are, and how settings change them."""

import re
from collections.abc import Iterator, Sequence

from tritune.common.engines import PORT
from tritune.common.errors import InputError
from tritune.common.settings import Change, Target
from tritune.coordinator.config.options import Options
from tritune.coordinator.engines.servers.programs import PROGRAMS, Program

_FLAG = re.compile(r"--?[A-Za-z]")


def default_command(options: Options) -> tuple[str, ...]:
    """Returns the command of the default config. A named engine gets what the user has left out."""
    program, words = PROGRAMS[options.engine], options.command
    if not program.words:
        return words
    if not words or words[0].startswith("-"):
        words = (*program.words, *words)
    elif len(words) == 1:  # Only where its program is.
        words = (*words, *program.words[1:])
    given = values_in(program, words)
    if "port" in given and given["port"] != PORT:
        raise InputError(
            f"{options.given['command']}: each slot has a port of its own. Take --port out of the command."
        )
    if options.model_path and not any(program.model_words[-1] in word for word in words):
        # vLLM takes its model before any flag.
        place = words.index("serve") + 1 if "serve" in words else len(words)
        words = (*words[:place], *program.model_words, *words[place:])
    ours = [("--host", "127.0.0.1"), ("--port", PORT), *((switch,) for switch in program.fixed)]
    return (*words, *(word for flag in ours if program.name_of(flag[0]) not in given for word in flag))


def values_in(program: Program, words: Sequence[str]) -> dict[str, str]:
    """Returns the last value of each flag. A switch has the empty one."""
    return {name: value for name, value, _ in _flags(program, words)}


def changed(program: Program, words: Sequence[str], changes: Sequence[Change]) -> tuple[str, ...]:
    """A setting takes the place of the command's own flag, at the end. A change's key is the flag as it is written."""
    for change in (change for change in changes if change.target == Target.FLAG):
        flag = str(change.keys[0])
        name = program.name_of(flag)
        old = {place for own, _, places in _flags(program, words) if own in (name, f"no-{name}") for place in places}
        words = [word for place, word in enumerate(words) if place not in old]
        if change.value is False and program.negates:
            words += [f"--no-{flag.lstrip('-')}"]
        elif change.value not in (None, False):
            words += [flag] if change.value is True else [flag, change.value]
    return tuple(words)


def _flags(program: Program, words: Sequence[str]) -> Iterator[tuple[str, str, range]]:
    """Yields each flag's name, its value, and the places of both."""
    for place, (word, following) in enumerate(zip(words, (*words[1:], "--x"), strict=False)):
        is_pythons = place == 1 and word in ("-m", "-u")
        if place and _FLAG.match(word) and not is_pythons:
            is_apart = "=" not in word and not _FLAG.match(following)
            value = following if is_apart else word.partition("=")[2]
            yield program.name_of(word), value, range(place, place + 1 + is_apart)
